//! The record that `guarder --status` reads from a running process.
//!
//! The command finds it by its first bytes, among the data of the process's modules. It holds no
//! secret and no address of the heap's, and the allocator acts on nothing in it. Fields may be added
//! at the end; any other change needs a new version.

use core::fmt::{self, Write};
use core::sync::atomic::Ordering::{Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

use super::FaultKind;
use crate::settings::{Allocator, Origin, Settings};

#[repr(C, align(64))]
struct Record {
    magic: [u8; 16],
    version: u32,
    /// Zero until the options are read, and then a `Service`.
    service: AtomicU32,
    /// `u64::MAX` until they are first counted.
    live_bytes: AtomicU64,
    lost_reports: AtomicU64,
    release: Text<24>,
    faults: [Tally; 16],
    /// Each option that is not the default, as `ORIGIN NAME=VALUE` and a NUL.
    options: Text<1464>,
    /// The address of the heap profile, or zero.
    profile: AtomicU64,
}

#[repr(C)]
struct Tally {
    count: AtomicU64,
    kind: Text<24>,
}

/// What this copy of guarder does for the process.
#[derive(Clone, Copy)]
enum Service {
    /// It is the process's `malloc`.
    Malloc = 1,
    /// It serves only code that calls it by name, as a Rust program does.
    Callers = 2,
    /// Nothing, under `allocator=system`.
    HandedBack = 3,
}

const _: () = assert!(size_of::<Record>() == 2048, "the command reads this layout");

#[used]
static RECORD: Record = Record {
    magic: *b"\xf0guarder status\x9d",
    version: 1,
    service: AtomicU32::new(0),
    live_bytes: AtomicU64::new(u64::MAX),
    lost_reports: AtomicU64::new(0),
    release: Text::new(),
    faults: [const {
        Tally {
            count: AtomicU64::new(0),
            kind: Text::new(),
        }
    }; _],
    options: Text::new(),
    profile: AtomicU64::new(0),
};

static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Called once, when the options are settled.
pub(crate) fn publish(settings: &Settings, is_malloc: bool) {
    _ = RECORD.release.writer().write_str(env!("CARGO_PKG_VERSION"));
    if !settings.is_default() {
        let mut options = RECORD.options.writer();
        for (name, value, origin) in settings.each().filter(|it| it.2 != Origin::Default) {
            _ = write!(options, "{} {name}={value}\0", origin.name());
        }
    }
    let service = match settings.options.allocator {
        Allocator::System => Service::HandedBack,
        Allocator::Guarder if is_malloc => Service::Malloc,
        Allocator::Guarder => Service::Callers,
    };
    RECORD.service.store(service as u32, Release);
}

#[inline]
pub(crate) fn note_live_bytes(bytes: usize) {
    RECORD.live_bytes.store(bytes as u64, Relaxed);
    if bytes > peak_bytes() {
        PEAK_BYTES.fetch_max(bytes, Relaxed);
    }
}

/// The most that was ever noted as live.
#[inline]
pub(crate) fn peak_bytes() -> usize {
    PEAK_BYTES.load(Relaxed)
}

pub(crate) fn note_profile(address: usize) {
    RECORD.profile.store(address as u64, Release);
}

pub(crate) fn note_fault(kind: FaultKind) {
    if let Some(tally) = RECORD.faults.get(kind as usize) {
        _ = write!(tally.kind.writer(), "{kind}");
        tally.count.fetch_add(1, Release);
    }
}

pub(crate) fn note_lost_report() {
    RECORD.lost_reports.fetch_add(1, Relaxed);
}

/// A child of `fork` answers only for its own faults.
pub(crate) fn forget_faults() {
    (RECORD.faults.iter()).for_each(|tally| tally.count.store(0, Relaxed));
    RECORD.lost_reports.store(0, Relaxed);
}

/// UTF-8, padded with NULs.
#[repr(transparent)]
struct Text<const N: usize>([AtomicU8; N]);

impl<const N: usize> Text<N> {
    const fn new() -> Self {
        Self([const { AtomicU8::new(0) }; N])
    }

    fn writer(&self) -> Writer<'_> {
        Writer(self.0.iter())
    }
}

struct Writer<'a>(core::slice::Iter<'a, AtomicU8>);

impl Write for Writer<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            self.0.next().ok_or(fmt::Error)?.store(byte, Relaxed);
        }
        Ok(())
    }
}
