//! What a script's bytes mean. Steps have one length, so a mutation changes only its own.

use std::vec::Vec;

use super::Trouble;
use super::kernel::{Quirks, Refusal};
use crate::heap::Request;
use crate::heap::class::{BIG_SLOT, MAX_SMALL};
use crate::heap::slot::Family;
use crate::settings::{Metadata, OnError, Options};
use crate::sys::pkey::Key;

/// One byte chooses from each line, or half the time leaves the setting to the preset.
const SETTINGS: [(&str, &[&str]); 22] = [
    ("preset", &["fast", "strict"]),
    ("entropy", &["0", "1", "2", "4", "6", "10"]),
    ("pool_bytes", &["0", "4K", "1M", "unlimited"]),
    ("quarantine", &["off", "auto", "2", "100"]),
    ("guard_ratio", &["0", "1%", "1/2"]),
    ("overprovision", &["0", "1/3", "1/2"]),
    ("offset_reserve", &["0", "1%", "1/2"]),
    ("canary", &["on", "on", "off"]),
    ("wipe", &["on", "small", "off"]),
    ("poison", &["on", "off"]),
    ("fresh_interval", &["off", "1", "8"]),
    ("neighbour_interval", &["off", "1", "5"]),
    ("patrol_interval", &["off", "1", "30"]),
    ("strict_delete", &["on", "off"]),
    ("sites", &["off", "off", "exact"]),
    ("sample", &["off", "off", "1", "9"]),
    ("guard_side", &["after", "before"]),
    ("guard_align", &["1", "8", "16"]),
    ("sweep", &["off", "off", "on"]),
    ("metadata", &["local", "local", "pkey", "server"]),
    ("on_error", &["abort", "log"]),
    ("guard_markers", &["auto", "on", "off"]),
];

pub(super) const FAMILIES: [Family; 3] = [Family::Malloc, Family::New, Family::NewArray];

#[derive(Debug)]
pub(super) struct Setup {
    pub options: Options,
    pub seed: u8,
    pub quirks: Quirks,
    /// How many mappings the heap is to think that it has used already.
    pub mappings_taken: isize,
    pub first_refusal: Refusal,
}

impl Setup {
    pub const LEN: usize = SETTINGS.len() + 3;

    pub fn decode(
        [choices @ .., seed, quirks, refusal]: &[u8; Self::LEN],
        trouble: Trouble,
    ) -> Self {
        let chosen = SETTINGS
            .iter()
            .zip(choices)
            .filter_map(|((name, values), &byte)| {
                let choice = usize::from(byte) % (2 * values.len());
                let value = values[choice.checked_sub(values.len())?];
                Some(std::format!("{name}={value}"))
            });
        let text = chosen.collect::<Vec<_>>().join(",");
        let mut options = Options::new().parse(text.as_bytes()).unwrap();
        if trouble != Trouble::None {
            // A script carries on after a report.
            options.on_error = OnError::Log;
        }
        // A server that is refused its memory ends the program, by design.
        let is_fatal = options.metadata == Metadata::Server && trouble == Trouble::Refusals;
        if is_fatal || !is_available(options.metadata) {
            options.metadata = Metadata::Local;
        }
        Self {
            options,
            seed: *seed,
            quirks: Quirks {
                ignores_advice: quirks & 0x07 == 0x07,
            },
            mappings_taken: [0, 0, 25_000, 40_000][usize::from(quirks >> 3) % 4],
            first_refusal: Refusal::decode([*refusal, 0, 0, 0]),
        }
    }
}

/// Whether this machine can keep the metadata in that way.
pub(super) fn is_available(metadata: Metadata) -> bool {
    match metadata {
        Metadata::Local => true,
        // SAFETY: no page gets the key.
        Metadata::Pkey => Key::allocate().map(|key| unsafe { key.free() }).is_ok(),
        Metadata::Server => std::env::var_os("GUARDER_TEST_QEMU").is_none(),
    }
}

/// `which` picks a block, counting round those there are.
#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    /// A `dense` block is filled. A long one that is not has only its ends written.
    Allocate {
        request: Request,
        family: Family,
        count: usize,
        dense: bool,
    },
    Free {
        which: usize,
        count: usize,
        stride: usize,
    },
    /// Frees a block and allocates its like, over and over.
    Churn {
        which: usize,
        count: usize,
    },
    Resize {
        which: usize,
        size: usize,
    },
    /// Resizes by a little, which is where a block stays in place.
    Nudge {
        which: usize,
        by: isize,
    },
    /// Makes a block's whole pages inaccessible, as programs do to stacks and secrets.
    Protect {
        which: usize,
    },
    SwitchThread,
    ReplaceThread,
    Fork,
    Trim,
    KeepPages,
    /// Forgets the freed blocks if told to, and then sweeps, where that is on.
    Sweep {
        forgets: bool,
    },
    CheckHeap,
    Audit,
    Commit {
        bug: Bug,
        which: usize,
        detail: usize,
    },
    Refuse(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Bug {
    DoubleFree,
    InteriorFree,
    ForeignFree,
    WrongSize,
    WrongFamily,
    Overflow,
    Underflow,
    WriteAfterFree,
}

impl Step {
    pub const LEN: usize = 6;

    pub fn decode(&[kind, a, b, c, d, e]: &[u8; Self::LEN], trouble: Trouble) -> Self {
        let (which, size) = (usize::from(a), size(b, u16::from_le_bytes([c, d])));
        let many = 1 + usize::from(e) * usize::from(e) / 32;
        let allocate = |count: usize| Self::Allocate {
            request: request(size, a),
            family: FAMILIES[usize::from(e) % 3],
            count: count.min(1 + (4 << 20) / (size + 1)),
            dense: e & 4 == 0,
        };
        let free = |count| Self::Free {
            which,
            count,
            stride: usize::from(b % 4),
        };
        match kind % 64 {
            16..20 => allocate(many),
            20..28 => free(1),
            28..31 => free(4 * many),
            31..34 => Self::Churn { which, count: many },
            34..39 => Self::Resize { which, size },
            39..42 => Self::Nudge {
                which,
                by: isize::from(c as i8) << (b % 3 * 6),
            },
            42 => Self::Protect { which },
            43 | 44 => Self::SwitchThread,
            45 => Self::ReplaceThread,
            46 => Self::Fork,
            47 if a < 64 => Self::KeepPages,
            47 => Self::Trim,
            15 => Self::Sweep {
                forgets: a & 1 != 0,
            },
            48 => Self::CheckHeap,
            49 => Self::Audit,
            50..58 if trouble == Trouble::Refusals => Self::Refuse(Refusal::decode([a, b, c, d])),
            50.. if trouble != Trouble::None => Self::Commit {
                bug: BUGS[usize::from(b) % BUGS.len()],
                which,
                detail: u32::from_le_bytes([c, d, e, 0]) as usize,
            },
            _ => allocate(1),
        }
    }
}

const BUGS: [Bug; 8] = [
    Bug::DoubleFree,
    Bug::InteriorFree,
    Bug::ForeignFree,
    Bug::WrongSize,
    Bug::WrongFamily,
    Bug::Overflow,
    Bug::Underflow,
    Bug::WriteAfterFree,
];

/// Mostly small, and often at an edge between two ways of serving a block.
fn size(scale: u8, number: u16) -> usize {
    let number = usize::from(number);
    let near = |edge: usize| edge + number % 64 - 32;
    match scale % 32 {
        0..10 => number % 64,
        10..16 => number % 600,
        16..20 => number % (2 * BIG_SLOT),
        20..22 => number,
        22..25 => near(64 << (number / 64 % 15)),
        25 => near(MAX_SMALL),
        26 => (number % 80) << 12,
        27..29 => number * 8,
        29 => number * 64,
        30 => number * 2048,
        _ if scale > 128 => usize::MAX >> (number % 18) >> 1 << 1,
        _ => 0,
    }
}

fn request(size: usize, manner: u8) -> Request {
    let plain = Request::new(size);
    let detail = manner / 8;
    match manner % 8 {
        0..4 => plain,
        4 => plain.zeroed(),
        5 => plain.aligned(1 << (detail % 23)),
        6 => plain.aligned(32 << (detail % 10)).zeroed(),
        _ => plain.partition((detail % 3).into()),
    }
}
