//! For the tests that tamper with metadata: where each kind of it is.

#![allow(unsafe_code)]

use core::sync::atomic::AtomicUsize;

use super::class::SizeClass;
use super::slot::{Ready, Slot, Vacant};
use super::space::Regions;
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
        let class = slot.bag().key.class;
        // SAFETY: as just said.
        unsafe { Vacant::new(slot.bag(), slot.index()) }.make_ready(
            class,
            self.checks(class),
            |_| 0,
        )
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
