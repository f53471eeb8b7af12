//! For the tests that tamper with metadata: where each kind of it is.

#![allow(unsafe_code)]

use core::sync::atomic::AtomicUsize;

use super::class::SizeClass;
use super::slot::{Ready, Slot, Vacant};
use super::space::{Regions, Stack};
use super::{Cache, Heap, Ledger};

impl Heap {
    /// The entry that the next block of `size` bytes comes from, if it has been drawn.
    pub fn spy_on_ready(&self, cache: &Cache, size: usize) -> Option<*const Ready> {
        let list = &cache.ready[self.classes.small(size)?.index()];
        list.last().map(core::ptr::from_ref)
    }

    /// # Safety
    /// None: the result is there to damage the heap.
    pub unsafe fn forge_ready(&self, slot: Slot) -> Ready {
        let (class, mut list) = (slot.bag().key.class, Stack::default());
        list.grow_to(1, self.arena).unwrap();
        // SAFETY: as just said.
        let slots = [unsafe { Vacant::new(slot.bag(), slot.index()) }].into_iter();
        Ready::prepare(&mut list, slots, (class, self.checks(class)), |_| 0);
        list.pop().unwrap()
    }

    /// Words from which the canaries could be worked out.
    pub fn spy_on_key(&self) -> impl Iterator<Item = usize> {
        self.key.secrets().into_iter().map(|word| word as usize)
    }

    pub fn spy_on_ledger(&self, class: SizeClass) -> Ledger<'_> {
        self.ledger(class)
    }

    pub fn spy_on_map(&self, address: usize) -> Option<&AtomicUsize> {
        self.map.cell(address)
    }

    pub fn spy_on_regions(&self) -> *const Regions {
        &raw const *self.regions()
    }
}
