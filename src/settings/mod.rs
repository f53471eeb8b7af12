//! Every setting: its type, the presets, and how people spell it.
//!
//! Nothing here allocates or calls the kernel, since it runs inside the first `malloc`.

mod builder;
mod config;
mod origin;
mod parse;
mod shown;
mod spelling;
pub(crate) mod table;
#[cfg(test)]
mod tests;
mod types;
mod value;

pub(crate) use config::{FILE, LONGEST_FILE};
pub(crate) use origin::{Abilities, Origin, Settings};
pub(crate) use table::Help;
pub(crate) use types::{Allocator, Copies, Destination, LogPath, Ratio, Wipe};
pub use types::{GuardSide, Leaks, LogFormat, Metadata, OnError, Quarantine, Sites, Tagging};

/// The variable by which the launcher makes itself known.
pub(crate) const LAUNCHED: &str = "GUARDER_LAUNCHED=";
/// What `profile=on` means.
const USUAL_PROFILE: u32 = 512 << 10;

/// The allocator's settings, fixed at start-up.
///
/// Start from a preset and adjust it. `/etc/guarder.conf` and `GUARDER_OPTIONS` apply on top,
/// unless you [ignore them](Self::ignore_environment).
///
/// ```
/// use guarder::Options;
///
/// const OPTIONS: Options = Options::strict().entropy(12);
/// assert_eq!(OPTIONS.entropy(10), Options::strict());
/// ```
///
/// A value out of range panics, which in a `const` or a `static` is a compile error:
///
/// ```compile_fail,E0080
/// const OPTIONS: guarder::Options = guarder::Options::new().entropy(17);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(crate) entropy: u8,
    /// `usize::MAX` is unlimited.
    pub(crate) pool_bytes: usize,
    pub(crate) quarantine: Quarantine,
    /// Zero for never.
    pub(crate) fresh_interval: u32,
    pub(crate) guard_ratio: Ratio,
    pub(crate) overprovision: Ratio,
    pub(crate) offset_reserve: Ratio,
    pub(crate) canary: bool,
    pub(crate) wipe: Wipe,
    pub(crate) poison: bool,
    pub(crate) check_copies: Copies,
    /// Zero is off, here and in the other intervals.
    pub(crate) neighbour_interval: u32,
    pub(crate) patrol_interval: u32,
    pub(crate) strict_delete: bool,
    pub(crate) sites: Sites,
    pub(crate) sample: u32,

    pub(crate) sweep: bool,
    pub(crate) sweep_share: Ratio,
    pub(crate) guard_side: GuardSide,
    pub(crate) guard_align: u8,
    pub(crate) metadata: Metadata,
    pub(crate) tagging: Tagging,
    pub(crate) check_at_free: bool,
    pub(crate) check_at_exit: bool,
    pub(crate) leaks: Leaks,
    pub(crate) leak_suppressions: LogPath,
    pub(crate) on_error: OnError,
    pub(crate) log_path: LogPath,
    pub(crate) log_format: LogFormat,
    /// `None` is `auto`.
    pub(crate) report_segv: Option<bool>,
    pub(crate) stats: bool,
    /// Bytes between samples.
    pub(crate) profile: u32,
    pub(crate) profile_path: LogPath,
    pub(crate) guard_markers: Option<bool>,
    pub(crate) huge_pages: bool,
    pub(crate) redirect_libc: bool,
    pub(crate) allocator: Allocator,
    pub(crate) help: bool,
    pub(crate) ignore_environment: bool,
}

impl Options {
    /// The `default` preset: every defence that is cheap enough to leave on.
    ///
    /// ```
    /// assert_eq!(guarder::Options::new(), guarder::Options::default());
    /// ```
    pub const fn new() -> Self {
        Self {
            entropy: 9,
            pool_bytes: 64 << 10,
            quarantine: Quarantine::Auto,
            fresh_interval: 0,
            guard_ratio: Ratio::new(1, 10),
            overprovision: Ratio::new(1, 8),
            offset_reserve: Ratio::new(1, 8),
            canary: true,
            wipe: Wipe::All,
            poison: false,
            check_copies: Copies::On,
            neighbour_interval: 16,
            patrol_interval: 1024,
            strict_delete: false,
            sites: Sites::Off,
            sample: 0,

            sweep: false,
            sweep_share: Ratio::new(1, 4),
            guard_side: GuardSide::Random,
            guard_align: 16,
            metadata: Metadata::Local,
            tagging: Tagging::Off,
            check_at_free: false,
            check_at_exit: false,
            leaks: Leaks::Off,
            leak_suppressions: LogPath::NONE,
            on_error: OnError::Abort,
            log_path: LogPath::STDERR,
            log_format: LogFormat::Text,
            report_segv: None,
            stats: false,
            profile: 0,
            profile_path: LogPath::NONE,
            guard_markers: None,
            huge_pages: true,
            redirect_libc: true,
            allocator: Allocator::Guarder,
            help: false,
            ignore_environment: false,
        }
    }

    /// The `fast` preset: canaries, guard pages and checked frees, but little entropy, and it wipes
    /// only small blocks.
    pub const fn fast() -> Self {
        Self {
            entropy: 2,
            pool_bytes: 4 << 10,
            overprovision: Ratio::ZERO,
            offset_reserve: Ratio::ZERO,
            wipe: Wipe::Small,
            check_copies: Copies::Off,
            neighbour_interval: 1024,
            patrol_interval: 8192,
            ..Self::new()
        }
    }

    /// The `strict` preset: more protection for more time and memory.
    pub const fn strict() -> Self {
        Self {
            entropy: 10,
            pool_bytes: usize::MAX,
            quarantine: Quarantine::Frees(2048),
            guard_ratio: Ratio::new(1, 5),
            offset_reserve: Ratio::new(1, 4),
            neighbour_interval: 1,
            patrol_interval: 256,
            poison: true,
            strict_delete: true,
            sites: Sites::USUAL,
            ..Self::new()
        }
    }

    /// The `debug` preset: every block is [sampled](Self::sample), copies and `delete` are held to
    /// exact sizes, and the whole heap is checked at exit.
    ///
    /// ```
    /// assert_eq!(guarder::Options::debug().sample(1), guarder::Options::debug());
    /// ```
    pub const fn debug() -> Self {
        Self {
            sample: 1,
            check_copies: Copies::Exact,
            strict_delete: true,
            check_at_exit: true,
            ..Self::new()
        }
    }

    /// The mean bytes between the heap profile's samples, if there is to be a profile.
    pub(crate) fn profile_interval(&self) -> Option<u32> {
        match self.profile {
            0 => self.profile_path.as_file().map(|_| USUAL_PROFILE),
            bytes => Some(bytes),
        }
    }

    /// Takes from `preset` the settings in which presets differ, or may come to, and keeps the rest.
    fn adopt(&mut self, preset: Self) {
        *self = Self {
            fresh_interval: self.fresh_interval,
            sweep: self.sweep,
            sweep_share: self.sweep_share,
            guard_side: self.guard_side,
            guard_align: self.guard_align,
            metadata: self.metadata,
            tagging: self.tagging,
            check_at_free: self.check_at_free,
            check_at_exit: self.check_at_exit || preset.check_at_exit,
            leaks: self.leaks,
            leak_suppressions: self.leak_suppressions,
            on_error: self.on_error,
            log_path: self.log_path,
            log_format: self.log_format,
            report_segv: self.report_segv,
            stats: self.stats,
            profile: self.profile,
            profile_path: self.profile_path,
            guard_markers: self.guard_markers,
            huge_pages: self.huge_pages,
            redirect_libc: self.redirect_libc,
            allocator: self.allocator,
            help: self.help,
            ignore_environment: self.ignore_environment,
            ..preset
        };
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
