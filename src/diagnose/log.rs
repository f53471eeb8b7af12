//! Gets an entry to where someone will read it, whatever the program has done since it started.

use core::ffi::CStr;
use core::fmt::{self, Write};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::{mem, ptr};

use super::Entry;
use super::spare::Spare;
use crate::settings::{Destination, LogFormat, Options};
use crate::sys::file::{Descriptor, File};
use crate::sys::{Scratch, logging, task};

/// An entry up to this long takes one `write`, and so never mixes with another process's.
const LONGEST_ENTRY: usize = 128 << 10;
/// The facility `user` and the level `err`.
const SYSLOG_PRIORITY: u8 = 11;

/// The options of the process's heap.
static OPTIONS: AtomicPtr<Options> = AtomicPtr::new(ptr::null_mut());
/// A copy of stderr, which many programs close as they exit, before the statistics are printed.
static SPARE_STDERR: Spare = Spare::new();
/// The file at `log_path`, for a program that changes its user or its root.
static SPARE_FILE: Spare = Spare::new();

/// Most programs need no spare descriptor. Only the superuser can change its user or its root.
pub(crate) fn open(options: &'static Options) {
    OPTIONS.store(ptr::from_ref(options).cast_mut(), Release);
    match options.log_path.destination() {
        Destination::Stderr if options.stats => SPARE_STDERR.keep(Descriptor::STDERR, 100),
        Destination::File(path) if logging::is_superuser() => {
            let log = File::for_appending(path).ok();
            if let Some(log) = log.filter(|it| it.descriptor().is_named_file()) {
                // A number that no shell script is likely to choose for itself.
                SPARE_FILE.keep(log.descriptor(), 613);
            }
        }
        _ => {}
    }
}

/// Comes before the heap is destroyed.
pub(crate) fn close() {
    OPTIONS.store(ptr::null_mut(), Release);
    SPARE_FILE.close();
    SPARE_STDERR.close();
}

/// A child of `fork` does this, or a daemon would keep its starter's pipe open.
pub(crate) fn release_stderr() {
    SPARE_STDERR.close();
}

/// Tries `log_path`, then stderr, then the system log. False if none of them took the entry.
#[inline(never)]
pub(crate) fn write(entry: Entry) -> bool {
    static DEFAULT: Options = Options::new();
    #[allow(unsafe_code)]
    // SAFETY: the pointer is null, or to the options of a heap that still exists.
    let options = unsafe { OPTIONS.load(Acquire).as_ref() }.unwrap_or(&DEFAULT);
    let format = options.log_format;
    let is_statistics = matches!(entry, Entry::Statistics(_));
    let to_stderr = || {
        let spare = is_statistics.then(|| SPARE_STDERR.get()).flatten();
        let stderr = spare.unwrap_or(Descriptor::STDERR);
        // In this order, since a sandbox may allow `write` and punish the question.
        send(entry, format, stderr, false) && !stderr.is_null_device()
    };
    let to_syslog =
        || logging::system_log().is_some_and(|log| send(entry, format, log.descriptor(), true));
    match options.log_path.destination() {
        Destination::Stderr if is_statistics => to_stderr(),
        Destination::Stderr => to_stderr() || to_syslog(),
        Destination::Syslog => to_syslog() || to_stderr(),
        Destination::File(path) => append(entry, format, path) || to_stderr() || to_syslog(),
    }
}

/// Opens the file anew if it can, so that the log may be rotated.
fn append(entry: Entry, format: LogFormat, path: &CStr) -> bool {
    let by_path =
        || File::for_appending(path).is_ok_and(|log| send(entry, format, log.descriptor(), false));
    let spare = SPARE_FILE.get().filter(|log| log.is_named_file());
    let by_spare = || spare.is_some_and(|log| send(entry, format, log, false));
    // Under another root, the path names another file.
    match spare.is_some() && SPARE_FILE.has_root_changed() {
        true => by_spare() || by_path(),
        false => by_path() || by_spare(),
    }
}

fn send(entry: Entry, format: LogFormat, to: Descriptor, is_syslog: bool) -> bool {
    // A thread's stack may be small, and there may be no memory left to map.
    let (mut mapped, mut on_stack) = (Scratch::new(LONGEST_ENTRY), [0; 512]);
    let mut message = Message {
        to,
        is_syslog,
        buffer: mapped.as_mut().map_or(&mut on_stack, Scratch::bytes),
        length: 0,
    };
    entry.write(format, &mut message).is_ok() && message.flush().is_ok()
}

/// Gathers text for one `write`. The system log takes each line as a message of its own.
struct Message<'a> {
    to: Descriptor,
    is_syslog: bool,
    buffer: &'a mut [u8],
    length: usize,
}

impl Message<'_> {
    fn flush(&mut self) -> fmt::Result {
        let pending = &self.buffer[..mem::take(&mut self.length)];
        self.to.write(pending).then_some(()).ok_or(fmt::Error)
    }
}

impl Write for Message<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            if self.length == self.buffer.len() {
                self.flush()?;
            }
            if self.is_syslog && self.length == 0 {
                self.is_syslog = false;
                write!(self, "<{SYSLOG_PRIORITY}>guarder[{}]: ", task::process())?;
                self.is_syslog = true;
            }
            if self.is_syslog && byte == b'\n' {
                self.flush()?;
            } else {
                self.buffer[self.length] = byte;
                self.length += 1;
            }
        }
        Ok(())
    }
}
