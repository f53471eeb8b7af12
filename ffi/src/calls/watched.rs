//! The calls that change how a fault can be reported. Each is noted, and passed on unchanged.

use core::ffi::{c_char, c_int};

use libc::{SIG_ERR, SIGSEGV, sighandler_t};

use super::{Function, too_early};
use crate::raw;

/// Calls the definition that would have won without ours.
macro_rules! next {
    ($name:ident: $type:ty, $($argument:expr),*) => {
        // SAFETY: the name has that type, and the caller answers for the arguments.
        unsafe { Function::$name.find::<$type>().unwrap_or_else(|| too_early())($($argument),*) }
    };
}

/// The program sees its own handler for `SIGSEGV`, never ours, which stays in front of it.
#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(
    number: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    type Next = unsafe extern "C" fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int;
    let status = next!(sigaction: Next, number, new, old);
    if number == SIGSEGV && status == 0 {
        // SAFETY: the pointer is null, or the call has just filled what it points to.
        if let Some(old) = unsafe { old.as_mut() } {
            (old.sa_sigaction, old.sa_flags) =
                raw::without_our_handler(old.sa_sigaction, old.sa_flags);
        }
        if !new.is_null() {
            raw::note_new_handler();
        }
    }
    status
}

macro_rules! like_signal {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(number: c_int, new: sighandler_t) -> sighandler_t {
            type Next = unsafe extern "C" fn(c_int, sighandler_t) -> sighandler_t;
            let old = next!($name: Next, number, new);
            if number != SIGSEGV || old == SIG_ERR {
                return old;
            }
            raw::note_new_handler();
            raw::without_our_handler(old, 0).0
        }
    )*};
}

// In strict ISO C, glibc's header turns the first into the second.
like_signal!(signal __sysv_signal);

/// Whoever installs a filter by the `seccomp` call first gives up new privileges with this one.
/// Both processors pass variable arguments as they do fixed ones.
#[unsafe(no_mangle)]
unsafe extern "C" fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int {
    if matches!(option, libc::PR_SET_NO_NEW_PRIVS | libc::PR_SET_SECCOMP) {
        raw::before_entering_sandbox();
    }
    next!(prctl: unsafe extern "C" fn(c_int, ...) -> c_int, option, a, b, c, d)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn chroot(path: *const c_char) -> c_int {
    raw::before_changing_root();
    next!(chroot: unsafe extern "C" fn(*const c_char) -> c_int, path)
}
