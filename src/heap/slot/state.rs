//! The byte that says what a slot holds, and the rules by which threads share it.
//!
//! Whoever changes a slot's bytes first makes it busy, and afterwards publishes its new state. An
//! inspector pins the slot while it reads, and a pinned slot cannot be made busy. So a report always
//! rests on bytes that only the program could have changed.
//!
//! | Bits 7 and 6 | Bits 5 and 4: 00 | 01 | 10 | 11 |
//! |---|---|---|---|---|
//! | 00 | in its bag, unused | freed | released | busy |
//! | 01 | pooled, unused | freed | released | never to be used |
//! | 10 | pinned, unused | freed | released | damaged |
//! | 11 | from `malloc` | from `new` | from `new[]` | live and pinned |
//!
//! The low four bits tell where the latest block's canary ends in its 16 bytes, and so a tiny block's size.

#![allow(unsafe_code)]

use crate::sys::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sys::atomic::{AtomicU8, fence};

const HOLDER: u8 = 0xc0;
const POOLED: u8 = 0x40;
const PINNED: u8 = 0x80;
const LIVE: u8 = 0xc0;
const HISTORY: u8 = 0x30;
const SIZE: u8 = 0x0f;

const BUSY: u8 = 0x30;
const DAMAGED: u8 = 0xb0;
const LIVE_AND_PINNED: u8 = 0xf0;

/// How a block was allocated, and so how it must be freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// `malloc` and its kin, and Rust.
    Malloc,
    /// C++ `new`.
    New,
    /// C++ `new[]`.
    NewArray,
}

/// What last happened to a vacant slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum History {
    Unused,
    /// Its block was erased and marked.
    Freed,
    /// The same, and then it lost its mark, and some or all of its pages.
    Released,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct State(u8);

impl State {
    /// Of a slot that touches a guard, or is left empty so that overflows hit nothing.
    pub const SKIPPED: Self = Self(0x70);

    pub const fn live(family: Family, size_bits: usize) -> Self {
        Self(LIVE | (family as u8) << 4 | size_bits as u8 & SIZE)
    }

    /// Of a slot that is in a pool, in a thread's list, or held by a gate.
    pub const fn pooled(self, history: History) -> Self {
        self.with(POOLED | (history as u8) << 4)
    }

    /// Of a slot that is being changed, or that is lost for good.
    pub const fn busy(self) -> Self {
        self.with(BUSY)
    }

    /// Of a live block whose damage has been reported.
    pub const fn damaged(self) -> Self {
        self.with(DAMAGED)
    }

    /// Of a vacant slot that leaves its bag for a pool, or comes back.
    pub const fn moved(self) -> Self {
        Self(self.0 ^ POOLED)
    }

    /// Of a vacant slot that had a block.
    pub const fn released(self) -> Self {
        self.with(self.0 & HOLDER | (History::Released as u8) << 4)
    }

    const fn with(self, high_bits: u8) -> Self {
        Self(high_bits | self.0 & SIZE)
    }

    pub const fn size_bits(self) -> usize {
        (self.0 & SIZE) as usize
    }

    /// `None` unless the slot is vacant.
    #[inline(always)]
    pub const fn history(self) -> Option<History> {
        match (self.0 & HISTORY) >> 4 {
            _ if self.0 >= LIVE => None,
            0 => Some(History::Unused),
            1 => Some(History::Freed),
            2 => Some(History::Released),
            _ => None,
        }
    }

    /// Whether the slot has a block, or remembers one.
    pub fn has_block(self) -> bool {
        self != Self::SKIPPED && self.history() != Some(History::Unused)
    }

    pub const fn is_in_bag(self) -> bool {
        self.0 < BUSY
    }

    /// False while it is pinned.
    pub const fn is_pooled(self) -> bool {
        self.0.wrapping_sub(POOLED) < HISTORY
    }

    pub const fn is_busy(self) -> bool {
        self.0 & !SIZE == BUSY
    }

    /// Whether the program has the block.
    pub const fn is_in_use(self) -> bool {
        self.0 >= DAMAGED
    }

    /// Whether the block is of `family`, and neither damaged nor pinned.
    pub const fn is_live(self, family: Family) -> bool {
        self.0.wrapping_sub(Self::live(family, 0).0) <= SIZE
    }

    pub const fn is_damaged(self) -> bool {
        self.0 & !SIZE == DAMAGED
    }

    pub const fn is_pinned(self) -> bool {
        self.0 >= LIVE_AND_PINNED || self.0.wrapping_sub(PINNED) < HISTORY
    }

    const fn pinned(self) -> Self {
        match self.is_in_use() {
            true => self.with(LIVE_AND_PINNED),
            false => Self(self.0 & !HOLDER | PINNED),
        }
    }
}

/// A test of eight states at once. It sets the top bit of each byte that passes.
pub(crate) type Filter = fn(u64) -> u64;

pub(crate) const IN_BAG: Filter = |states| !(states | states << 1 | (states << 2 & states << 3));
/// Vacant slots that have had a block.
pub(crate) const USED: Filter = |states| (states << 2 ^ states << 3) & !(states & states << 1);

#[derive(Default)]
#[repr(transparent)]
pub(crate) struct StateCell(AtomicU8);

impl StateCell {
    pub fn load(&self) -> State {
        State(self.0.load(Acquire))
    }

    /// Makes the slot busy if it is still as `seen`, which is not pinned. Of two threads that race,
    /// one fails.
    #[inline(always)]
    pub fn acquire(&self, seen: State) -> bool {
        let is_ours = self.swap(seen, seen.busy());
        fence(Release);
        is_ours
    }

    /// Keeps the slot as `seen`, if it still is, until the next `publish`.
    ///
    /// # Safety
    /// The caller holds the lock of its bin, for which a thread that meets the pin waits.
    pub unsafe fn pin(&self, seen: State) -> bool {
        self.swap(seen, seen.pinned())
    }

    /// Ends any pin on a vacant slot.
    ///
    /// # Safety
    /// As for `pin`.
    pub unsafe fn unpin(&self) {
        let state = self.load();
        if let Some(history) = state.history().filter(|_| state.is_pinned()) {
            // SAFETY: only the holder of the lock can have pinned it.
            unsafe { self.publish(state.pooled(history)) };
        }
    }

    /// # Safety
    /// The caller has the slot: it is busy or pinned, or in its bag under the lock.
    pub unsafe fn publish(&self, state: State) {
        self.0.store(state.0, Release);
    }

    fn swap(&self, from: State, to: State) -> bool {
        (self.0.compare_exchange(from.0, to.0, AcqRel, Relaxed)).is_ok()
    }
}
