//! The memory that a program shares with its server. Each half has one writer, and starts as zero.

use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};
use core::time::Duration;

use crossbeam_utils::CachePadded;

use crate::heap::ledger::MAX_SLOTS;
use crate::sys::companion::Pulse;
use crate::sys::shared;

/// There is a line for each book, which one thread at a time uses.
pub(crate) const LINES: usize = 8;
pub(super) const RING_WORDS: usize = 4096;
/// Two for each pool that is served ahead of need: one to take from while the other is filled.
pub(super) const TRAYS: usize = 32;
pub(super) const TRAY_SLOTS: usize = 2048;
/// Either side looks this often before it sleeps, which takes about as long as waking would.
const SPINS: usize = 2000;

/// Written by the program. The server believes none of it.
pub(super) struct Requests {
    /// The server sleeps on this.
    bell: CachePadded<AtomicU32>,
    pub lines: [Ring; LINES],
}

pub(super) struct Ring {
    /// Counts the words of whole messages, and wraps.
    pub posted: CachePadded<AtomicU32>,
    /// Whether the program sleeps on `served`.
    pub waiting: AtomicBool,
    words: [AtomicU64; RING_WORDS],
}

/// Written by the server, which never reads it back. Read-only in the program.
pub(super) struct Replies {
    pub pulse: Pulse,
    /// Why the server left, as an `Objection`.
    pub objection: AtomicU32,
    /// While the server sleeps, the value of the bell that wakes it. Otherwise zero.
    alarm: CachePadded<AtomicU32>,
    pub lines: [Counter; LINES],
}

pub(super) struct Counter {
    /// Counts the words that were dealt with. What they asked for is in place.
    pub served: CachePadded<AtomicU32>,
    pub has_surplus: AtomicBool,
    /// The bag that the last `Release` or `Dismiss` came to, plus one.
    pub bag: AtomicU32,
    pub lent: [AtomicU64; MAX_SLOTS / 64],
    pub trays: [Tray; TRAYS],
}

pub(super) struct Tray {
    pub len: AtomicU32,
    pub loans: [AtomicU64; TRAY_SLOTS],
}

impl Ring {
    #[inline]
    pub fn word(&self, position: u32) -> &AtomicU64 {
        &self.words[position as usize % RING_WORDS]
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

    /// The server's sleep, unless it `has_work`. True if it lasted until `limit`.
    pub fn sleep(self, limit: Duration, has_work: impl Fn() -> bool) -> bool {
        let (bell, alarm) = (&self.requests.bell, &self.replies.alarm);
        let silent = bell.load(Acquire);
        alarm.store(silent.wrapping_add(1).max(1), Relaxed);
        fence(SeqCst);
        let undisturbed = !has_work() && shared::wait(bell, silent, limit);
        alarm.store(0, Relaxed);
        undisturbed
    }
}

/// Spinning pays only while both sides have a processor, so each failure makes it rarer.
#[derive(Clone, Copy, Default)]
pub(super) struct Patience {
    failures: u32,
    turns_to_skip: u32,
}

impl Patience {
    /// Whether `is_ready` came true so soon that sleeping would not pay.
    pub fn spin_until(&mut self, is_ready: impl Fn() -> bool) -> bool {
        if self.turns_to_skip > 0 {
            self.turns_to_skip -= 1;
            return false;
        }
        let ready = (0..SPINS).any(|_| {
            core::hint::spin_loop();
            is_ready()
        });
        self.failures = if ready { 0 } else { self.failures.min(7) + 1 };
        self.turns_to_skip = (1 << self.failures) / 4;
        ready
    }
}
