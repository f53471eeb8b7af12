//! Whether the program has put itself under a filter of system calls.
//!
//! A filter may kill for any call that the program does not make itself, even one that asks about
//! the filter. So this is known only where `libguarder.so` saw it coming.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::task;

/// Zero, or in a sandbox the number of the process.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// Runs `prepare` if this is the last moment outside a sandbox.
pub(crate) fn enter(prepare: impl FnOnce()) {
    // A child of `vfork` shares our memory, but neither our descriptors nor our filter.
    if !is_entered() && task::thread() == task::thread_without_asking() {
        prepare();
        PROCESS.store(task::process(), Relaxed);
    }
}

pub(crate) fn is_entered() -> bool {
    PROCESS.load(Relaxed) != 0
}

/// Makes system calls that we can do without.
pub(crate) fn unless_entered<T>(calls: impl FnOnce() -> Option<T>) -> Option<T> {
    if is_entered() { None } else { calls() }
}

/// The number of this process, at no risk.
pub(crate) fn process() -> u32 {
    unless_entered(|| Some(task::process())).unwrap_or(PROCESS.load(Relaxed))
}

/// A child of `fork` has the number of its one thread.
pub(crate) fn note_fork() {
    if is_entered() {
        PROCESS.store(task::thread_without_asking(), Relaxed);
    }
}
