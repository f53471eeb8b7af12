//! Every option, declared once. The help text comes from here, and the manual is tested against it.

use core::fmt;

use super::shown::{self, Shown};
use super::value::{self, choice, is};
use super::{
    Allocator, Copies, GuardSide, Leaks, LogFormat, Metadata, OnError, Options, Ratio, Tagging,
    Wipe,
};

#[derive(Debug)]
pub(super) struct Entry {
    pub name: &'static str,
    pub range: &'static str,
    pub default: &'static str,
    pub help: &'static str,
    /// Reads the value and stores it; changes nothing if it is not valid.
    pub set: fn(&mut Options, &[u8]) -> Option<()>,
    pub get: fn(&Options) -> Shown<'_>,
}

pub(super) const SWITCH: &str = "on or off";
const RATIO: &str = "0 to 1/2";
const INTERVAL: &str = "off, or 1 to 4294967295";

const METADATA: &[(&str, Metadata)] = &[
    ("local", Metadata::Local),
    ("pkey", Metadata::Pkey),
    ("server", Metadata::Server),
];
const TAGGING: &[(&str, Tagging)] = &[
    ("off", Tagging::Off),
    ("sync", Tagging::Sync),
    ("async", Tagging::Async),
];
const LEAKS: &[(&str, Leaks)] = &[
    ("off", Leaks::Off),
    ("on", Leaks::On),
    ("fail", Leaks::Fail),
];
const ON_ERROR: &[(&str, OnError)] = &[("abort", OnError::Abort), ("log", OnError::Log)];
const FORMATS: &[(&str, LogFormat)] = &[("text", LogFormat::Text), ("json", LogFormat::Json)];
const ALLOCATORS: &[(&str, Allocator)] = &[
    ("guarder", Allocator::Guarder),
    ("system", Allocator::System),
    ("glibc", Allocator::System),
];

const WIPES: &[(&str, Wipe)] = &[
    ("on", Wipe::All),
    ("small", Wipe::Small),
    ("off", Wipe::Off),
];
const COPIES: &[(&str, Copies)] = &[
    ("on", Copies::On),
    ("exact", Copies::Exact),
    ("off", Copies::Off),
];
const MARKERS: &[(&str, Option<bool>)] =
    &[("auto", None), ("on", Some(true)), ("off", Some(false))];
const SIDES: &[(&str, GuardSide)] = &[
    ("random", GuardSide::Random),
    ("after", GuardSide::After),
    ("before", GuardSide::Before),
];

type Preset = (&'static str, fn() -> Options);
pub(crate) const PRESETS: &[Preset] = &[
    ("fast", Options::fast),
    ("default", Options::new),
    ("strict", Options::strict),
    ("debug", Options::debug),
];

pub(super) fn preset(name: &[u8]) -> Option<Options> {
    choice(name, PRESETS).map(|build| build())
}

/// The preset that these options amount to, or "custom".
fn preset_of(options: &Options) -> Shown<'_> {
    let fitting = PRESETS.iter().find(|(_, build)| {
        let mut adopted = *options;
        adopted.adopt(build());
        adopted == *options
    });
    Shown::Word(fitting.map_or("custom", |(name, _)| name))
}

pub(super) static TABLE: &[Entry] = &[
    Entry {
        name: "preset",
        range: "fast, default, strict or debug",
        default: "default",
        help: "Starting values, applied before the settings beside it",
        set: |options, text| preset(text).map(|preset| options.adopt(preset)),
        get: preset_of,
    },
    Entry {
        name: "entropy",
        range: "0 to 16",
        default: "9",
        help: "Bits of randomness in a block's address",
        set: |options, text| value::entropy(text).map(|new| options.entropy = new),
        get: |options| Shown::Number(options.entropy.into()),
    },
    Entry {
        name: "pool_bytes",
        range: "a size such as 64K, or unlimited",
        default: "64K",
        help: "Memory for the candidate slots of each pool",
        set: |options, text| value::size(text).map(|new| options.pool_bytes = new),
        get: |options| shown::size(options.pool_bytes),
    },
    Entry {
        name: "quarantine",
        range: "off, auto, or 2 to 65536",
        default: "auto",
        help: "Frees that a freed slot waits before it can be drawn again",
        set: |options, text| value::quarantine(text).map(|new| options.quarantine = new),
        get: |options| shown::quarantine(options.quarantine),
    },
    Entry {
        name: "fresh_interval",
        range: INTERVAL,
        default: "off",
        help: "Take a slot of fresh memory at one call in so many, even if freed ones wait",
        set: |options, text| value::interval(text).map(|new| options.fresh_interval = new),
        get: |options| shown::interval(options.fresh_interval),
    },
    Entry {
        name: "guard_ratio",
        range: RATIO,
        default: "10%",
        help: "Share of pages that are guards",
        set: |options, text| value::ratio(text).map(|new| options.guard_ratio = new),
        get: |options| Shown::Ratio(options.guard_ratio),
    },
    Entry {
        name: "overprovision",
        range: RATIO,
        default: "1/8",
        help: "Share of slots that are never used",
        set: |options, text| value::ratio(text).map(|new| options.overprovision = new),
        get: |options| Shown::Ratio(options.overprovision),
    },
    Entry {
        name: "offset_reserve",
        range: RATIO,
        default: "1/8",
        help: "Share of a slot kept for a random offset",
        set: |options, text| value::ratio(text).map(|new| options.offset_reserve = new),
        get: |options| Shown::Ratio(options.offset_reserve),
    },
    Entry {
        name: "canary",
        range: SWITCH,
        default: "on",
        help: "Put a canary after each block",
        set: |options, text| value::switch(text).map(|new| options.canary = new),
        get: |options| shown::switch(options.canary),
    },
    Entry {
        name: "wipe",
        range: "on, small or off",
        default: "on",
        help: "Erase freed blocks, and verify them whole on reuse",
        set: |options, text| {
            let switched = value::switch(text).map(Wipe::from_switch);
            switched
                .or(choice(text, WIPES))
                .map(|new| options.wipe = new)
        },
        get: |options| shown::choice(options.wipe, WIPES),
    },
    Entry {
        name: "poison",
        range: SWITCH,
        default: "off",
        help: "Fill freed slots with a secret pattern rather than zeroes",
        set: |options, text| value::switch(text).map(|new| options.poison = new),
        get: |options| shown::switch(options.poison),
    },
    Entry {
        name: "check_copies",
        range: "on, exact or off",
        default: "on",
        help: "Check string, formatting and I/O calls against the sizes of blocks",
        set: |options, text| {
            let switched = value::switch(text).map(Copies::from_switch);
            (switched.or(choice(text, COPIES))).map(|new| options.check_copies = new)
        },
        get: |options| shown::choice(options.check_copies, COPIES),
    },
    Entry {
        name: "neighbour_interval",
        range: INTERVAL,
        default: "16",
        help: "Check the slots beside a block at one call in so many",
        set: |options, text| value::interval(text).map(|new| options.neighbour_interval = new),
        get: |options| shown::interval(options.neighbour_interval),
    },
    Entry {
        name: "patrol_interval",
        range: INTERVAL,
        default: "1024",
        help: "Check a little more of the whole heap at one call in so many",
        set: |options, text| value::interval(text).map(|new| options.patrol_interval = new),
        get: |options| shown::interval(options.patrol_interval),
    },
    Entry {
        name: "strict_delete",
        range: SWITCH,
        default: "off",
        help: "C++ delete must name the exact size and match the call that allocated",
        set: |options, text| value::switch(text).map(|new| options.strict_delete = new),
        get: |options| shown::switch(options.strict_delete),
    },
    Entry {
        name: "sites",
        range: "off, exact, or 2 to 4096",
        default: "off",
        help: "Keep call sites' addresses apart, each alone or in so many buckets",
        set: |options, text| value::sites(text).map(|new| options.sites = new),
        get: |options| shown::sites(options.sites),
    },
    Entry {
        name: "sample",
        range: INTERVAL,
        default: "off",
        help: "Put one block in so many against a guard page and record its history",
        set: |options, text| value::interval(text).map(|new| options.sample = new),
        get: |options| shown::interval(options.sample),
    },
    Entry {
        name: "guard_side",
        range: "random, after or before",
        default: "random",
        help: "Which end of a sampled block lies against its guard page",
        set: |options, text| choice(text, SIDES).map(|new| options.guard_side = new),
        get: |options| shown::choice(options.guard_side, SIDES),
    },
    Entry {
        name: "guard_align",
        range: "1, 2, 4, 8 or 16",
        default: "16",
        help: "Alignment of a sampled block whose end lies against its guard page",
        set: |options, text| value::alignment(text).map(|new| options.guard_align = new),
        get: |options| Shown::Number(options.guard_align.into()),
    },
    Entry {
        name: "sweep",
        range: SWITCH,
        default: "off",
        help: "Reuse no block while a scan of memory finds a pointer into it",
        set: |options, text| value::switch(text).map(|new| options.sweep = new),
        get: |options| shown::switch(options.sweep),
    },
    Entry {
        name: "sweep_share",
        range: "above 0, up to 1/2",
        default: "25%",
        help: "Scan when the bytes freed reach this share of the bytes last scanned",
        set: |options, text| {
            value::ratio(text)
                .filter(|new| *new != Ratio::ZERO)
                .map(|new| options.sweep_share = new)
        },
        get: |options| Shown::Ratio(options.sweep_share),
    },
    Entry {
        name: "metadata",
        range: "local, pkey or server",
        default: "local",
        help: "What keeps a stray write away from the allocator's records",
        set: |options, text| choice(text, METADATA).map(|new| options.metadata = new),
        get: |options| shown::choice(options.metadata, METADATA),
    },
    Entry {
        name: "tagging",
        range: "off, sync or async",
        default: "off",
        help: "Check every access to a block with Arm's memory tags",
        set: |options, text| choice(text, TAGGING).map(|new| options.tagging = new),
        get: |options| shown::choice(options.tagging, TAGGING),
    },
    Entry {
        name: "check_at_free",
        range: SWITCH,
        default: "off",
        help: "Check the slots beside a block in every free, rather than later with a batch",
        set: |options, text| value::switch(text).map(|new| options.check_at_free = new),
        get: |options| shown::switch(options.check_at_free),
    },
    Entry {
        name: "check_at_exit",
        range: SWITCH,
        default: "off",
        help: "Check the whole heap when the program exits",
        set: |options, text| value::switch(text).map(|new| options.check_at_exit = new),
        get: |options| shown::switch(options.check_at_exit),
    },
    Entry {
        name: "leaks",
        range: "off, on or fail",
        default: "off",
        help: "At exit, report the blocks that no pointer leads to",
        set: |options, text| {
            let switched = value::switch(text).map(|on| LEAKS[usize::from(on)].1);
            (switched.or(choice(text, LEAKS))).map(|new| options.leaks = new)
        },
        get: |options| shown::choice(options.leaks, LEAKS),
    },
    Entry {
        name: "leak_suppressions",
        range: "none, or a path of up to 255 bytes",
        default: "none",
        help: "A file that names the functions and libraries whose leaks are known",
        set: |options, text| value::file(text).map(|new| options.leak_suppressions = new),
        get: |options| shown::file(&options.leak_suppressions),
    },
    Entry {
        name: "on_error",
        range: "abort or log",
        default: "abort",
        help: "Whether the program dies or carries on after a report",
        set: |options, text| choice(text, ON_ERROR).map(|new| options.on_error = new),
        get: |options| shown::choice(options.on_error, ON_ERROR),
    },
    Entry {
        name: "log_path",
        range: "stderr, syslog, or a path of up to 255 bytes",
        default: "stderr",
        help: "Where reports and statistics go",
        set: |options, text| value::log_path(text).map(|new| options.log_path = new),
        get: |options| shown::log_path(&options.log_path),
    },
    Entry {
        name: "log_format",
        range: "text or json",
        default: "text",
        help: "Whether a report is text for a person or one line of JSON",
        set: |options, text| choice(text, FORMATS).map(|new| options.log_format = new),
        get: |options| shown::choice(options.log_format, FORMATS),
    },
    Entry {
        name: "report_segv",
        range: "auto, on or off",
        default: "auto",
        help: "Report an access to a guard page or a freed large block, from a signal handler",
        set: |options, text| value::switch_or_auto(text).map(|new| options.report_segv = new),
        get: |options| (options.report_segv).map_or(Shown::Word("auto"), shown::switch),
    },
    Entry {
        name: "stats",
        range: SWITCH,
        default: "off",
        help: "Print statistics when the program exits",
        set: |options, text| value::switch(text).map(|new| options.stats = new),
        get: |options| shown::switch(options.stats),
    },
    Entry {
        name: "profile",
        range: "off, on, or a size such as 64K",
        default: "off",
        help: "Keep a heap profile, with a sample every so many bytes; on is 512K",
        set: |options, text| value::profile(text).map(|new| options.profile = new),
        get: |options| shown::interval(options.profile),
    },
    Entry {
        name: "profile_path",
        range: "none, or a path of up to 255 bytes",
        default: "none",
        help: "Keep a heap profile, and write it to PATH.PID.N.pb at exit",
        set: |options, text| value::file(text).map(|new| options.profile_path = new),
        get: |options| shown::file(&options.profile_path),
    },
    Entry {
        name: "guard_markers",
        range: "auto, on or off",
        default: "auto",
        help: "Use the kernel's guard markers rather than mprotect; auto does once mappings run short",
        set: |options, text| {
            let switched = value::switch(text).map(Some);
            (switched.or(choice(text, MARKERS))).map(|new| options.guard_markers = new)
        },
        get: |options| shown::choice(options.guard_markers, MARKERS),
    },
    Entry {
        name: "huge_pages",
        range: SWITCH,
        default: "on",
        help: "Ask for transparent huge pages where they pay",
        set: |options, text| value::switch(text).map(|new| options.huge_pages = new),
        get: |options| shown::switch(options.huge_pages),
    },
    Entry {
        name: "redirect_libc",
        range: SWITCH,
        default: "on",
        help: "Point the malloc family in libc's own symbol table at guarder",
        set: |options, text| value::switch(text).map(|new| options.redirect_libc = new),
        get: |options| shown::switch(options.redirect_libc),
    },
    Entry {
        name: "allocator",
        range: "guarder or system",
        default: "guarder",
        help: "With system, hand the program back to glibc's allocator, unprotected",
        set: |options, text| choice(text, ALLOCATORS).map(|new| options.allocator = new),
        get: |options| shown::choice(options.allocator, ALLOCATORS),
    },
    Entry {
        name: "help",
        range: SWITCH,
        default: "off",
        help: "List the options and exit",
        set: |options, text| value::switch(text).map(|new| options.help = new),
        get: |options| shown::switch(options.help),
    },
];

pub(super) fn find(name: &[u8]) -> Option<&'static Entry> {
    let name = choice(name, &[("neighbor_interval", &b"neighbour_interval"[..])]).unwrap_or(name);
    TABLE.iter().find(|entry| is(name, entry.name))
}

/// What `help=1` prints.
pub(crate) struct Help;

impl fmt::Display for Help {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            out,
            "guarder's options, set as in GUARDER_OPTIONS=preset=strict,entropy=12\n"
        )?;
        for Entry {
            name,
            range,
            default,
            help,
            ..
        } in TABLE
        {
            writeln!(out, "  {name}={default}  ({range})\n      {help}")?;
        }
        Ok(())
    }
}
