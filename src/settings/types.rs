//! The values that settings take, and their limits.

use core::ffi::CStr;
use core::fmt;

pub(super) const MAX_ENTROPY: u8 = 16;

/// How long a freed slot waits before it can be drawn again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quarantine {
    /// No wait.
    Off,
    /// As many frees as a quarter of the allocation buffer.
    Auto,
    /// This many frees (2 to 65,536) for blocks of up to 128 bytes, and fewer for larger ones.
    Frees(u32),
}

impl Quarantine {
    pub(super) const fn is_valid(self) -> bool {
        matches!(self, Self::Off | Self::Auto | Self::Frees(2..=65536))
    }
}

/// Which call sites may reuse each other's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sites {
    /// All of them.
    Off,
    /// Those that a secret hash puts in the same one of this many buckets (2 to 4,096).
    Buckets(u16),
    /// None: an address stays with one call site.
    Exact,
}

impl Sites {
    /// What `sites=on` and the `strict` preset mean.
    pub(super) const USUAL: Self = Self::Buckets(4);

    pub(super) const fn is_valid(self) -> bool {
        matches!(self, Self::Off | Self::Exact | Self::Buckets(2..=4096))
    }
}

/// What keeps a stray write away from the allocator's records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Metadata {
    /// Guarded mappings at random addresses.
    Local,
    /// Those, and a memory protection key.
    Pkey,
    /// A separate process.
    Server,
}

/// Whether Arm's Memory Tagging Extension checks each access to a block.
///
/// ```
/// use guarder::{Options, Tagging};
///
/// const OPTIONS: Options = Options::new().tagging(Tagging::Sync);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tagging {
    /// Blocks have no tags.
    Off,
    /// A bad access is stopped.
    Sync,
    /// A bad access is made, and reported when its thread next enters the kernel.
    Async,
}

/// Whether the blocks that no pointer leads to are reported at exit.
///
/// ```
/// use guarder::{Leaks, Options};
///
/// const OPTIONS: Options = Options::new().leaks(Leaks::Fail);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Leaks {
    /// They are not looked for.
    Off,
    /// They are reported.
    On,
    /// They are reported, and make the exit status 23.
    Fail,
}

/// What follows a report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnError {
    /// The program dies of `SIGABRT`.
    Abort,
    /// The program carries on, without the bad free or the damaged slot.
    Log,
}

/// How reports and statistics are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LogFormat {
    /// Several lines, for a person.
    Text,
    /// One line of JSON each.
    Json,
}

/// Which freed blocks are erased.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wipe {
    All,
    /// Those in slots of under 4 KiB.
    Small,
    Off,
}

impl Wipe {
    pub(super) const fn from_switch(on: bool) -> Self {
        if on { Self::All } else { Self::Off }
    }
}

/// How libc's string, formatting and I/O functions are held to the sizes of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Copies {
    Off,
    /// A copy may read on to the end of its block's slot, as working programs do.
    On,
    Exact,
}

impl Copies {
    pub(super) const fn from_switch(on: bool) -> Self {
        if on { Self::On } else { Self::Off }
    }
}

/// Which end of a sampled block lies against its guard page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GuardSide {
    /// Either, by chance.
    Random,
    /// Its end, which traps overflows.
    After,
    /// Its start, which traps underflows.
    Before,
}

/// Who serves the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Allocator {
    Guarder,
    System,
}

/// A share from none to a half, in steps of 1/65,536.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ratio(u16);

impl Ratio {
    pub(crate) const ZERO: Self = Self(0);

    /// Rounds up, so that a defence never gets less than was asked.
    pub(super) const fn checked(numerator: u64, denominator: u64) -> Option<Self> {
        if denominator == 0 || numerator > denominator / 2 {
            return None;
        }
        let steps = ((numerator as u128) << 16).div_ceil(denominator as u128);
        Some(Self(steps as u16))
    }

    pub(crate) const fn new(numerator: u32, denominator: u32) -> Self {
        Self::checked(numerator as u64, denominator as u64).expect("a ratio must be 0 to 1/2")
    }

    pub(crate) const fn per_65536(self) -> u32 {
        self.0 as u32
    }

    /// This share of `whole`, rounded down.
    pub(crate) const fn of(self, whole: usize) -> usize {
        ((whole as u128 * self.0 as u128) >> 16) as usize
    }
}

/// What `log_path` names.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Destination<'a> {
    Stderr,
    Syslog,
    File(&'a CStr),
}

/// A path held inline, since there is no heap to put it on yet. Empty means stderr.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct LogPath([u8; 256]);

impl LogPath {
    pub(super) const NONE: Self = Self([0; _]);
    pub(super) const STDERR: Self = Self::NONE;
    pub(super) const SYSLOG: Self = Self::new(b"syslog").unwrap();

    /// `None` if the path leaves no room for a NUL, or holds one.
    pub(super) const fn new(path: &[u8]) -> Option<Self> {
        let mut inline = Self::STDERR;
        if path.len() >= inline.0.len() || CStr::from_bytes_until_nul(path).is_ok() {
            return None;
        }
        inline.0.split_at_mut(path.len()).0.copy_from_slice(path);
        Some(inline)
    }

    /// `None` if it is empty.
    pub(crate) fn as_file(&self) -> Option<&CStr> {
        CStr::from_bytes_until_nul(&self.0)
            .ok()
            .filter(|path| !path.is_empty())
    }

    pub(crate) fn destination(&self) -> Destination<'_> {
        match self.as_file() {
            None => Destination::Stderr,
            Some(path) if path == c"syslog" => Destination::Syslog,
            Some(path) => Destination::File(path),
        }
    }

    pub(crate) fn is_relative(&self) -> bool {
        matches!(self.destination(), Destination::File(_)) && self.0[0] != b'/'
    }

    /// This relative path as seen from `folder`, if the result fits.
    pub(crate) fn within(&self, folder: &[u8]) -> Option<Self> {
        let mut whole = Self::STDERR;
        let mut bytes = folder.iter().chain(b"/").chain(&self.0);
        (whole.0.iter_mut().zip(&mut bytes)).for_each(|(to, &byte)| *to = byte);
        whole.0.ends_with(&[0]).then_some(whole)
    }
}

impl fmt::Debug for LogPath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.destination().fmt(out)
    }
}
