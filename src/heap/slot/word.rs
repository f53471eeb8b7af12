//! The word that describes a slot, and the rules by which threads share it.
//!
//! Whoever changes a slot's bytes first makes it `Busy`, and afterwards publishes its new state.
//! An inspector, of which there is one at a time, pins the word while it reads. A `claim` respects
//! the pin. A `seize` does not, and the inspector then learns from `unpin` that what it read means
//! nothing. So a report always rests on bytes that only the program could have changed.

use crate::sys::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sys::atomic::{AtomicU32, fence};

const STATE: u32 = 0b111;
const PINNED: u32 = 0b1000;
/// Offsets are multiples of 16, which leaves the four bits above free.
const OFFSET: u32 = 0x3ff0;
const SIZE_SHIFT: u32 = 14;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// Never used, or not since its pages were released. The word may still describe a block.
    Fresh,
    /// Freed. The word still describes the last block.
    Free,
    Busy,
    /// Free, damaged and reported: never to be used again.
    Retired,
    Live(Family),
    /// Live, damaged and reported: to be retired when it is freed.
    Damaged,
}

impl State {
    #[inline(always)]
    const fn bits(self) -> u32 {
        match self {
            Self::Fresh => 0,
            Self::Free => 1,
            Self::Busy => 2,
            Self::Retired => 3,
            Self::Live(family) => 4 + family as u32,
            Self::Damaged => 7,
        }
    }
}

/// A slot's state, and the offset and exact size of its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Word(u32);

impl Word {
    /// Of a slot that never had a block.
    pub const FRESH: Self = Self(0);

    /// Whether the word describes a block, which may be a former one.
    #[inline(always)]
    pub fn has_block(self) -> bool {
        self.unpinned() != Self::FRESH
    }

    #[inline(always)]
    pub const fn new(state: State, offset: usize, size: usize) -> Self {
        Self(((size as u32) << SIZE_SHIFT) | offset as u32 | state.bits())
    }

    #[inline(always)]
    pub const fn state(self) -> State {
        match self.0 & STATE {
            0 => State::Fresh,
            1 => State::Free,
            2 => State::Busy,
            3 => State::Retired,
            4 => State::Live(Family::Malloc),
            5 => State::Live(Family::New),
            6 => State::Live(Family::NewArray),
            _ => State::Damaged,
        }
    }

    /// Whether the word is in `state` and not pinned.
    #[inline(always)]
    pub const fn is(self, state: State) -> bool {
        self.0 & (STATE | PINNED) == state.bits()
    }

    /// Whether the slot is `Fresh` or `Free`.
    #[inline(always)]
    pub const fn is_vacant(self) -> bool {
        matches!(self.state(), State::Fresh | State::Free)
    }

    /// Whether the program has the block.
    #[inline]
    pub const fn is_in_use(self) -> bool {
        matches!(self.state(), State::Live(_) | State::Damaged)
    }

    #[inline(always)]
    pub const fn is_pinned(self) -> bool {
        self.0 & PINNED != 0
    }

    #[inline(always)]
    pub const fn unpinned(self) -> Self {
        Self(self.0 & !PINNED)
    }

    #[inline(always)]
    pub const fn offset(self) -> usize {
        (self.0 & OFFSET) as usize
    }

    #[inline(always)]
    pub const fn size(self) -> usize {
        (self.0 >> SIZE_SHIFT) as usize
    }

    /// The offset and the size together: a multiple of 16.
    #[inline(always)]
    pub const fn place(self) -> u32 {
        self.0 & !(STATE | PINNED)
    }

    #[inline(always)]
    pub const fn with(self, state: State) -> Self {
        Self(self.place() | state.bits())
    }
}

#[derive(Default)]
#[repr(transparent)]
pub(crate) struct WordCell(AtomicU32);

impl WordCell {
    #[inline(always)]
    pub fn load(&self) -> Word {
        Word(self.0.load(Acquire))
    }

    /// Makes the slot `Busy` if it is still as `seen`, which is not pinned. Of two threads that
    /// race, one fails.
    #[inline(always)]
    pub fn claim(&self, seen: Word) -> bool {
        let claimed = self.swap(seen, seen.with(State::Busy));
        fence(Release);
        claimed
    }

    /// Makes `Busy` a free slot that no other thread can claim.
    #[inline(always)]
    pub fn seize(&self) {
        self.0.store(State::Busy.bits(), Relaxed);
        fence(Release);
    }

    /// Ends `Busy`.
    #[inline(always)]
    pub fn publish(&self, word: Word) {
        self.0.store(word.0, Release);
    }

    /// The damage that `find` sees while the word stays as `seen`. It is noted in the word, to be
    /// reported once. The caller is the inspector.
    pub fn examine<T>(&self, seen: Word, find: impl FnOnce() -> Option<T>) -> Option<T> {
        if !self.pin(seen) {
            return None;
        }
        let damage = find();
        let next = match damage {
            None => seen,
            Some(_) if seen.is_vacant() => seen.with(State::Retired),
            Some(_) => seen.with(State::Damaged),
        };
        let stayed = self.unpin(seen, next);
        damage.filter(|_| stayed)
    }

    pub fn pin(&self, seen: Word) -> bool {
        self.swap(seen, Word(seen.0 | PINNED))
    }

    /// Replaces the pinned word with `next`. False if the slot was seized meanwhile.
    pub fn unpin(&self, seen: Word, next: Word) -> bool {
        fence(Acquire);
        self.swap(Word(seen.0 | PINNED), next)
    }

    #[inline(always)]
    fn swap(&self, from: Word, to: Word) -> bool {
        self.0
            .compare_exchange(from.0, to.0, AcqRel, Relaxed)
            .is_ok()
    }
}
