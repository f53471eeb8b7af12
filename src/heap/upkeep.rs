//! What a program, or a limit, asks of the whole heap: checking it, and giving memory back.

#![allow(unsafe_code)]

use core::sync::atomic::Ordering::Relaxed;

use super::bins::{Bins, STRIPES, Urge};
use super::cache::{Cache, Local};
use super::class::SizeClass;
use super::inspect::{self, Walk};
use super::slot::{Bag, Depth};
use super::{Fault, Faults, Heap, large};
use crate::sys::pages;

const TICKS_BETWEEN_TRIMS: usize = 256;

impl Heap {
    /// The next fault in the heap, each time it is called. No lock is held in between.
    pub fn faults(&self) -> impl Iterator<Item = Fault> {
        let mut walk = Walk::default();
        core::iter::from_fn(move || {
            let mut faults = Faults::default();
            walk.advance(self, &mut faults, usize::MAX, Depth::Unused);
            faults.first
        })
    }

    /// Looks for writes to freed slots, which no later call will find.
    pub fn inspect_at_exit(&self, cache: &mut Cache) {
        if self.options.patrol_interval != 0 || self.seams.gate.is_some() {
            inspect::verify_all_freed(self, &mut cache.local);
        }
    }

    /// Gives back every page that has no block, even if threads' lists have its slots. Pools are spared
    /// if that was done a moment ago and the heap has not shrunk since, as the program would only fault
    /// the same pages in. False if there were none.
    pub fn trim(&self, cache: &mut Cache) -> bool {
        cache.hand_in_all(self);
        let (local, now) = (&mut cache.local, self.shards.now());
        let mut any = self.release(local, Urge::Pages);
        if any || now >= self.shared.next_trim.load(Relaxed) {
            (self.shared.next_trim).store(now + TICKS_BETWEEN_TRIMS, Relaxed);
            any |= self.empty_pools(local);
            for bag in self.bags() {
                let mut bins = Bins::lock(self, bag.key.class);
                bins.end_reservation(bag);
                any |= bins.discard_pages(local, bag, true);
            }
        }
        any | large::trim(self, local)
    }

    /// Discards the pages of `bag` that have only vacant slots. False if there were none.
    pub fn trim_bag(&self, local: &mut Local, bag: &'static Bag) -> bool {
        !self.shared.keeps_pages.load(Relaxed)
            && Bins::lock(self, bag.key.class).discard_pages(local, bag, true)
    }

    /// Gives back the pages of all but the slots that still wait. False if there were none.
    pub(super) fn empty_pools(&self, local: &mut Local) -> bool {
        (self.shards.all.iter()).for_each(|shard| shard.lock().drain(self, local, false));
        self.release(local, Urge::Pages)
    }

    fn release(&self, local: &mut Local, urge: Urge) -> bool {
        let release = |any, class| any | Bins::lock(self, class).release(local, urge);
        SizeClass::all().take(STRIPES).fold(false, release)
    }

    /// From now on, gives pages back only to `trim`, or at a limit.
    pub fn keep_pages(&self) {
        self.shared.keeps_pages.store(true, Relaxed);
        self.regions().prepare_ahead();
    }

    /// Faults in every bag and large block. `mlockall` stops at a mapping's first guard marker. One that
    /// goes meanwhile costs only an error.
    pub fn populate_all(&self) {
        for bag in self.bags() {
            let is_open = |page| !bag.has_guard_in(page, self.page);
            (bag.span().runs(self.page, is_open)).for_each(|run| _ = pages::populate(run));
        }
        for record in self
            .large_records()
            .iter()
            .filter(|it| it.phase().is_in_use())
        {
            let _ = pages::populate(record.block().pages(self.page));
        }
    }

    /// Unmaps what no pool or block has. False if there was nothing.
    pub(super) fn give_up_idle_space(&self, local: &mut Local) -> bool {
        let before = self.regions().mapped();
        self.release(local, Urge::Space);
        let had_pages = large::trim(self, local);
        let mut regions = self.regions();
        regions.give_up_unused();
        had_pages || regions.mapped() < before
    }

    /// Empties every pool, and unmaps all that it can. False if that was nothing.
    pub fn reclaim(&self, cache: &mut Cache) -> bool {
        cache.empty_lists(self);
        for shard in self.shards.all {
            shard.lock().drain(self, &mut cache.local, true);
        }
        self.give_up_idle_space(&mut cache.local)
    }

    /// Unmaps the bags that `reclaim` leaves, since other threads' lists have slots of them.
    ///
    /// # Safety
    /// The heap is not used again.
    pub unsafe fn unmap_bags(&self) {
        // SAFETY: the caller's promise.
        (self.bags()).for_each(|bag| unsafe { pages::unmap(bag.span()) });
    }
}
