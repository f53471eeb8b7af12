//! Stopping the other threads of an exiting process, with their registers in memory.

use core::ffi::{CStr, c_int, c_void};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicUsize};

use super::file::File;
use super::{Errno, futex, is_locking, signal, syscall, task};

/// glibc and musl keep this one for themselves, and let no program block it.
const SIGNAL: c_int = 33;
/// Ten seconds, in naps.
const PATIENCE: u32 = 1000;

static MUST_STOP: AtomicU32 = AtomicU32::new(0);
static STOPPED: AtomicU32 = AtomicU32::new(0);
/// Leads to the frame of each stopped thread, whose stack may be a block that nothing else points to.
static FRAMES: AtomicUsize = AtomicUsize::new(0);

/// The other threads go on when this is dropped, and so do this thread's signals.
pub(crate) struct Stopped {
    mask: u64,
}

/// Comes once in a process, and takes libc's signal for good. A thread stops only where it holds
/// none of the heap's locks.
pub(crate) fn stop_others() -> Result<Stopped, Errno> {
    let stopped = Stopped {
        mask: signal::set_mask(!0),
    };
    STOPPED.store(0, Relaxed);
    MUST_STOP.store(1, Release);
    // The count is read first, since a thread that has stopped starts no other. The list is read
    // twice, since it may leave one thread out while another ends.
    let have_all_stopped = || Ok(STOPPED.load(Acquire) == interrupt_others()?);
    for _ in 0..PATIENCE {
        if have_all_stopped()? && have_all_stopped()? {
            return Ok(stopped);
        }
        task::nap();
    }
    Err(Errno(libc::ETIMEDOUT))
}

impl Drop for Stopped {
    fn drop(&mut self) {
        MUST_STOP.store(0, Release);
        futex::wake_all(&MUST_STOP);
        signal::set_mask(self.mask);
    }
}

/// The kernel has put the thread's registers on its stack.
extern "C" fn stop(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    if MUST_STOP.load(Acquire) == 0 || is_locking() {
        return;
    }
    let link = AtomicUsize::new(0);
    link.store(FRAMES.swap(link.as_ptr() as usize, Relaxed), Relaxed);
    STOPPED.fetch_add(1, Release);
    while MUST_STOP.load(Acquire) != 0 {
        futex::wait(&MUST_STOP, 1);
    }
    // A watchdog must not take its sleep for over. But it may hold a lock that `exit` needs.
    // SAFETY: the kernel passes a context.
    if signal::has_interrupted(unsafe { &*context.cast() }) {
        (0..PATIENCE).for_each(|_| task::nap());
    }
}

/// Returns how many there are.
fn interrupt_others() -> Result<u32, Errno> {
    let (folder, mut count) = (File::for_reading(c"/proc/self/task")?, 0);
    let mut entries = [0_u8; 1024];
    loop {
        let arguments = [folder.0, entries.as_mut_ptr() as usize, entries.len()];
        // SAFETY: the kernel writes at most the buffer.
        let mut rest = match unsafe { syscall(libc::SYS_getdents64, arguments) }? {
            0 => return Ok(count),
            len => &entries[..len],
        };
        while let Some(&[.., low, high, _]) = rest.first_chunk::<19>() {
            let entry;
            (entry, rest) = rest.split_at(u16::from_le_bytes([low, high]).into());
            let name = CStr::from_bytes_until_nul(&entry[19..]).map_or(&[][..], CStr::to_bytes);
            if let Some(thread) = number(name).filter(|&it| it != task::thread())
                && runs_the_program(name)
            {
                signal::handle(SIGNAL, stop);
                let arguments = [task::process(), thread, SIGNAL as u32].map(|it| it as usize);
                // SAFETY: the call takes no pointer.
                _ = unsafe { syscall(libc::SYS_tgkill, arguments) };
                count += 1;
            }
        }
    }
}

/// False for a thread that has ended, and for one of the kernel's workers.
fn runs_the_program(name: &[u8]) -> bool {
    const EXITING_OR_WORKER: u32 = 0x4 | 0x10 | 0x4000;
    let (mut path, mut text) = ([0; 40], [0; 128]);
    let letters = b"/proc/self/task/".iter().chain(name).chain(b"/stat");
    path.iter_mut()
        .zip(letters)
        .for_each(|(to, from)| *to = *from);
    let path = CStr::from_bytes_until_nul(&path).unwrap_or_default();
    let outcome = File::for_reading(path).and_then(|file| file.read(&mut text));
    if let Err(Errno(libc::ENOENT | libc::ESRCH)) = outcome {
        return false;
    }
    let after_name = text.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    let flags = after_name
        .split(|&byte| byte == b' ')
        .nth(7)
        .and_then(number);
    flags.is_none_or(|flags| flags & EXITING_OR_WORKER == 0)
}

fn number(text: &[u8]) -> Option<u32> {
    str::from_utf8(text).ok()?.parse().ok()
}
