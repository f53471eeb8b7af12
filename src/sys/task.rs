//! Who is running, and the time.

use core::ffi::{CStr, c_long};
use core::sync::atomic::AtomicU32;
use core::time::Duration;

use super::{futex, sandbox, syscall};

pub(crate) fn process() -> u32 {
    identifier(libc::SYS_getpid)
}

pub(crate) fn thread() -> u32 {
    identifier(libc::SYS_gettid)
}

/// libc's record of [`thread`], which a child of `vfork` or of a bare `clone` shares with its parent.
pub(crate) fn thread_without_asking() -> u32 {
    let mut clock = 0;
    // SAFETY: this thread exists, and the call writes only `clock`.
    unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
    match clock {
        // Before glibc 2.34, a program without libpthread has no such record, and one thread.
        0 => sandbox::process(),
        // The kernel's name for a thread's clock.
        _ => !(clock >> 3) as u32,
    }
}

fn identifier(call: c_long) -> u32 {
    // SAFETY: both calls take no argument.
    unsafe { syscall(call, []) }.unwrap_or(0) as u32
}

/// How many processors this thread may use. Zero if the kernel will not say.
pub(crate) fn processors() -> usize {
    let mut mask = [0_u64; 128];
    let args = [0, size_of_val(&mask), mask.as_mut_ptr() as usize];
    // SAFETY: the kernel writes at most the mask.
    let _ = unsafe { syscall(libc::SYS_sched_getaffinity, args) };
    mask.iter().map(|word| word.count_ones() as usize).sum()
}

/// The name that `ps` shows for this thread. Empty in a sandbox.
pub(crate) fn thread_name(buffer: &mut [u8; 16]) -> &[u8] {
    let args = [libc::PR_GET_NAME as usize, buffer.as_mut_ptr() as usize];
    // SAFETY: the kernel writes at most 16 bytes.
    sandbox::unless_entered(|| unsafe { syscall(libc::SYS_prctl, args) }.ok());
    CStr::from_bytes_until_nul(buffer).map_or(&[], CStr::to_bytes)
}

/// The time since the start of 1970.
pub(crate) fn now() -> Duration {
    read_clock(libc::CLOCK_REALTIME_COARSE)
}

/// Whole seconds on a clock that never goes back.
pub(crate) fn seconds() -> u64 {
    read_clock(libc::CLOCK_MONOTONIC_COARSE).as_secs()
}

/// libc reads a coarse clock with no system call. But it may be hooked, so it serves only in need.
fn read_clock(clock: libc::clockid_t) -> Duration {
    let mut time = [0_u64; 2];
    let place = time.as_mut_ptr();
    // SAFETY: a `timespec` is two words.
    unsafe {
        match sandbox::is_entered() {
            true => _ = libc::clock_gettime(clock, place.cast()),
            false => _ = syscall(libc::SYS_clock_gettime, [clock as usize, place as usize]),
        }
    }
    Duration::new(time[0], time[1] as u32)
}

/// Sleeps for 10 ms.
pub(crate) fn nap() {
    futex::stays(&AtomicU32::new(0), 0, 1);
}
