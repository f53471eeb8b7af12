//! The memory that a program shares with its server. Each half has one writer, and starts as zero.

use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64, fence};
use core::time::Duration;

use crossbeam_utils::CachePadded;

use crate::heap::Passage;
use crate::sys::companion::Pulse;
use crate::sys::shared;

/// The classes are dealt out among this many rings, which one thread at a time writes to. They are few,
/// since each counts against a limit on locked memory.
pub(super) const LINES: usize = 2;
pub(super) const RING_WORDS: u32 = 8192;

/// Written by the program. The server believes none of it.
pub(super) struct Requests {
    /// The server sleeps on this.
    bell: CachePadded<AtomicU32>,
    pub rings: [Ring; LINES],
}

pub(super) struct Ring {
    /// Counts the messages, and wraps.
    pub posted: CachePadded<AtomicU32>,
    words: [AtomicU64; RING_WORDS as usize],
}

/// Written by the server, and read-only in the program.
pub(super) struct Replies {
    pub pulse: Pulse,
    /// Why the server left, as an `Objection`.
    pub objection: AtomicU32,
    /// While the server sleeps, the value of the bell that wakes it. Otherwise zero.
    alarm: CachePadded<AtomicU32>,
    /// How many messages of each ring it has dealt with.
    pub served: [CachePadded<AtomicU32>; LINES],
}

impl Ring {
    #[inline]
    pub fn word(&self, position: u32) -> &AtomicU64 {
        &self.words[(position % RING_WORDS) as usize]
    }
}

/// One slot or large block has left its pool, or come back. It is written as one word, and a word of
/// zero says nothing.
#[derive(Clone, Copy)]
pub(super) struct Message {
    pub address: usize,
    pub passage: Passage,
}

impl Message {
    #[inline(always)]
    pub fn pack(self) -> u64 {
        (self.address as u64) << 1 | u64::from(self.passage == Passage::Out)
    }

    pub fn unpack(word: u64) -> Option<Self> {
        let passage = if word & 1 == 1 {
            Passage::Out
        } else {
            Passage::Back
        };
        let address = (word >> 1) as usize;
        (word != 0).then_some(Self { address, passage })
    }
}

/// Why a server leaves a program that is still running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Objection {
    Malformed = 1,
    NotInUse,
    InUse,
    NoMemory,
}

impl Objection {
    pub fn explain(code: u32) -> &'static str {
        match code {
            0 => "the ledger's server has died",
            1 => "metadata corruption: the ledger's server was sent a malformed message",
            2 => "metadata corruption: the ledger's server saw a block freed that was not in use",
            3 => "metadata corruption: the ledger's server saw a slot drawn that was in use",
            _ => "the ledger's server has run out of memory",
        }
    }
}

/// Both halves, as one side sees them.
#[derive(Clone, Copy)]
pub(super) struct Channel {
    pub requests: &'static Requests,
    pub replies: &'static Replies,
}

impl Channel {
    /// Makes the server see what was posted. Of many callers, one makes the system call.
    pub fn wake_server(self) {
        fence(SeqCst);
        let (bell, alarm) = (&self.requests.bell, self.replies.alarm.load(Relaxed));
        if alarm != 0 && bell.swap(alarm, Relaxed) != alarm {
            shared::wake(bell);
        }
    }

    /// The server's sleep, unless it `is_needed`.
    pub fn sleep(self, limit: Duration, is_needed: impl Fn() -> bool) {
        let (bell, alarm) = (&self.requests.bell, &self.replies.alarm);
        let silent = bell.load(Acquire);
        alarm.store(silent.wrapping_add(1).max(1), Relaxed);
        fence(SeqCst);
        if !is_needed() {
            shared::wait(bell, silent, limit);
        }
        alarm.store(0, Relaxed);
    }
}
