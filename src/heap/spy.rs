//! For the tests that tamper with metadata: where each kind of it is.

#![allow(unsafe_code)]

use core::sync::atomic::AtomicUsize;

use super::bins::Bins;
use super::slot::{Ready, Slot, Vacant};
use super::space::Regions;
use super::{Cache, Heap};

impl Heap {
    /// The entry that the next block of `size` bytes comes from, if it has been drawn.
    pub fn spy_on_ready(&self, cache: &Cache, size: usize) -> Option<*const Ready> {
        let list = &cache.ready[self.classes.small(size)?.index()];
        list.last().map(core::ptr::from_ref)
    }

    pub fn spy_on_next_slot(&self, cache: &Cache, size: usize) -> Option<Slot> {
        let list = &cache.ready[self.classes.small(size)?.index()];
        Some(list.last()?.vacant().slot(self.map))
    }

    /// # Safety
    /// None: the result is there to damage the heap.
    pub unsafe fn forge_ready(&self, slot: Slot, offset: usize) -> Ready {
        // SAFETY: as just said.
        unsafe { Ready::new(Vacant::new(slot), slot, self.checks(slot.class()), offset) }
    }

    /// # Safety
    /// None, as above.
    pub unsafe fn forge_return_to_bag(&self, cache: &mut Cache, slot: Slot) {
        // SAFETY: as just said.
        let slots = [unsafe { Vacant::new(slot) }].into_iter();
        Bins::lock(self, slot.class()).give(&mut cache.local, slots);
    }

    /// Words from which the canaries could be worked out.
    pub fn spy_on_key(&self) -> impl Iterator<Item = usize> {
        self.key.secrets().into_iter().map(|word| word as usize)
    }

    pub fn spy_on_map(&self, address: usize) -> Option<&AtomicUsize> {
        self.map.cell(address)
    }

    pub fn spy_on_regions(&self) -> *const Regions {
        &raw const *self.regions()
    }
}
