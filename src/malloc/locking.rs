//! `mlockall`, which the kernel alone does not carry out on this heap.

use core::ffi::c_int;

use crate::raw;

/// The kernel counts idle address space against the limit, and faults a mapping in only as far as
/// its first guard marker.
#[unsafe(no_mangle)]
extern "C" fn mlockall(flags: c_int) -> c_int {
    // SAFETY: the call takes no pointer.
    let lock = || unsafe { libc::syscall(libc::SYS_mlockall, flags) } as c_int;
    let mut outcome = lock();
    if outcome != 0 {
        raw::reclaim();
        outcome = lock();
    }
    if outcome == 0 && flags & (libc::MCL_CURRENT | libc::MCL_ONFAULT) == libc::MCL_CURRENT {
        raw::populate();
    }
    outcome
}
