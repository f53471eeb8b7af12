//! The log's part in the life of a process.

use super::{failure, raw, start};
use crate::diagnose::{log, status};
use crate::settings::Options;
use crate::sys::atomic::Ordering::Relaxed;
use crate::sys::sandbox;

/// Called once, at start-up.
pub(super) fn prepare(options: &'static Options) {
    log::open(options);
}

/// The program is about to call `chroot`.
pub fn before_changing_root() {
    if !raw::hands_back() && !sandbox::is_entered() {
        log::keep_open();
    }
}

/// The program is about to filter its system calls. This starts the heap, which needs some.
pub fn before_entering_sandbox() {
    if !raw::hands_back() {
        sandbox::enter(log::keep_open);
    }
}

/// A child of `fork` leaves its parent's faults, and the notice of those withheld, to the parent.
pub(super) fn start_afresh() {
    sandbox::note_fork();
    failure::Turn::forget();
    log::release_stderr();
    if let Some(runtime) = start::started() {
        let _unlocked = runtime.unlock();
        if runtime.journal.faults.load(Relaxed) > 0 {
            runtime.journal.forget_reports();
            status::forget_faults();
        }
    }
}
