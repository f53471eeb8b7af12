//! The record of an extent and its block. Threads share it by the rules of a slot's word.

use core::cell::Cell;
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

use super::Extent;
use crate::diagnose::{Block, History};
use crate::server::{Seals, insist};
use crate::slot::{Word, WordCell};
use crate::sys::pages::Span;

#[derive(Default)]
#[repr(align(64))]
pub(in crate::heap) struct Large {
    /// Only its state is used.
    pub word: WordCell,
    start: AtomicUsize,
    size: AtomicUsize,
    /// A copy of the extent's, for statistics.
    partition: AtomicU32,
    /// Null until a block of this record is allocated while sampling is on.
    pub history: AtomicPtr<History>,
    /// Written while the word is `Busy`, and read while it is `Busy` or pinned.
    extent: Cell<Extent>,
    /// With a server, the seal of the word, the block and the extent. Used as `extent` is.
    seal: Cell<u64>,
    /// The next record of a queue. Used under the lock of the idle extents.
    pub(super) next: Cell<Option<&'static Large>>,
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

    /// # Safety
    /// As for `extent`.
    pub unsafe fn span(&self) -> Span {
        self.extent.get().span
    }
}

/// A record that this thread has made `Busy`, with its next state and extent.
pub(in crate::heap) struct HeldLarge {
    pub(super) record: &'static Large,
    pub(super) word: Word,
    pub(super) extent: Extent,
    pub(super) seals: Option<Seals<'static>>,
}

impl HeldLarge {
    /// Stops the program if the record does not match its seal.
    ///
    /// # Safety
    /// This thread has made `record` `Busy`.
    pub(super) unsafe fn new(
        record: &'static Large,
        word: Word,
        seals: Option<Seals<'static>>,
    ) -> Self {
        let extent = record.extent.get();
        let held = Self {
            record,
            word,
            extent,
            seals,
        };
        insist(held.seal() == record.seal.get(), record.block().start);
        held
    }

    fn seal(&self) -> u64 {
        let (home, Block { start, size }) = (ptr::from_ref(self.record), self.record.block());
        let contents = (home, self.word.is_in_use(), start, size, self.extent);
        self.seals.map_or(0, |seals| seals.digest(contents))
    }

    pub fn partition(&self) -> u32 {
        self.extent.partition
    }

    /// Ends `Busy`. This is the holder's last use of the record.
    pub fn restore(&self) {
        self.record.extent.set(self.extent);
        self.record.partition.store(self.partition(), Relaxed);
        self.record.seal.set(self.seal());
        self.record.word.publish(self.word);
    }
}
