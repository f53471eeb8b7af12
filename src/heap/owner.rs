//! What the address map says of an address.

use super::Heap;
use super::large::Large;
use crate::diagnose::Block;
use crate::ledger::BIG_SLOT;
use crate::slot::{Bag, Word};
use crate::space::GRANULE;
use crate::sys::pages::Span;

/// The map holds a record's address, with one of these in its low bits.
const PLAIN_BAG: usize = 1;
const PARTITIONED_BAG: usize = 2;
const OTHER_BAG: usize = 4;
const LARGE: usize = 8;
const TAGS: usize = 15;

#[derive(Clone, Copy)]
pub(super) enum Owner {
    Nobody,
    Bag(&'static Bag),
    Large(&'static Large),
}

impl Heap {
    #[inline]
    pub(super) fn owner(&self, address: usize) -> Owner {
        let entry = self.map.get(address);
        let record = entry & !TAGS;
        // SAFETY: `set_owner` tagged the record by its type, and records last as long as the heap.
        unsafe {
            match entry & TAGS {
                0 => Owner::Nobody,
                LARGE => Owner::Large(&*(record as *const Large)),
                _ => Owner::Bag(&*(record as *const Bag)),
            }
        }
    }

    /// The bag at `address`, if the fast path may serve it: it has memory, no partition and no
    /// big slots.
    #[inline(always)]
    pub(super) fn plain_bag(&self, address: usize) -> Option<&'static Bag> {
        let entry = self.map.get(address);
        // SAFETY: as in `owner`.
        (entry & PLAIN_BAG != 0).then(|| unsafe { &*((entry - PLAIN_BAG) as *const Bag) })
    }

    /// As `plain_bag`, with or without a partition.
    #[inline(always)]
    pub(super) fn small_bag(&self, address: usize) -> Option<&'static Bag> {
        let entry = self.map.get(address);
        // SAFETY: as in `owner`.
        (entry & (PLAIN_BAG | PARTITIONED_BAG) != 0)
            .then(|| unsafe { &*((entry & !TAGS) as *const Bag) })
    }

    /// The map has been prepared for `span`.
    pub(super) fn set_owner(&self, span: Span, owner: Owner) {
        let tag = |bag: &Bag| match bag.key.partition {
            _ if !bag.has_bytes() || bag.slot_size() >= BIG_SLOT => OTHER_BAG,
            0 => PLAIN_BAG,
            _ => PARTITIONED_BAG,
        };
        let entry = match owner {
            Owner::Nobody => 0,
            Owner::Bag(bag) => bag as *const Bag as usize | tag(bag),
            Owner::Large(large) => large as *const Large as usize | LARGE,
        };
        let is_unowned = |granule| self.map.get(granule) == 0;
        self.insist(span.start, || {
            entry == 0 || (span.start..span.end()).step_by(GRANULE).all(is_unowned)
        });
        self.map.set(span, entry);
    }

    /// The state and the latest block of the slot or extent at `address`. Takes no lock.
    #[inline]
    pub fn look_up(&self, address: usize) -> Option<(Word, Block)> {
        let _unlocked = self.unlock();
        self.look_up_unlocked(address)
    }

    #[inline(always)]
    pub(super) fn look_up_unlocked(&self, address: usize) -> Option<(Word, Block)> {
        match self.owner(address) {
            Owner::Nobody => None,
            Owner::Bag(bag) => {
                let slot = bag.slot_at(address)?;
                let word = slot.word().load();
                Some((word, slot.block(word)))
            }
            Owner::Large(large) => Some((large.word.load(), large.block())),
        }
    }
}
