//! The leak check's place in the exit of a process.

use core::ffi::c_void;
use core::ptr;

use super::start;
use crate::diagnose::{Entry, log};
use crate::modes::leaks::Check;
use crate::modes::sample;
use crate::settings::Leaks;
use crate::sys::pages::Span;
use crate::sys::{self, Errno, memory, sandbox, stack};

/// The same as LeakSanitizer's.
const FAILURE: i32 = 23;

/// Called from a destructor. glibc runs a handler that is registered now after every library's
/// destructors, and with few frames on the stack that could hold a stale pointer. musl never would.
pub(super) fn check_last() {
    unsafe extern "C" {
        fn __cxa_atexit(handler: extern "C" fn(*mut c_void), _: *mut c_void, _: *mut c_void)
        -> i32;
    }
    // SAFETY: the process is exiting, so this code stays loaded.
    let register = || unsafe { __cxa_atexit(at_exit, ptr::null_mut(), ptr::null_mut()) };
    if cfg!(target_env = "musl") || register() != 0 {
        at_exit(ptr::null_mut());
    }
}

#[inline(never)]
extern "C" fn at_exit(_: *mut c_void) {
    let registers = memory::preserved_registers();
    if finds_failure(core::hint::black_box(&raw const registers) as usize) {
        // SAFETY: glibc lets a handler call `exit`, and carries on from there with the new status.
        unsafe {
            if cfg!(target_env = "musl") {
                libc::fflush(ptr::null_mut());
                sys::exit(FAILURE);
            }
            libc::exit(FAILURE);
        }
    }
}

/// The program's part of this thread's stack begins at `top`.
#[inline(never)]
fn finds_failure(top: usize) -> bool {
    let Some(runtime) = start::started() else {
        return false;
    };
    let bottom = stack::own()
        .filter(|it| it.contains(top))
        .map_or(top, |it| it.start);
    let (_unlocked, heap) = (runtime.unlock(), &runtime.heap);
    let check = Check {
        heap,
        suppressions: runtime.suppressions.as_ref(),
        stack_of: &|address| sample::history(heap, address)?.allocated.get(),
        dead_stack: Span::between(bottom, top),
    };
    let outcome = match () {
        // A signal handler has interrupted the allocator, and called `exit`.
        _ if sys::is_locking() => Err(Errno(libc::EDEADLK)),
        _ if sandbox::is_entered() => Err(Errno(libc::EPERM)),
        _ => check.run(),
    };
    let has_failed = outcome.unwrap_or_else(|Errno(errno)| {
        log::write(Entry::Warning(format_args!(
            "leaks: memory cannot be scanned (errno {errno}), so nothing was checked"
        )));
        true
    });
    has_failed && heap.options.leaks == Leaks::Fail
}
