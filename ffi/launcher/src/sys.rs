//! The calls that the standard library lacks.

#![allow(unsafe_code)]

use std::ffi::{CString, OsStr, OsString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::{env, io, mem, ptr};

/// A name and a value for the environment.
pub type Variable = (&'static str, OsString);

/// Becomes `command`. Unlike `Command::exec`, it leaves the action for SIGPIPE as inherited.
pub fn exec(command: &[OsString], variables: &[Variable]) -> io::Error {
    for (name, value) in variables {
        // SAFETY: the launcher has one thread.
        unsafe { env::set_var(name, value) };
    }
    let words: Vec<_> = command.iter().map(|word| c_string(word)).collect();
    let pointers = words.iter().map(|word| word.as_ptr());
    let argv: Vec<_> = pointers.chain([ptr::null()]).collect();
    // SAFETY: `argv` ends in null, and its strings live in `words`.
    unsafe { libc::execvp(words[0].as_ptr(), argv.as_ptr()) };
    io::Error::last_os_error()
}

pub fn has_capabilities(file: &Path) -> bool {
    let (path, attribute) = (c_string(file.as_ref()), c"security.capability");
    // SAFETY: both strings end in NUL, and a size of zero asks only for the length.
    unsafe { libc::getxattr(path.as_ptr(), attribute.as_ptr(), ptr::null_mut(), 0) > 0 }
}

/// Arguments hold no NUL, and nor does the path of a file that exists.
fn c_string(text: &OsStr) -> CString {
    CString::new(text.as_bytes()).unwrap_or_default()
}

pub fn page_size() -> u64 {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

pub fn has_memory_tags() -> bool {
    const HWCAP2_MTE: u64 = 1 << 18;
    // SAFETY: the call takes no pointer.
    cfg!(target_arch = "aarch64") && unsafe { libc::getauxval(libc::AT_HWCAP2) } & HWCAP2_MTE != 0
}

pub fn has_protection_keys() -> bool {
    // SAFETY: the call takes no pointer, and no page is given the key.
    unsafe { libc::syscall(libc::SYS_pkey_alloc, 0, 0) >= 0 }
}

/// Creates a private file, with a name in which the `XXXXXX` that ends `pattern` is replaced.
pub fn create_unique(pattern: &Path) -> io::Result<PathBuf> {
    let mut path = c_string(pattern.as_ref()).into_bytes_with_nul();
    // SAFETY: the string ends in NUL, and the call changes only the letters before it.
    let descriptor = checked(unsafe { libc::mkstemp(path.as_mut_ptr().cast()) })?;
    // SAFETY: the descriptor is ours.
    unsafe { libc::close(descriptor) };
    Ok(OsStr::from_bytes(&path[..path.len() - 1]).into())
}

/// Waits for a child. Returns its status, and the peak resident bytes of its largest process.
pub fn wait(child: u32) -> io::Result<(ExitStatus, u64)> {
    let mut status = 0;
    // SAFETY: `rusage` is all integers, and the call writes only it and `status`.
    unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        checked(libc::wait4(
            child as libc::pid_t,
            &mut status,
            0,
            &mut usage,
        ))?;
        Ok((ExitStatus::from_raw(status), usage.ru_maxrss as u64 * 1024))
    }
}

/// Runs `command` as a debugger would, and calls `look` while the exiting process still has its
/// memory. Where tracing is forbidden, the command runs and `look` is not called.
pub fn run_and_look_at_exit(
    mut command: Command,
    mut look: impl FnMut(u32),
) -> io::Result<ExitStatus> {
    // SAFETY: none of the three requests below takes a pointer.
    let trace = |request, pid: u32, data: c_int| unsafe {
        libc::ptrace(request, pid, 0_usize, data as usize)
    };
    let ask_to_be_traced = move || {
        trace(libc::PTRACE_TRACEME, 0, 0);
        Ok(())
    };
    // SAFETY: the closure makes one system call, which a child of `fork` may do.
    let pid = unsafe { command.pre_exec(ask_to_be_traced) }.spawn()?.id();
    let mut is_first_stop = true;
    loop {
        let (status, _) = wait(pid)?;
        let Some(signal) = status.stopped_signal() else {
            return Ok(status);
        };
        let event = status.into_raw() >> 16;
        if is_first_stop {
            trace(
                libc::PTRACE_SETOPTIONS,
                pid,
                libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACEEXIT,
            );
        } else if event == libc::PTRACE_EVENT_EXIT {
            look(pid);
        }
        let is_ours = mem::take(&mut is_first_stop) || event != 0;
        trace(libc::PTRACE_CONT, pid, if is_ours { 0 } else { signal });
    }
}

fn checked(result: c_int) -> io::Result<c_int> {
    match result {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}
