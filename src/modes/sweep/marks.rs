//! A byte for each slot and extent, with the number of the last round that found a pointer into it.

use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use crate::heap::slot::Slot;
use crate::heap::{Heap, Large, Owner, Rules};

pub(super) struct Marks {
    /// Never zero. When it comes round again, an old mark holds a block for one round too many.
    round: u8,
    /// How many bytes for each slot lie between a bag's words and its marks.
    after: usize,
}

impl Marks {
    pub fn new(rules: &mut Rules) -> Self {
        let after = rules.spare_per_slot;
        rules.spare_per_slot += 1;
        Self { round: 0, after }
    }

    pub fn begin_round(&mut self) {
        self.round = self.round % u8::MAX + 1;
    }

    /// Marks whatever `words` point into. The end of a block lies within its slot or extent too.
    #[inline]
    pub fn note(&self, heap: &Heap, words: &[usize]) {
        for &word in words {
            // Most words are small numbers or text.
            if word.wrapping_sub(1 << 16) < 1 << 48 {
                match heap.owner(word) {
                    Owner::Nobody => {}
                    Owner::Slot(slot) => self.of(slot).store(self.round, Relaxed),
                    Owner::Large(record) => record.mark.store(self.round, Relaxed),
                }
            }
        }
    }

    pub fn has_slot(&self, slot: Slot) -> bool {
        self.of(slot).load(Relaxed) == self.round
    }

    pub fn has_large(&self, record: &Large) -> bool {
        record.mark.load(Relaxed) == self.round
    }

    #[inline(always)]
    fn of(&self, slot: Slot) -> &'static AtomicU8 {
        let words = slot.bag().words();
        let address = words.end() + self.after * (words.len / 4) + slot.index();
        // SAFETY: every bag of this heap has that room after its words, as `new` asked.
        unsafe { &*core::ptr::with_exposed_provenance(address) }
    }
}
