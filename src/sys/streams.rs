//! glibc's recursive lock on its list of streams.
//!
//! `fork` takes it after the handlers have run, and its holder may be waiting for `malloc`. That is
//! common enough for the process's `malloc` to take it first, and so spare the `fork` a stall.

use super::{exports, tls};

/// Runs `_IO_list_lock` or its kin, which only glibc has.
macro_rules! call {
    ($function:ident) => {{
        #[cfg(all(feature = "serves-libc", target_env = "gnu"))]
        {
            unsafe extern "C" {
                fn $function();
            }
            // SAFETY: each lock is followed by one unlock, or in a child by a reset.
            unsafe { $function() }
        }
    }};
}

/// Like glibc, leaves it alone if there is one thread, which a signal may have stopped inside it.
pub(crate) fn lock() {
    let flag = exports::find(b"__libc_single_threaded");
    // SAFETY: the symbol is a byte, which changes only while there is one thread.
    let has_threads = flag.is_none_or(|flag| unsafe { *(flag as *const u8) } == 0);
    if has_threads {
        call!(_IO_list_lock);
    }
    tls::HOLDS_STREAMS.set(has_threads.into());
}

/// # Safety
/// This follows a [`lock`] on the same thread.
pub(crate) unsafe fn unlock() {
    if tls::HOLDS_STREAMS.get() != 0 {
        call!(_IO_list_unlock);
    }
}

/// # Safety
/// The process has no other thread.
pub(crate) unsafe fn reset() {
    if tls::HOLDS_STREAMS.get() != 0 {
        call!(_IO_list_resetlock);
    }
}
