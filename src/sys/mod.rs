//! The kernel, libc and assembly, behind small functions.
//!
//! System calls are made directly. A program that hooks libc's wrappers is therefore never
//! re-entered, and `errno` is left alone.

#![allow(unsafe_code)]

mod build_id;
pub(crate) mod companion;
pub(crate) mod entropy;
pub(crate) mod environment;
pub mod exports;
pub(crate) mod file;
mod futex;
mod link_map;
pub(crate) mod loan;
mod lock;
pub(crate) mod logging;
pub(crate) mod memory;
pub(crate) mod module;
#[cfg(target_arch = "aarch64")]
pub(crate) mod mte;
mod output;
pub(crate) mod pages;
pub(crate) mod pkey;
pub(crate) mod sandbox;
mod scratch;
pub(crate) mod shared;
pub(crate) mod signal;
mod snapshot;
pub(crate) mod stack;
pub(crate) mod streams;
mod syscall;
pub(crate) mod tags;
pub(crate) mod task;
pub(crate) mod threads;
pub(crate) mod tls;
pub(crate) mod unwind;
mod weak;

pub(crate) use core::sync::atomic;
pub(crate) use lock::{Guard, Lock, RawLock, is_locking};
pub(crate) use output::Output;
pub use scratch::Scratch;
pub(crate) use snapshot::Snapshot;
pub(crate) use syscall::Errno;
pub use syscall::syscall;

/// Ends the process at once, running no exit handler.
pub(crate) fn exit(status: i32) -> ! {
    loop {
        // SAFETY: the call takes no pointer.
        let _ = unsafe { syscall(libc::SYS_exit_group, [status as usize]) };
    }
}

/// Ends the process with `SIGABRT`.
pub(crate) fn abort() -> ! {
    // SAFETY: `abort` has no precondition, and allocates nothing.
    unsafe { libc::abort() }
}

/// Ends the process with `SIGABRT`, running no handler.
pub(crate) fn abort_unhandled() -> ! {
    signal::reset(libc::SIGABRT);
    abort()
}

/// Copies bytes, by a name that a program which hooks `memcpy` and calls `malloc` leaves alone.
///
/// # Safety
/// As for `ptr::copy_nonoverlapping`.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    unsafe extern "C" {
        #[cfg_attr(target_env = "musl", link_name = "mempcpy")]
        fn __mempcpy(to: *mut u8, from: *const u8, len: usize) -> *mut u8;
    }
    // SAFETY: the caller's promise.
    unsafe {
        match cfg!(feature = "serves-libc") {
            true => _ = __mempcpy(to, from, len),
            false => to.copy_from_nonoverlapping(from, len),
        }
    }
}

/// Starts loading the cache line at `address`, which need not be mapped.
#[inline(always)]
pub(crate) fn prefetch(address: usize) {
    // SAFETY: a prefetch never faults and changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        core::arch::x86_64::_mm_prefetch::<{ core::arch::x86_64::_MM_HINT_T0 }>(
            address as *const i8,
        );
        #[cfg(target_arch = "aarch64")]
        core::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
    }
}

/// Runs `work` in a frame of its own. A call must fit a coroutine's stack, and an inlined step would
/// take its room during every other step too. A big value is best lent to `work` in an `Option`, since
/// moving it would leave a copy in the caller's frame.
#[inline(never)]
pub(crate) fn apart<T>(work: impl FnOnce() -> T) -> T {
    work()
}
