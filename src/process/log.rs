//! The log's part in the life of a process.

use super::start;
use crate::diagnose::{log, status};
use crate::settings::Options;
use crate::sys::atomic::Ordering::Relaxed;

/// Called once, at start-up.
pub(super) fn prepare(options: &'static Options) {
    log::open(options);
}

/// A child of `fork` leaves its parent's faults, and the notice of those withheld, to the parent.
pub(super) fn start_afresh() {
    log::release_stderr();
    if let Some(runtime) = start::started() {
        let _unlocked = runtime.unlock();
        if runtime.journal.faults.load(Relaxed) > 0 {
            runtime.journal.forget_reports();
            status::forget_faults();
        }
    }
}
