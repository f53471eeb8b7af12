//! The settings as `const` methods, for programs that fix them in code.

use super::types::MAX_ENTROPY;
use super::{
    Copies, GuardSide, Leaks, LogFormat, LogPath, Metadata, OnError, Options, Quarantine, Ratio,
    Sites, Tagging, Wipe,
};

impl Options {
    /// Bits of randomness in a block's address, 0 to 16.
    pub const fn entropy(mut self, bits: u8) -> Self {
        assert!(bits <= MAX_ENTROPY, "entropy must be 0 to 16");
        self.entropy = bits;
        self
    }

    /// Memory for a thread's candidate slots in each size class; `usize::MAX` is unlimited.
    /// It is exceeded where `entropy` needs more.
    pub const fn pool_bytes(mut self, bytes: usize) -> Self {
        self.pool_bytes = bytes;
        self
    }

    /// How long a freed slot waits before it can be drawn again.
    pub const fn quarantine(mut self, wait: Quarantine) -> Self {
        assert!(wait.is_valid(), "quarantine must be 2 to 65536 frees");
        self.quarantine = wait;
        self
    }

    /// The share of pages that are guards, at most a half.
    pub const fn guard_ratio(mut self, numerator: u32, denominator: u32) -> Self {
        self.guard_ratio = Ratio::new(numerator, denominator);
        self
    }

    /// The share of slots that are never used, at most a half.
    pub const fn overprovision(mut self, numerator: u32, denominator: u32) -> Self {
        self.overprovision = Ratio::new(numerator, denominator);
        self
    }

    /// The share of a slot kept for a random offset, at most a half.
    pub const fn offset_reserve(mut self, numerator: u32, denominator: u32) -> Self {
        self.offset_reserve = Ratio::new(numerator, denominator);
        self
    }

    /// Whether a canary follows each block.
    pub const fn canary(mut self, on: bool) -> Self {
        self.canary = on;
        self
    }

    /// Whether freed blocks are erased, and verified whole on reuse.
    pub const fn wipe(mut self, on: bool) -> Self {
        self.wipe = Wipe::from_switch(on);
        self
    }

    /// Fills freed slots with a secret pattern that is never zero and never a valid pointer. A
    /// write of zeroes to a freed block then shows, and a pointer read from one faults.
    pub const fn poison(mut self, on: bool) -> Self {
        self.poison = on;
        self
    }

    /// Whether `memcpy`, `read` and their kin are checked against the sizes of blocks. Only
    /// `libguarder.so` replaces those functions, so a program on the crate alone is not affected.
    pub const fn check_copies(mut self, on: bool) -> Self {
        self.check_copies = Copies::from_switch(on);
        self
    }

    /// Reuses no block while a scan of the program's memory finds a pointer into it.
    pub const fn sweep(mut self, on: bool) -> Self {
        self.sweep = on;
        self
    }

    /// Scans when the bytes freed reach this share of those last scanned: above 0, up to 1/2.
    pub const fn sweep_share(mut self, numerator: u32, denominator: u32) -> Self {
        assert!(numerator > 0, "sweep_share must be above 0");
        self.sweep_share = Ratio::new(numerator, denominator);
        self
    }

    /// Chooses which end of a [sampled](Self::sample) block lies against its guard page.
    pub const fn guard_side(mut self, side: GuardSide) -> Self {
        self.guard_side = side;
        self
    }

    /// Aligns a sampled block whose end is guarded to only 1, 2, 4, 8 or 16 `bytes`, or to its
    /// layout's alignment if that is more. The less it is, the closer the end lies to the guard.
    pub const fn guard_align(mut self, bytes: u8) -> Self {
        assert!(
            matches!(bytes, 1 | 2 | 4 | 8 | 16),
            "guard_align must be 1, 2, 4, 8 or 16"
        );
        self.guard_align = bytes;
        self
    }

    /// Takes a slot of fresh memory at one call in so many, even if freed ones wait; 0 is never.
    pub const fn fresh_interval(mut self, calls: u32) -> Self {
        self.fresh_interval = calls;
        self
    }

    /// Checks the slots beside a block at one call in so many; 0 is never.
    pub const fn neighbour_interval(mut self, calls: u32) -> Self {
        self.neighbour_interval = calls;
        self
    }

    /// Checks a little more of the whole heap at one call in so many; 0 is never.
    pub const fn patrol_interval(mut self, calls: u32) -> Self {
        self.patrol_interval = calls;
        self
    }

    /// Whether C++ `delete` must name the exact size, and match the call that allocated.
    pub const fn strict_delete(mut self, on: bool) -> Self {
        self.strict_delete = on;
        self
    }

    /// Keeps the addresses of different call sites apart.
    pub const fn sites(mut self, sites: Sites) -> Self {
        assert!(sites.is_valid(), "sites must be 2 to 4096 buckets");
        self.sites = sites;
        self
    }

    /// Puts one block in so many against a guard page and records its history; 0 is none.
    pub const fn sample(mut self, blocks: u32) -> Self {
        self.sample = blocks;
        self
    }

    /// What keeps a stray write away from the allocator's records.
    pub const fn metadata(mut self, metadata: Metadata) -> Self {
        self.metadata = metadata;
        self
    }

    /// Whether Arm's memory tags check each access. Where there are none, the program stops.
    pub const fn tagging(mut self, checks: Tagging) -> Self {
        self.tagging = checks;
        self
    }

    /// Whether the slots beside a block are checked in every free, rather than later with a batch.
    pub const fn check_at_free(mut self, on: bool) -> Self {
        self.check_at_free = on;
        self
    }

    /// Whether the whole heap is checked when the program exits.
    pub const fn check_at_exit(mut self, on: bool) -> Self {
        self.check_at_exit = on;
        self
    }

    /// Whether the blocks that no pointer leads to are reported at exit. A library that can be
    /// unloaded makes no such check.
    pub const fn leaks(mut self, check: Leaks) -> Self {
        self.leaks = check;
        self
    }

    /// Leaves out the leaks that this file names, in LeakSanitizer's form. Its path has at most 255
    /// bytes.
    pub const fn leak_suppressions(mut self, path: &str) -> Self {
        self.leak_suppressions =
            LogPath::new(path.as_bytes()).expect("the path is too long or holds a NUL");
        self
    }

    /// Whether a handler for `SIGSEGV` reports an access to a guard page or a freed large block.
    /// Unless this is called, it does so with a log, sampling or [`OnError::Log`], and under the launcher.
    pub const fn report_segv(mut self, on: bool) -> Self {
        self.report_segv = Some(on);
        self
    }

    /// What follows a report.
    pub const fn on_error(mut self, action: OnError) -> Self {
        self.on_error = action;
        self
    }

    /// Sets `log_path`: reports are appended to this file, whose path has at most 255 bytes.
    /// `"syslog"` names the system log.
    pub const fn log_to(mut self, path: &str) -> Self {
        self.log_path = LogPath::new(path.as_bytes()).expect("log_path is too long or holds a NUL");
        self
    }

    /// How reports and statistics are written.
    pub const fn log_format(mut self, format: LogFormat) -> Self {
        self.log_format = format;
        self
    }

    /// Whether statistics are printed when the program exits.
    pub const fn stats(mut self, on: bool) -> Self {
        self.stats = on;
        self
    }

    /// Keeps a [heap profile](crate::Guarder::profile), with a sample every so many `bytes` on
    /// average. `512 << 10` suits a service, and 0 is off.
    pub const fn profile(mut self, bytes: u32) -> Self {
        assert!(bytes != 1, "profile must be 0, or at least 2 bytes");
        self.profile = bytes;
        self
    }

    /// Sets `profile_path`: keeps a heap profile, and writes it to `PATH.PID.N.pb` at exit.
    pub const fn profile_to(mut self, path: &str) -> Self {
        self.profile_path =
            LogPath::new(path.as_bytes()).expect("profile_path is too long or holds a NUL");
        self
    }

    /// Whether guards use the kernel's markers where it has them, rather than `mprotect`. By default
    /// they do once mappings run short.
    pub const fn guard_markers(mut self, on: bool) -> Self {
        self.guard_markers = Some(on);
        self
    }

    /// Whether to ask for transparent huge pages where they pay.
    pub const fn huge_pages(mut self, on: bool) -> Self {
        self.huge_pages = on;
        self
    }

    /// Whether the `malloc` family in libc's own symbol table is pointed at guarder. It matters
    /// only under the `malloc` feature.
    pub const fn redirect_libc(mut self, on: bool) -> Self {
        self.redirect_libc = on;
        self
    }

    /// Makes these settings final: neither `GUARDER_OPTIONS` nor `/etc/guarder.conf` is read.
    pub const fn ignore_environment(mut self) -> Self {
        self.ignore_environment = true;
        self
    }
}
