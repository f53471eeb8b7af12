//! The record of an extent and its block. Threads share it by the rules of a slot's word.

use core::cell::Cell;
use core::hash::Hash;
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32, AtomicUsize};

use super::extent::Extent;
use crate::heap::slot::{Word, WordCell};
use crate::heap::{Block, Seams};

#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Large {
    /// Only its state is used.
    pub word: WordCell,
    /// A copy of the extent's, for statistics.
    partition: AtomicU32,
    start: AtomicUsize,
    size: AtomicUsize,
    /// Left to a gate.
    pub mark: AtomicU8,
    /// Left to another mode. It stays with the record from one block to the next.
    pub attachment: AtomicPtr<()>,
    /// Written while the word is `Busy`, and read while it is `Busy` or pinned.
    extent: Cell<Extent>,
    /// A keeper's seal on the word, the block and the extent. Used as `extent` is.
    seal: Cell<u64>,
}

// SAFETY: each `Cell` is used by one thread at a time, as its comment says.
unsafe impl Sync for Large {}

impl Large {
    /// The latest block.
    #[inline]
    pub fn block(&self) -> Block {
        Block {
            start: self.start.load(Relaxed),
            size: self.size.load(Relaxed),
        }
    }

    pub fn partition(&self) -> u32 {
        self.partition.load(Relaxed)
    }

    pub(super) fn set_block(&self, block: Block) {
        self.start.store(block.start, Relaxed);
        self.size.store(block.size, Relaxed);
    }

    /// # Safety
    /// No other thread can make the record `Busy` meanwhile.
    pub(super) unsafe fn extent(&self) -> Extent {
        self.extent.get()
    }
}

/// A record that this thread has made `Busy`, with its next state and extent.
#[must_use]
pub(super) struct Held {
    pub record: &'static Large,
    pub word: Word,
    pub extent: Extent,
}

impl Held {
    /// # Safety
    /// This thread has made `record` `Busy`, and it was `word`.
    pub unsafe fn new(record: &'static Large, word: Word, seams: &Seams) -> Self {
        let extent = record.extent.get();
        let held = Self {
            record,
            word,
            extent,
        };
        seams.verify(&held.contents(), record.seal.get(), record.block().start);
        held
    }

    fn contents(&self) -> impl Hash {
        let (home, Block { start, size }) = (ptr::from_ref(self.record), self.record.block());
        (home, self.word.is_in_use(), start, size, &self.extent)
    }

    /// Ends `Busy`.
    pub fn restore(self, seams: &Seams) {
        self.record.extent.set(self.extent);
        self.record.partition.store(self.extent.partition, Relaxed);
        self.record.seal.set(seams.seal(&self.contents()));
        self.record.word.publish(self.word);
    }
}
