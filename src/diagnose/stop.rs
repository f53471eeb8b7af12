//! The end of a program whose metadata can no longer be protected or believed.

use core::fmt::{self, Write};
use core::ptr;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};

use crate::settings::Options;
use crate::sys::file::File;
use crate::sys::{self, Output};

/// The options of the process's heap.
static LOGGING: AtomicPtr<Options> = AtomicPtr::new(ptr::null_mut());

/// `None` comes before the heap is destroyed.
pub(crate) fn log_stops_by(options: Option<&'static Options>) {
    LOGGING.store(
        options.map_or(ptr::null(), ptr::from_ref).cast_mut(),
        Release,
    );
}

/// Says why, and ends the process whatever `on_error` is. Locks may be held and the heap cannot
/// serve a handler, so none is run.
#[cold]
pub(crate) fn stop(reason: fmt::Arguments) -> ! {
    #[allow(unsafe_code)]
    // SAFETY: the pointer is null, or to the options of a heap that still exists.
    let path = unsafe { LOGGING.load(Acquire).as_ref() }.and_then(Options::log_path);
    let log = path.and_then(|path| File::for_appending(path).ok());
    let output = |log: &File| Output::to(log.descriptor());
    _ = writeln!(
        log.as_ref().map_or_else(Output::stderr, output),
        "guarder: {reason}"
    );
    sys::abort_unhandled()
}
