//! Sleeping on a word, and waking its sleepers.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::{Errno, syscall};

/// How often to look at a word before a sleep is the cheaper way to wait.
pub(super) const LOOKS_BEFORE_SLEEP: u32 = 10;

/// Sleeps unless `word` differs from `expected`. May return early.
pub(super) fn wait(word: &AtomicU32, expected: u32) {
    _ = call(word, libc::FUTEX_WAIT, expected, None);
}

/// Whether `word` stays as `expected` for so many sleeps of 10 ms. A pause of the whole process
/// counts for only one.
pub(super) fn stays(word: &AtomicU32, expected: u32, mut naps: u32) -> bool {
    const NAP: [u64; 2] = [0, 10_000_000];
    while naps > 0 && word.load(Relaxed) == expected {
        let outcome = call(word, libc::FUTEX_WAIT, expected, Some(&NAP));
        naps -= u32::from(outcome == Err(Errno(libc::ETIMEDOUT)));
    }
    naps == 0
}

pub(super) fn wake_one(word: &AtomicU32) {
    _ = call(word, libc::FUTEX_WAKE, 1, None);
}

pub(super) fn wake_all(word: &AtomicU32) {
    _ = call(word, libc::FUTEX_WAKE, i32::MAX as u32, None);
}

fn call(
    word: &AtomicU32,
    operation: i32,
    value: u32,
    limit: Option<&[u64; 2]>,
) -> Result<usize, Errno> {
    let operation = (operation | libc::FUTEX_PRIVATE_FLAG) as usize;
    let limit = limit.map_or(0, |limit| limit.as_ptr() as usize);
    let args = [word.as_ptr() as usize, operation, value as usize, limit];
    // SAFETY: both operations only read the word and the limit, which is null or a `timespec`.
    unsafe { syscall(libc::SYS_futex, args) }
}
