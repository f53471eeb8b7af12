//! The end of a program whose metadata can no longer be protected or believed.

use core::fmt;

use super::{Entry, log};
use crate::sys;

/// Says why, and ends the process whatever `on_error` is. Locks may be held and the heap cannot
/// serve a handler, so none is run.
#[cold]
pub(crate) fn stop(reason: fmt::Arguments) -> ! {
    log::write(Entry::Stop(reason));
    sys::abort_unhandled()
}
