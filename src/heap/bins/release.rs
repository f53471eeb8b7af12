//! Giving a bag's pages or its address space back to the kernel. Whatever goes is verified first.

use core::sync::atomic::Ordering::Relaxed;

use super::list::Tier;
use super::{Bins, is_suspect};
use crate::heap::cache::Local;
use crate::heap::slot::state::{IN_BAG, USED};
use crate::heap::slot::{Bag, Depth, History, Slot, State};
use crate::heap::space::Entry;
use crate::sys::pages::{self, Advice, Span};

/// Which bags to release.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::heap) enum Urge {
    /// Idle ones, for as long as they exceed the allowance.
    Surplus,
    /// All that are idle.
    Pages,
    /// All that are empty.
    Space,
}

impl Bins<'_> {
    /// Whether more is idle than is worth keeping.
    pub(super) fn has_surplus(&self) -> bool {
        self.stripe.idle_bytes > self.stripe.allowance.bytes()
    }

    /// False if no page was released.
    #[inline(never)]
    pub fn release(&mut self, local: &mut Local, urge: Urge) -> bool {
        // A bag whose neighbours have gone can be unmapped without splitting a mapping.
        while (urge != Urge::Surplus || self.stripe.occupied <= self.stripe.retry_at)
            && let Some(bag) = self.stripe.idle[2].first
            && let Some(listing) = self.listing(bag)
        {
            self.file(bag, listing, Tier::Empty);
        }
        let mut any = false;
        while (urge != Urge::Surplus || self.has_surplus())
            && let [sparse, empty, _] = self.stripe.idle.map(|list| list.first)
            && let Some(bag) = empty.or(sparse.filter(|_| urge != Urge::Space))
            && let Some(listing) = self.listing(bag)
        {
            self.stripe.allowance.note_given_up(bag.span().len);
            if listing.out.get() == 0 && self.unmap(local, bag).is_some() {
                any = true;
                self.file(bag, listing, Tier::Unmapped);
                continue;
            }
            any |= self.discard_pages(local, bag, false);
            // Where many slots share a page, another halving would free only a few scattered pages.
            let step = if bag.slot_count() > 64 { 8 } else { 2 };
            listing.sparse_at.set(listing.out.get() / step);
            let tier = match (listing.out.get(), listing.vacant()) {
                (0, _) => Tier::Bare,
                (_, 0) => Tier::Full,
                _ => Tier::Released,
            };
            self.stripe.retry_at = self.stripe.occupied / 2;
            self.file(bag, listing, tier);
        }
        any
    }

    /// Lets any pool borrow from a bag that was reserved, since the pools have just been emptied.
    pub fn end_reservation(&mut self, bag: &'static Bag) {
        if let Some(listing) = self
            .listing(bag)
            .filter(|it| it.tier.get() == Tier::Reserved)
        {
            self.file(bag, listing, Tier::Partial);
        }
    }

    /// Discards the used pages of `bag` whose slots are all in it, or with `pooled_too`, all vacant.
    /// A pooled slot loses nothing by that, whoever has it. False if there were none.
    #[inline(never)]
    pub fn discard_pages(
        &mut self,
        local: &mut Local,
        bag: &'static Bag,
        pooled_too: bool,
    ) -> bool {
        let (whole, page, mut any) = (bag.span(), self.heap.page, false);
        let is_spare = |slot: Slot| {
            let state = slot.state().load();
            state.is_in_bag() || state == State::SKIPPED || (pooled_too && state.is_pooled())
        };
        let is_freed = |slot: Slot| slot.state().load().history() == Some(History::Freed);
        let is_idle = |it: Span| {
            let is_warm = bag.warm.load(Relaxed) & Bag::warm_bit(it.start) != 0;
            // A block needs the byte before it too.
            bag.slots_in(Span::between(it.start, whole.end().min(it.end() + 1)))
                .all(is_spare)
                && !bag.has_guard_in(it, page)
                && ((is_warm && bag.key.class.is_small()) || bag.slots_in(it).any(is_freed))
        };
        let mut rest = whole;
        while self.listing(bag).is_some()
            && bag.has_bytes()
            && let Some(run) = rest.runs(page, is_idle).next()
        {
            // SAFETY: the bag is in one of these bins.
            any |= unsafe { self.discard(local, bag, run) };
            rest = Span::between(run.end(), whole.end());
        }
        any
    }

    /// Discards `run`, unless one of its slots has just been taken, or is damaged.
    unsafe fn discard(&mut self, local: &mut Local, bag: &'static Bag, run: Span) -> bool {
        // SAFETY: each slot is held once. Those that touch the pages are then all vacant and held.
        unsafe {
            let is_held = |slot: &Slot| {
                let state = self.hold(*slot);
                let live = state.filter(|state| state.is_in_use());
                live.inspect(|&state| slot.state().publish(state));
                state.is_some() && live.is_none()
            };
            let held = bag.slots_in(run).take_while(is_held).count();
            let mut is_done = held == bag.indices_in(run).len() && self.verify(local, bag, run);
            if is_done && bag.key.class.is_small() {
                let bits = (run.pages(4096)).fold(0, |bits, it| bits | Bag::warm_bit(it.start));
                bag.warm.fetch_and(!bits, Relaxed);
            }
            is_done = is_done && pages::advise(run, Advice::Discard).is_ok();
            bag.slots_in(run)
                .take(held)
                .for_each(|it| it.state().unpin());
            is_done
        }
    }

    /// Checks each slot of `span` that has had a block, and takes away its mark. False if one is lost.
    ///
    /// # Safety
    /// The slots of `span` are held.
    unsafe fn verify(&mut self, local: &mut Local, bag: &'static Bag, span: Span) -> bool {
        let (heap, indices, mut is_sound) = (self.heap, bag.indices_in(span), true);
        if let Some(auditor) = heap.seams.auditor {
            bag.slots_in(span).for_each(|slot| auditor.vouch_for(slot));
        }
        let used = bag
            .find(indices.start, USED)
            .skip_while(|it| it.index() < indices.start);
        heap.with_checks(
            bag.key.class,
            #[inline(always)]
            // SAFETY: the slots are held and vacant.
            |checks| unsafe {
                for slot in used.take_while(|slot| slot.index() < indices.end) {
                    let slot = checks.own(slot);
                    if is_suspect(checks, slot, Depth::Whole) {
                        let next = self.examine(
                            &mut local.faults,
                            slot,
                            slot.state().load(),
                            Depth::Whole,
                        );
                        slot.state().publish(next);
                        is_sound &= !next.is_busy();
                    }
                    let state = slot.state().load();
                    if state.history() == Some(History::Freed) {
                        checks.mark_in(slot, state).inspect(|mark| mark.remove());
                        slot.state().publish(state.released());
                    }
                }
            },
        );
        is_sound
    }

    /// Unmaps a bag that has all its slots. It keeps its address, where it may be mapped again.
    #[inline(never)]
    fn unmap(&mut self, local: &mut Local, bag: &'static Bag) -> Option<()> {
        let (heap, span) = (self.heap, bag.span());
        let is_all_back =
            (bag.find(0, |it| !IN_BAG(it))).all(|it| it.state().load() == State::SKIPPED);
        (is_all_back && heap.regions().can_unmap(span)).then_some(())?;
        // SAFETY: every slot is in the bag, and so held. The entry names the bag's record.
        unsafe {
            self.verify(local, bag, span).then_some(())?;
            bag.set_mapped(false);
            let guards = bag.protected_guards.swap(0, Relaxed);
            heap.guards.count_mappings(-2 * guards as isize);
            (heap.regions()).unmap(span, Entry::new(bag, Entry::FORMER_BAG));
        }
        Some(())
    }
}
