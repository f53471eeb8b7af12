//! The record of an extent and its block.
//!
//! Anyone may read a record's phase and block. To change it, a thread makes it `Busy` under the
//! large blocks' lock, and so *holds* it. Under that lock, a record that is not `Busy` stays as it is.

use core::cell::Cell;
use core::hash::Hash;
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32, AtomicUsize};

use crossbeam_utils::atomic::AtomicCell;

use super::extent::Extent;
use crate::heap::slot::Family;
use crate::heap::{Block, Seams};
use crate::sys::pages::Span;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    /// It describes no block.
    #[default]
    Unused,
    /// It has recycled pages, and no block yet.
    Ready,
    Busy,
    Live(Family),
    /// Live and reported: to be retired when it is freed.
    Damaged,
    Freed,
    /// Freed and reported: never to be used again.
    Retired,
}

const _: () = assert!(AtomicCell::<Phase>::is_lock_free());

impl Phase {
    /// Whether the program has the block.
    #[inline]
    pub fn is_in_use(self) -> bool {
        matches!(self, Self::Live(_) | Self::Damaged)
    }
}

#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Large {
    pub(super) phase: AtomicCell<Phase>,
    start: AtomicUsize,
    size: AtomicUsize,
    /// Copies of the extent's, for readers that take no lock.
    partition: AtomicU32,
    mapped: [AtomicUsize; 2],
    /// Left to a gate.
    pub mark: AtomicU8,
    /// Left to another mode. It stays with the record from one block to the next.
    pub attachment: AtomicPtr<()>,
    extent: Cell<Extent>,
    seal: Cell<u64>,
}

// SAFETY: only a holder writes the cells, and others read them only while nobody can hold the record.
unsafe impl Sync for Large {}

impl Large {
    #[inline]
    pub fn phase(&self) -> Phase {
        self.phase.load()
    }

    /// The latest block.
    #[inline]
    pub fn block(&self) -> Block {
        let (start, size) = (self.start.load(Relaxed), self.size.load(Relaxed));
        Block { start, size }
    }

    pub fn partition(&self) -> u32 {
        self.partition.load(Relaxed)
    }

    /// The part of the extent that the heap has mapped.
    pub fn mapped(&self) -> Span {
        let [start, len] = self.mapped.each_ref().map(|it| it.load(Relaxed));
        Span { start, len }
    }

    pub(super) fn set_block(&self, block: Block) {
        self.start.store(block.start, Relaxed);
        self.size.store(block.size, Relaxed);
    }

    /// # Safety
    /// The caller has the lock, and has seen since that the record is not `Busy`.
    pub(super) unsafe fn extent(&self) -> Extent {
        self.extent.get()
    }

    /// # Safety
    /// As for `extent`.
    pub(super) unsafe fn hold(&'static self, seams: &Seams) -> Held {
        let held = Held {
            record: self,
            phase: self.phase.swap(Phase::Busy),
            extent: self.extent.get(),
        };
        seams.verify(&held.contents(), self.seal.get(), self.block().start);
        held
    }
}

/// A record that this thread has made `Busy`, with its next phase and extent.
#[must_use]
pub(super) struct Held {
    pub record: &'static Large,
    pub phase: Phase,
    pub extent: Extent,
}

impl Held {
    fn contents(&self) -> impl Hash {
        let (home, block) = (ptr::from_ref(self.record), self.record.block().span());
        let phase = (self.phase.is_in_use(), self.phase == Phase::Ready);
        (home, phase, block, &self.extent)
    }

    /// Ends `Busy`.
    pub fn publish(self, seams: &Seams) -> &'static Large {
        let (record, mapped) = (self.record, self.extent.mapped);
        record.extent.set(self.extent);
        record.partition.store(self.extent.partition, Relaxed);
        record.mapped[0].store(mapped.start, Relaxed);
        record.mapped[1].store(mapped.len, Relaxed);
        record.seal.set(seams.seal(&self.contents()));
        record.phase.store(self.phase);
        record
    }
}
