//! Where reports and statistics go: to `log_path`, or else to stderr.

use core::{fmt, mem};

use crate::diagnose;
use crate::heap::Heap;
use crate::settings::Options;
use crate::sys::file::{Descriptor, File, Identity};
use crate::sys::{Lock, Output};

type Text<'a> = &'a dyn Fn(&mut dyn fmt::Write) -> fmt::Result;

/// A copy of stderr, and what it referred to. Many programs close the original as they exit.
static SPARE_STDERR: Lock<Option<(Identity, File)>> = Lock::new(None);

/// The file is opened each time, so it may be rotated, and the program never sees its descriptor.
pub(super) fn write(heap: &Heap, text: Text) {
    write_or(Descriptor::STDERR, heap, text);
}

/// As `write`, for a program that may have closed stderr.
pub(super) fn write_at_exit(heap: &Heap, text: Text) {
    let spare = take_spare_stderr();
    write_or(
        spare.as_ref().map_or(Descriptor::STDERR, File::descriptor),
        heap,
        text,
    );
}

/// Dropping the result closes it. A child does so, or a daemon would keep its starter's pipe open.
pub(super) fn take_spare_stderr() -> Option<File> {
    let (identity, spare) = SPARE_STDERR.lock().take()?;
    if spare.descriptor().identity() != Some(identity) {
        // The program has closed the copy too, and may have given its number to another file.
        mem::forget(spare);
        return None;
    }
    Some(spare)
}

#[inline(never)]
fn write_or(stderr: Descriptor, heap: &Heap, text: Text) {
    let file = (heap.options.log_path()).and_then(|path| File::for_appending(path).ok());
    _ = text(&mut Output::to(
        file.as_ref().map_or(stderr, File::descriptor),
    ));
}

/// Called once, at start-up.
pub(super) fn prepare(options: &'static Options) {
    diagnose::log_stops_by(Some(options));
    if options.stats && options.log_path().is_none() {
        let spare = Descriptor::STDERR.duplicate();
        *SPARE_STDERR.lock() =
            spare.and_then(|spare| Some((spare.descriptor().identity()?, spare)));
    }
}
