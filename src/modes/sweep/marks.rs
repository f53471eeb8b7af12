//! A byte for each slot and extent, which says whether it is held, and for which round.
//!
//! A list would have to grow, and a program that has run out of memory could then free nothing.

use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::heap::slot::{Bag, Slot};
use crate::heap::{Heap, Owner, Rules};
use crate::sys::pages::Span;
use crate::sys::tags::untagged;

/// The mark of what is not held. Rounds take turns with the other two values.
const NOT_HELD: u8 = 0;

/// The marks as one round sees them.
#[derive(Clone, Copy)]
pub(super) struct Marks {
    /// The mark of what this round gives back, unless it finds a pointer.
    due: u8,
    /// How many bytes for each slot lie between a bag's record and its marks.
    after: usize,
    /// The least and the greatest upper half of an address that has been held. A whole address on
    /// the stack would hold a block back.
    bounds: (u32, u32),
}

impl Marks {
    pub fn new(rules: &mut Rules) -> Self {
        let after = rules.spare_per_slot;
        rules.spare_per_slot += 1;
        Self {
            due: 1,
            after,
            bounds: (u32::MAX, 0),
        }
    }

    /// As the next round sees them. Nothing is due in this one any more.
    pub fn next(self) -> Self {
        let due = 3 - self.due;
        Self { due, ..self }
    }

    /// Holds `span`, which has just been freed.
    pub fn admit(&mut self, mark: &AtomicU8, span: Span) {
        let (first, last) = (upper_half(span.start), upper_half(span.end()));
        self.bounds = (self.bounds.0.min(first), self.bounds.1.max(last));
        self.hold(mark);
    }

    /// Holds something until the next round.
    fn hold(self, mark: &AtomicU8) {
        mark.store(self.next().due, Release);
    }

    /// If so, all that `free` did to it can be seen.
    pub fn is_held(mark: &AtomicU8) -> bool {
        mark.load(Acquire) != NOT_HELD
    }

    /// Ends the hold on something that is due. False if it is not.
    #[inline(always)]
    pub fn take(self, mark: &AtomicU8) -> bool {
        let is_due = mark.load(Relaxed) == self.due;
        if is_due {
            mark.store(NOT_HELD, Relaxed);
        }
        is_due
    }

    /// Keeps the words that are near what is held. Most are numbers, text or pointers to other
    /// memory, in an order that would defeat a branch.
    #[inline]
    pub fn sift(self, words: &mut [usize]) -> &[usize] {
        let (least, width) = (self.bounds.0, self.bounds.1.saturating_sub(self.bounds.0));
        let mut kept = 0;
        for index in 0..words.len() {
            let word = words[index];
            // SAFETY: no more have been kept than were looked at.
            unsafe { *words.get_unchecked_mut(kept) = word };
            kept += usize::from(upper_half(word).wrapping_sub(least) <= width);
        }
        &words[..kept]
    }

    /// Holds on to whatever is due that `words` point into, and returns how many blocks that is.
    /// The end of a block lies within its slot or extent too.
    #[inline]
    pub fn note(self, heap: &Heap, words: &[usize]) -> usize {
        let mut count = 0;
        for &word in words {
            let mark = match heap.owner(untagged(word)) {
                Owner::Nobody => continue,
                Owner::Slot(slot) => self.of_slot(slot),
                Owner::Large(record) => &record.mark,
            };
            if mark.load(Relaxed) == self.due {
                self.hold(mark);
                count += 1;
            }
        }
        count
    }

    /// Spares a read of the bag's record, which would miss the cache.
    #[inline(always)]
    pub fn of_slot(self, slot: Slot) -> &'static AtomicU8 {
        let first = slot.record_end() + self.after * slot.class().slots_in_bag();
        // SAFETY: as in `of`, and the index is below the count.
        unsafe { &*core::ptr::with_exposed_provenance(first + slot.index()) }
    }

    /// One for each slot.
    #[inline(always)]
    pub fn of(self, bag: &'static Bag) -> &'static [AtomicU8] {
        let count = bag.slot_count();
        let first = core::ptr::with_exposed_provenance(bag.record_end() + self.after * count);
        // SAFETY: every bag of this heap has that room after its record, as `new` asked.
        unsafe { core::slice::from_raw_parts(first, count) }
    }
}

fn upper_half(word: usize) -> u32 {
    (untagged(word) >> 32) as u32
}
