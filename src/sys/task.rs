//! Who is running, and the time.

use core::ffi::{CStr, c_long};
use core::time::Duration;

use super::syscall;

pub(crate) fn process() -> u32 {
    identifier(libc::SYS_getpid)
}

pub(crate) fn thread() -> u32 {
    identifier(libc::SYS_gettid)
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

/// The name that `ps` shows for this thread.
pub(crate) fn thread_name(buffer: &mut [u8; 16]) -> &[u8] {
    let args = [libc::PR_GET_NAME as usize, buffer.as_mut_ptr() as usize];
    // SAFETY: the kernel writes at most 16 bytes.
    let _ = unsafe { syscall(libc::SYS_prctl, args) };
    CStr::from_bytes_until_nul(buffer).map_or(&[], CStr::to_bytes)
}

/// Whole seconds on a clock that never goes back.
pub(crate) fn seconds() -> u64 {
    let mut time = [0u64; 2];
    let args = [libc::CLOCK_MONOTONIC as usize, time.as_mut_ptr() as usize];
    // SAFETY: a `timespec` is two words.
    let _ = unsafe { syscall(libc::SYS_clock_gettime, args) };
    time[0]
}

/// May return early.
pub(crate) fn sleep(duration: Duration) {
    let time = [duration.as_secs(), duration.subsec_nanos().into()];
    // SAFETY: a `timespec` is two words, and the kernel only reads it.
    let _ = unsafe { syscall(libc::SYS_nanosleep, [time.as_ptr() as usize]) };
}
