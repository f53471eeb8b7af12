//! Giving pages and address space back to the kernel. Whatever goes is verified first.

#![allow(unsafe_code)]

use core::sync::atomic::Ordering::Relaxed;

use super::cache::{Cache, Local};
use super::class::SizeClass;
use super::ledger::Urge;
use super::shard::Occasion;
use super::slot::{Bag, Depth, Slot, State, Vacant};
use super::space::Entry;
use super::{BOOKS, Heap, Ledger};
use crate::sys::pages::{self, Advice, Span};

impl Heap {
    /// Gives back every idle page, but for those of pools in steady use. False if there were none.
    pub fn trim(&self, cache: &mut Cache) -> bool {
        for freed in &mut cache.freed {
            self.hand_in(&mut cache.local, freed);
        }
        for shard in self.shards.all {
            shard.lock().drain(self, &mut cache.local, Occasion::Trim);
        }
        self.release_everywhere(&mut cache.local, Urge::Pages)
            | self.shared.large.trim(self, &mut cache.local)
    }

    /// From now on, gives pages back only to `trim`, or at a limit.
    pub fn keep_pages(&self) {
        self.shared.keeps_pages.store(true, Relaxed);
        self.regions().prepare_ahead();
    }

    /// Faults in every bag and large block. `mlockall` stops at a mapping's first guard marker.
    pub fn populate_all(&self) {
        // Keeps the bags where they are. A large block that goes meanwhile costs only an error.
        let _inspector = self.shared.inspection.lock();
        for bag in self.bags() {
            let is_open = |page| !bag.has_guard_in(page, self.page);
            bag.span()
                .runs(self.page, is_open)
                .for_each(|run| _ = pages::populate(run));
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
        self.release_everywhere(local, Urge::Space);
        let had_pages = self.shared.large.trim(self, local);
        let mut regions = self.regions();
        regions.give_up_unused();
        had_pages || regions.mapped() < before
    }

    /// Empties every pool, and unmaps all that it can. False if that was nothing.
    pub fn reclaim(&self, cache: &mut Cache) -> bool {
        self.empty_lists(cache);
        for shard in self.shards.all {
            shard.lock().drain(self, &mut cache.local, Occasion::Limit);
        }
        self.give_up_idle_space(&mut cache.local)
    }

    /// Unmaps the bags that `reclaim` leaves, since other threads' lists have slots of them.
    ///
    /// # Safety
    /// The heap is not used again.
    pub unsafe fn unmap_bags(&self) {
        // SAFETY: the caller's promise.
        self.bags()
            .for_each(|bag| unsafe { pages::unmap(bag.span()) });
    }

    #[inline(never)]
    pub(super) fn release_surplus(&self, local: &mut Local) {
        let books = core::mem::take(&mut local.chores.surplus_books);
        for number in (0..BOOKS).filter(|number| (books >> number) & 1 != 0) {
            self.release(
                &mut self.ledger(SizeClass::numbered(number)),
                local,
                Urge::Surplus,
            );
        }
    }

    fn release_everywhere(&self, local: &mut Local, urge: Urge) -> bool {
        let classes = SizeClass::all().take(BOOKS);
        classes.fold(false, |any, class| {
            any | self.release(&mut self.ledger(class), local, urge)
        })
    }

    /// False if no page was released.
    #[inline(never)]
    fn release(&self, ledger: &mut Ledger, local: &mut Local, urge: Urge) -> bool {
        let (mut any, is_forbidden) = (false, self.shared.keeps_pages.load(Relaxed));
        while !(urge == Urge::Surplus && is_forbidden)
            && let Some(bag) = ledger.release(urge, &mut local.slots)
        {
            let _inspector = self.shared.inspection.lock();
            any |= (local.slots.is_empty() && self.unmap_bag(ledger, local, bag).is_some())
                || self.release_pages(local, bag);
        }
        any
    }

    /// Discards the pages that have been used, and that no slot in `local.slots` needs.
    fn release_pages(&self, local: &mut Local, bag: &'static Bag) -> bool {
        let (whole, mut any) = (bag.span(), false);
        let mut rest = whole;
        while bag.has_bytes() {
            let is_idle = |page: Span| {
                // A lent slot needs the byte before it too.
                let needed = Span::between(page.start, whole.end().min(page.end() + 1));
                let is_freed = |slot: Slot| slot.word().load().state() == State::Free;
                !local.slots.has_any(bag.indices_in(needed))
                    && !bag.has_guard_in(page, self.page)
                    && (bag.is_populated(page) || bag.slots_in(page).any(is_freed))
            };
            let Some(run) = rest.runs(self.page, is_idle).next() else {
                break;
            };
            self.verify_before_release(local, bag, run);
            bag.note_released(run);
            // SAFETY: no slot that touches these pages is lent.
            any |= unsafe { pages::advise(run, Advice::Discard) }.is_ok();
            rest = Span::between(run.end(), whole.end());
        }
        any
    }

    /// Discards the pages of `bag` whose only lent slots are `held`. False if there were none.
    ///
    /// # Safety
    /// A gate holds those slots, of which there is at least one, until this returns.
    pub unsafe fn release_held(
        &self,
        local: &mut Local,
        bag: &'static Bag,
        held: impl Iterator<Item = usize>,
    ) -> bool {
        let ledger = self.ledger(bag.key.class);
        if self.shared.keeps_pages.load(Relaxed)
            || ledger.list_lent(bag, &mut local.slots).is_none()
        {
            return false;
        }
        held.for_each(|index| local.slots.remove(index..index + 1));
        let _inspector = self.shared.inspection.lock();
        self.release_pages(local, bag)
    }

    /// Discards the pages that lie wholly in a freed big slot, which stays lent.
    pub(super) fn release_own_pages(&self, local: &mut Local, vacant: &Vacant) {
        let slot = vacant.slot();
        let own = slot.span().inner_pages(self.page);
        if own.len > 0 && slot.word().load().state() == State::Free {
            let _inspector = self.shared.inspection.lock();
            self.verify_before_release(local, slot.bag(), own);
            // SAFETY: the pages are the slot's alone, and the caller has it.
            let _ = unsafe { pages::advise(own, Advice::Discard) };
        }
    }

    /// Makes `Fresh` each slot in `span`, or retires it. Nobody else has one, and we are the inspector.
    fn verify_before_release(&self, local: &mut Local, bag: &'static Bag, span: Span) {
        self.with_checks(
            bag.key.class,
            #[inline(always)]
            |checks| {
                for slot in bag.slots_in(span) {
                    // SAFETY: the bag is mapped, and the inspector's lock keeps it so.
                    unsafe {
                        if self.is_suspect(checks, slot, Depth::Released) {
                            self.inspect_as_inspector(local, slot, Depth::Released);
                        }
                    }
                    let word = slot.word().load();
                    if word.state() == State::Free {
                        // SAFETY: nobody has the slot, and nobody else can confirm a suspicion.
                        checks
                            .mark_in(slot, word)
                            .inspect(|mark| unsafe { mark.remove() });
                        slot.word().publish(word.with(State::Fresh));
                    }
                }
            },
        );
    }

    /// Unmaps a bag that has nothing lent. It keeps its address, where it may be mapped again.
    fn unmap_bag(&self, ledger: &mut Ledger, local: &mut Local, bag: &'static Bag) -> Option<()> {
        let span = bag.span();
        self.regions().can_unmap(span).then_some(())?;
        self.verify_before_release(local, bag, span);
        if bag
            .slots()
            .any(|slot| slot.word().load().state() == State::Retired)
        {
            return None;
        }
        ledger.dismiss(bag)?;
        // Giving memory back must not need memory. A bag that cannot be listed is forgotten.
        let stock = ledger.stock(bag.key);
        if let Some(room) = stock.and_then(|stock| stock.unmapped.make_room(self.arena)) {
            room.put(bag);
        }
        bag.unsettle();
        self.guards
            .count_mappings(-2 * bag.protected_guards.swap(0, Relaxed) as isize);
        // SAFETY: no slot of the bag is lent or inspected, and the entry names its record.
        unsafe {
            self.regions()
                .unmap(span, Entry::new(bag, Entry::FORMER_BAG))
        };
        Some(())
    }
}
