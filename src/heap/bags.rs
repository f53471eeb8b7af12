//! Making a bag, with its guards and the slots that it never uses.

#![allow(unsafe_code)]

use core::sync::atomic::Ordering::Relaxed;

use super::cache::Local;
use super::crypto::Random;
use super::slot::{Bag, PoolKey, Ready, Slot, Vacant, bytes};
use super::space::{Cover, Entry};
use super::{Heap, Ledger};
use crate::sys::pages::{self, Span};

impl Heap {
    /// Enrols another bag for the pools of `key`.
    #[cold]
    #[inline(never)]
    pub(super) fn add_bag(
        &self,
        ledger: &mut Ledger,
        local: &mut Local,
        key: PoolKey,
    ) -> Option<()> {
        let (bag, span) = self.map_bag(ledger, key)?;
        let no_inspector = self.shared.inspection.lock();
        // SAFETY: the span has just been mapped for this bag.
        unsafe { bag.settle(span.start) };
        self.choose_usable_slots(bag, local);
        // A bag that lends nothing would never be given back.
        while local.slots.is_empty() {
            bag.guards.clear();
            self.choose_usable_slots(bag, local);
        }
        drop(no_inspector);
        let entry = Entry::new(bag, Entry::BAG | Entry::IN_REGION | key.class.index());
        // SAFETY: the span is the bag's, and the entry says that its record is one.
        unsafe { self.regions().assign(span, entry) };
        ledger.enrol(bag, &local.slots)
    }

    /// Maps a former bag of `key` where it was, or else a new one.
    #[inline(never)]
    fn map_bag(&self, ledger: &mut Ledger, key: PoolKey) -> Option<(&'static Bag, Span)> {
        let unmapped = &mut ledger.stock(key)?.unmapped;
        while let Some(&bag) = unmapped.last() {
            // If the program has mapped something there, the bag is forgotten.
            let is_mapped = self.regions().map_again(bag.span())?;
            unmapped.pop();
            if is_mapped {
                return Some((bag, bag.span()));
            }
        }
        let span = self.regions().place_bag(key.class.bag_len())?;
        let bag = ledger.new_bag(key);
        if bag.is_none() {
            // SAFETY: the span was dealt out just now, and not handed on.
            unsafe { self.regions().unmap(span, Entry::NOBODY) };
        }
        Some((bag?, span))
    }

    /// Draws the guards of a new bag, and leaves in `local.slots` those that may be lent.
    #[inline(never)]
    fn choose_usable_slots(&self, bag: &'static Bag, local: &mut Local) {
        let (class, whole, page) = (bag.key.class, bag.span(), self.page);
        let (usable, random) = (&mut local.slots, &mut local.random);
        let is_whole = |slot: Slot| slot.span().end() <= whole.end();
        let last = class.slots_in_bag() - 1;
        usable.reset_to(1..last + usize::from(bag.slot(last).is_some_and(is_whole)));
        for word in &mut usable.0[..class.slots_in_bag().div_ceil(64)] {
            *word &= !random.mask(self.options.overprovision);
        }
        if !bag.has_bytes() {
            return bag.guards.insert(bag.pages_in(whole, page));
        }
        let mut guard = |span: Span| {
            bag.guards.insert(bag.pages_in(span, page));
            // The byte before a block is read, so it must not lie in a guard.
            usable
                .remove(bag.indices_in(Span::between(span.start, whole.end().min(span.end() + 1))));
        };
        let ratio = self.options.guard_ratio.per_65536() as usize;
        if class.slot_size() < 3 * page {
            return (whole.pages(page))
                .filter(|_| random.below(1 << 16) < ratio)
                .for_each(guard);
        }
        // A whole slot becomes a guard, or the bag would have hardly a slot left.
        let count = whole.len / class.slot_size();
        for slot in bag.slots().skip(1).filter(|&slot| is_whole(slot)) {
            let inner = Span::between(slot.span().start, slot.span().end() - 1).inner_pages(page);
            // A guard is less than its slot's part of the bag, so it is drawn that much more often.
            if random.below(1 << 16) < (ratio * whole.len / count / inner.len).min(3 << 14) {
                guard(inner);
            }
        }
    }

    /// Comes before a block is put in `slot`. Many bags only ever hold candidates that are not drawn.
    #[inline(always)]
    pub(super) fn ensure_guards(&self, slot: &Vacant, random: &mut Random) {
        let bag = slot.bag();
        if !bag.is_guarded.load(Relaxed) {
            self.place_guards(bag, random);
        }
    }

    #[cold]
    #[inline(never)]
    fn place_guards(&self, bag: &Bag, random: &mut Random) {
        // So that neither another thread nor a forked child uses a bag that is half guarded.
        let _ledger = self.ledger(bag.key.class);
        if bag.is_guarded.load(Relaxed) {
            return;
        }
        let mut markers = None;
        for run in (bag.span()).runs(self.page, |page| bag.has_guard_in(page, self.page)) {
            let markers = *markers.get_or_insert_with(|| self.guards.markers_work());
            // SAFETY: no slot that touches these pages is ever lent.
            if unsafe { self.guards.place(run, markers, random) } == Cover::Protection {
                bag.protected_guards.fetch_add(1, Relaxed);
            }
        }
        bag.is_guarded.store(true, Relaxed);
    }

    /// Makes the pages of a small slot resident, or if `all`, those of its bag. Verifying the slot
    /// would read them first, and so fault twice.
    #[inline(always)]
    pub(super) fn fault_in(&self, ready: &Ready, all: bool) {
        let slot = ready.slot();
        let (bag, span) = (slot.bag(), slot.span());
        let needed = Bag::page_bit(span.start) | Bag::page_bit(span.end() - 1);
        if needed & !bag.populated.load(Relaxed) != 0 {
            self.populate(slot, if all { u16::MAX } else { needed });
        }
    }

    #[inline(never)]
    fn populate(&self, slot: Slot, wanted: u16) {
        let (bag, page) = (slot.bag(), self.page);
        let missing = wanted & !bag.populated.fetch_or(wanted, Relaxed);
        if wanted == u16::MAX {
            let is_missing =
                |it: Span| missing & Bag::page_bit(it.start) != 0 && !bag.has_guard_in(it, page);
            bag.span()
                .runs(page, is_missing)
                .for_each(|run| _ = pages::populate(run));
        }
        // SAFETY: a slot that is lent is accessible.
        unsafe {
            bytes::touch(slot.span().start);
            bytes::touch(slot.span().end() - 1);
        }
    }
}
