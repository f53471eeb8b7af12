//! The record of an extent and its block.
//!
//! Anyone may read a record's phase and block. To change it, a thread makes it `Busy` under the
//! large blocks' lock, and so *holds* it. Under that lock, a record that is not `Busy` stays as it is.

use core::cell::{Cell, UnsafeCell};
use core::hash::Hash;
use core::ops::{Deref, DerefMut};
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32, AtomicUsize};

use crossbeam_utils::atomic::AtomicCell;

use super::extent::Extent;
use crate::heap::slot::Family;
use crate::heap::{Block, Heap};
use crate::sys::pages::Span;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    /// It describes no block, though it may have recycled pages.
    #[default]
    Unused,
    Busy,
    Live(Family),
    /// Live and reported: its pages go to no other block.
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
    /// Left to a third, and stays likewise.
    #[allow(dead_code, reason = "only a mode of another processor reads it")]
    pub spare: AtomicU8,
    extent: UnsafeCell<Extent>,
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

    /// # Safety
    /// The caller has the lock while it looks, and has seen under it that the record is not `Busy`.
    pub(super) unsafe fn extent(&self) -> &Extent {
        // SAFETY: nobody holds the record, or can come to.
        unsafe { &*self.extent.get() }
    }

    /// # Safety
    /// The caller has the lock, and has seen under it that the record is not `Busy`.
    pub(super) unsafe fn hold<'a>(&'static self, heap: &'a Heap) -> Held<'a> {
        // SAFETY: the caller's promise.
        let held = unsafe { Held::new(heap, self) };
        (heap.seams).verify(&held.contents(), self.seal.get(), self.block().start);
        held
    }
}

/// A record that this thread has made `Busy`, with its next phase. It leads to the extent.
#[must_use]
pub(super) struct Held<'a> {
    pub heap: &'a Heap,
    pub record: &'static Large,
    pub phase: Phase,
}

impl<'a> Held<'a> {
    /// # Safety
    /// As for `hold`, which also verifies a record that has been used.
    pub unsafe fn new(heap: &'a Heap, record: &'static Large) -> Self {
        let phase = record.phase.swap(Phase::Busy);
        Self {
            heap,
            record,
            phase,
        }
    }

    fn contents(&self) -> impl Hash {
        let (home, block) = (ptr::from_ref(self.record), self.record.block().span());
        (home, self.phase.is_in_use(), block, &**self)
    }

    pub fn set_block(&mut self, block: Block) {
        self.record.start.store(block.start, Relaxed);
        self.record.size.store(block.size, Relaxed);
    }

    /// Ends `Busy`.
    pub fn publish(self) -> &'static Large {
        let record = self.record;
        record.partition.store(self.partition, Relaxed);
        record.mapped[0].store(self.mapped.start, Relaxed);
        record.mapped[1].store(self.mapped.len, Relaxed);
        record.seal.set(self.heap.seams.seal(&self.contents()));
        record.phase.store(self.phase);
        record
    }
}

impl Deref for Held<'_> {
    type Target = Extent;

    fn deref(&self) -> &Extent {
        // SAFETY: a busy record's extent is its holder's alone.
        unsafe { &*self.record.extent.get() }
    }
}

impl DerefMut for Held<'_> {
    fn deref_mut(&mut self) -> &mut Extent {
        // SAFETY: as above.
        unsafe { &mut *self.record.extent.get() }
    }
}
