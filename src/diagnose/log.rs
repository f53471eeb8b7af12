//! Gets an entry to where someone will read it, whatever the program has done since it started.

use core::cell::LazyCell;
use core::ffi::CStr;
use core::fmt::{self, Write};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr};
use core::{mem, ptr};

use super::Entry;
use super::spare::Spare;
use crate::settings::{Destination, Leaks, OnError, Options};
use crate::sys::file::{Descriptor, File};
use crate::sys::logging::{self, Framing};
use crate::sys::{Scratch, sandbox};

/// An entry up to this long takes one `write`, and so never mixes with another process's.
const LONGEST_ENTRY: usize = 128 << 10;
/// The facility `user` and the level `err`.
const SYSLOG_PRIORITY: u8 = 11;

/// The options of the process's heap.
static OPTIONS: AtomicPtr<Options> = AtomicPtr::new(ptr::null_mut());
/// A copy of stderr, which many programs close as they exit, before statistics and leaks are printed.
static SPARE_STDERR: Spare = Spare::new();
/// The log at `log_path`, for a program that changes its user or its root, or enters a sandbox.
static SPARE_LOG: Spare = Spare::new();
static SPARE_IS_STREAM: AtomicBool = AtomicBool::new(false);

/// Most programs need no spare descriptor. Only the superuser can change its user.
pub(crate) fn open(options: &'static Options) {
    OPTIONS.store(ptr::from_ref(options).cast_mut(), Release);
    match options.log_path.destination() {
        Destination::Stderr if options.stats || options.leaks != Leaks::Off => {
            SPARE_STDERR.keep(Descriptor::STDERR, 100)
        }
        Destination::File(_) if logging::is_superuser() => keep_open(),
        _ => {}
    }
}

/// Opens the log now, since it may soon be out of reach.
pub(crate) fn keep_open() {
    SPARE_STDERR.verify();
    let log = match options().log_path.destination() {
        _ if SPARE_LOG.verify() => None,
        Destination::Stderr => None,
        Destination::Syslog => logging::system_log(),
        Destination::File(path) => (File::for_appending(path).ok())
            .filter(|log| log.descriptor().is_named_file())
            .map(|log| (log, Framing::Lines)),
    };
    if let Some((log, framing)) = log {
        SPARE_IS_STREAM.store(framing == Framing::Stream, Relaxed);
        // A number that no shell script is likely to choose for itself.
        SPARE_LOG.keep(log.descriptor(), 613);
    }
}

/// Comes before the heap is destroyed.
pub(crate) fn close() {
    OPTIONS.store(ptr::null_mut(), Release);
    SPARE_LOG.close();
    SPARE_STDERR.close();
}

/// A child of `fork` does this, or a daemon would keep its starter's pipe open.
pub(crate) fn release_stderr() {
    SPARE_STDERR.close();
}

fn options<'a>() -> &'a Options {
    static DEFAULT: Options = Options::new();
    #[allow(unsafe_code)]
    // SAFETY: the pointer is null, or to the options of a heap that still exists.
    unsafe { OPTIONS.load(Acquire).as_ref() }.unwrap_or(&DEFAULT)
}

/// Tries `log_path`, then stderr, then the system log. False if none of them took the entry.
#[inline(never)]
pub(crate) fn write(entry: Entry) -> bool {
    let destination = options().log_path.destination();
    let is_at_exit = matches!(
        entry,
        Entry::Statistics(_) | Entry::Leak(_) | Entry::Leaked(_)
    );
    let spare = is_at_exit.then(|| SPARE_STDERR.get()).flatten();
    let stderr = spare.unwrap_or(Descriptor::STDERR);
    let is_on_stderr = LazyCell::new(|| send(entry, stderr, Framing::Lines));
    if sandbox::is_entered() {
        // Any call but `write` may be the last, so only a program that is about to die makes one.
        let is_fatal = matches!(entry, Entry::Report(_)) && options().on_error == OnError::Abort;
        let is_kept = send_to_spare(entry);
        let is_written = is_kept || *is_on_stderr;
        if is_kept || !is_fatal {
            return is_written;
        }
    }
    let to_stderr = || *is_on_stderr && !stderr.is_null_device();
    let to_syslog =
        || logging::system_log().is_some_and(|(log, how)| send(entry, log.descriptor(), how));
    match destination {
        Destination::Stderr if is_at_exit => to_stderr(),
        Destination::Stderr => to_stderr() || to_syslog(),
        Destination::Syslog => to_syslog() || send_to_spare(entry) || to_stderr(),
        Destination::File(path) => append(entry, path) || to_stderr() || to_syslog(),
    }
}

/// Opens the file anew if it can, so that the log may be rotated.
fn append(entry: Entry, path: &CStr) -> bool {
    let by_path =
        || File::for_appending(path).is_ok_and(|log| send(entry, log.descriptor(), Framing::Lines));
    let has_spare = SPARE_LOG.get().is_some_and(|log| log.is_named_file());
    let by_spare = || has_spare && send_to_spare(entry);
    // Under another root, the path names another file.
    match has_spare && SPARE_LOG.has_root_changed() {
        true => by_spare() || by_path(),
        false => by_path() || by_spare(),
    }
}

fn send_to_spare(entry: Entry) -> bool {
    let framing = match options().log_path.destination() {
        Destination::Syslog if SPARE_IS_STREAM.load(Relaxed) => Framing::Stream,
        Destination::Syslog => Framing::Datagrams,
        _ => Framing::Lines,
    };
    SPARE_LOG.get().is_some_and(|log| send(entry, log, framing))
}

fn send(entry: Entry, to: Descriptor, framing: Framing) -> bool {
    // A thread's stack may be small, and there may be no memory left to map.
    let (mut mapped, mut on_stack) = (Scratch::new(LONGEST_ENTRY), [0; 512]);
    let mut message = Message {
        to,
        framing,
        buffer: mapped.as_mut().map_or(&mut on_stack, Scratch::bytes),
        length: 0,
    };
    entry.write(options().log_format, &mut message).is_ok() && message.flush().is_ok()
}

/// Gathers text for one `write`. The system log takes each line as a message of its own.
struct Message<'a> {
    to: Descriptor,
    framing: Framing,
    /// Its last byte is kept for a stream's NUL.
    buffer: &'a mut [u8],
    length: usize,
}

impl Message<'_> {
    fn push(&mut self, byte: u8) {
        self.buffer[self.length] = byte;
        self.length += 1;
    }

    fn flush(&mut self) -> fmt::Result {
        if self.framing == Framing::Stream && self.length > 0 {
            self.push(0);
        }
        let pending = &self.buffer[..mem::take(&mut self.length)];
        let is_sent = pending.is_empty() || self.to.write_quietly(pending);
        is_sent.then_some(()).ok_or(fmt::Error)
    }
}

impl Write for Message<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let is_syslog = self.framing != Framing::Lines;
        for byte in text.bytes() {
            if self.length == self.buffer.len() - 1 {
                self.flush()?;
            }
            if is_syslog && self.length == 0 {
                // With this byte in place, the call below does not come back here.
                self.push(b'<');
                write!(self, "{SYSLOG_PRIORITY}>guarder[{}]: ", sandbox::process())?;
            }
            match byte {
                b'\n' if is_syslog => self.flush()?,
                _ => self.push(byte),
            }
        }
        Ok(())
    }
}
