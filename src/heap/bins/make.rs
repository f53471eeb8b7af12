//! Making a bag, with its guards and the slots that it never uses.

use core::cell::Cell;
use core::sync::atomic::Ordering::Relaxed;

use super::Bins;
use super::list::{Listing, Tier};
use crate::heap::Heap;
use crate::heap::cache::Local;
use crate::heap::crypto::Random;
use crate::heap::slot::{Bag, PoolKey, Slot, State, bytes};
use crate::heap::space::{Cover, Entry};
use crate::sys::apart;
use crate::sys::pages::{self, Span};

impl Bins<'_> {
    /// Maps a former bag of `key` where it was, or else a new one. A former bag keeps its states, so a
    /// write through a stale pointer is still noticed.
    #[inline(always)]
    pub(super) fn map_bag(&mut self, local: &mut Local, key: PoolKey) -> Option<&'static Bag> {
        let bag = self
            .map_again(key)?
            .or_else(|| self.new_bag(&mut local.random, key))?;
        let entry = Entry::new(bag, Entry::BAG | Entry::IN_REGION | key.class.index());
        // SAFETY: the span has just been mapped for the bag, and the entry says what its record is.
        apart(|| unsafe {
            bag.set_mapped(true);
            self.heap.regions().assign(bag.span(), entry);
        });
        Some(bag)
    }

    /// `None` if the kernel refuses, and `Some(None)` if there is no former bag.
    #[inline(never)]
    fn map_again(&mut self, key: PoolKey) -> Option<Option<&'static Bag>> {
        while let Some(bag) = self.stripe.bins.get_mut(key.packed())?[Tier::Unmapped as usize].first
        {
            let is_mapped = self.heap.regions().map_again(bag.span())?;
            // If the program has mapped something there, the bag is forgotten.
            // SAFETY: the bag is in one of these bins.
            self.file(bag, unsafe { Listing::of(bag) }, Tier::Full);
            if is_mapped {
                return Some(Some(bag));
            }
        }
        Some(None)
    }

    #[inline(never)]
    fn new_bag(&mut self, random: &mut Random, key: PoolKey) -> Option<&'static Bag> {
        let (heap, class) = (self.heap, key.class);
        let spare = heap.seams.rules.spare_per_slot * class.slots_in_bag();
        // The record comes first. At a limit, bags would otherwise take the space that it needs.
        let len = size_of::<Listing>() + Bag::record_len(class) + spare;
        heap.arena.reserve(len)?;
        let span = heap.regions().place_bag(class.bag_len())?;
        let bag = heap.arena.allocate(len).and_then(|home| {
            let home = home.as_ptr().expose_provenance() + size_of::<Listing>();
            // SAFETY: the memory is fresh and zero. Bags are added only under the regions' lock.
            unsafe {
                let (bag, _adding) = (Bag::new(home as _, key, span.start), heap.regions());
                heap.shared.bags.push_shared(bag, heap.arena).map(|_| bag)
            }
        });
        let Some(bag) = bag else {
            // SAFETY: the span was dealt out just now, and not handed on.
            unsafe { heap.regions().unmap(span, Entry::NOBODY) };
            return None;
        };
        // SAFETY: the bag is new, and is to be in one of these bins.
        let (listing, usable) = unsafe { (Listing::of(bag), lay_out(heap, bag, random)) };
        listing.tier.set(Tier::Full);
        listing.usable.set(usable as u32);
        heap.seams.auditor.inspect(|auditor| auditor.enrol(bag));
        Some(bag)
    }
}

/// Chooses the guards of a bag and the slots to skip, and returns how many are left. At least one is,
/// or the bag would never be given back.
///
/// # Safety
/// Nobody has a slot of it yet.
#[inline(never)]
unsafe fn lay_out(heap: &Heap, bag: &'static Bag, random: &mut Random) -> usize {
    let (class, whole, page) = (bag.key.class, bag.span(), heap.page);
    let is_usable = |slot: &Slot| slot.state().load() != State::SKIPPED;
    let left = Cell::new(bag.slot_count());
    let skip = |slot: Slot| {
        left.update(|left| left - usize::from(is_usable(&slot)));
        // SAFETY: the caller's promise.
        unsafe { slot.state().publish(State::SKIPPED) };
    };
    let ends = [0, bag.slot_count() - 1]
        .into_iter()
        .filter_map(|it| bag.slot(it));
    ends.filter(|slot| !slot.is_accessible(page)).for_each(skip);
    let guard = |span: Span| {
        // The byte before a block is read, so it must not lie in a guard.
        let touched = || bag.slots_in(Span::between(span.start, whole.end().min(span.end() + 1)));
        if touched().filter(is_usable).count() < left.get() {
            touched().for_each(skip);
            // SAFETY: its slots have just been skipped.
            unsafe { bag.add_guard(span, page) };
        }
    };
    let ratio = heap.options.guard_ratio.per_65536() as usize;
    if !bag.has_bytes() {
        // SAFETY: as just asked.
        unsafe { bag.add_guard(whole, page) };
    } else if class.slot_size() < 3 * page {
        // Each guard wastes the resident parts of the two slots that it cuts, so it is as long as one.
        let places = whole.pages(page << usize::from(class.slot_size() > page));
        (places.filter(|_| random.below(1 << 16) < ratio)).for_each(guard);
    } else {
        // A whole slot becomes a guard, or the bag would have hardly a slot left.
        let share = whole.len / (whole.len / class.slot_size());
        for slot in bag.slots().filter(|slot| slot.is_accessible(page)) {
            let inner = Span::between(slot.span().start, slot.span().end() - 1).inner_pages(page);
            // A guard is less than its slot's share of the bag, so it is drawn that much more often.
            if random.below(1 << 16) < (ratio * share / inner.len).min(3 << 14) {
                guard(inner);
            }
        }
    }
    for first in (0..bag.slot_count()).step_by(64) {
        let mut chosen = random.mask(heap.options.overprovision);
        while chosen != 0 && left.get() > 1 {
            bag.slot(first + chosen.trailing_zeros() as usize)
                .into_iter()
                .for_each(skip);
            chosen &= chosen - 1;
        }
    }
    left.get()
}

/// Comes before a block is put in `slot`. Many bags only ever hold candidates that are not drawn, so
/// only now are the guards placed. A small slot's pages are made resident, or if `all`, its bag's.
///
/// # Safety
/// The caller has the slot, which is vacant.
#[inline(always)]
pub(in crate::heap) unsafe fn warm_up(heap: &Heap, random: &mut Random, slot: Slot, all: bool) {
    let (bag, span) = (slot.bag(), slot.span());
    let is_warm = |address| bag.warm.load(Relaxed) & Bag::warm_bit(address) != 0;
    if !is_warm(span.start) || (!slot.class().is_tiny() && !is_warm(span.end() - 1)) {
        // SAFETY: the caller's promise.
        unsafe { warm_up_bag(heap, random, (bag, span), all) };
    }
}

#[cold]
#[inline(never)]
unsafe fn warm_up_bag(heap: &Heap, random: &mut Random, (bag, slot): (&Bag, Span), all: bool) {
    if !bag.is_guarded.load(Relaxed) {
        place_guards(heap, bag, random);
    }
    let wanted = match all || !bag.key.class.is_small() {
        true => u16::MAX,
        false => Bag::warm_bit(slot.start) | Bag::warm_bit(slot.end() - 1),
    };
    let missing = wanted & !bag.warm.fetch_or(wanted, Relaxed);
    if bag.key.class.is_small() {
        let is_missing =
            |it: Span| missing & Bag::warm_bit(it.start) != 0 && !bag.has_guard_in(it, heap.page);
        let runs = bag.span().runs(heap.page, is_missing);
        runs.take_while(|_| all)
            .for_each(|run| _ = pages::populate(run));
        // SAFETY: the slot is the caller's.
        unsafe {
            bytes::touch(slot.start);
            bytes::touch(slot.end() - 1);
        }
    }
}

fn place_guards(heap: &Heap, bag: &Bag, random: &mut Random) {
    // So that neither another thread nor a forked child uses a bag that is half guarded.
    let _bins = Bins::lock(heap, bag.key.class);
    if bag.is_guarded.load(Relaxed) {
        return;
    }
    let mut markers = None;
    for run in (bag.span()).runs(heap.page, |page| bag.has_guard_in(page, heap.page)) {
        let markers = *markers.get_or_insert_with(|| heap.guards.markers_work());
        // Empty blocks have no canary, so their guard never thins out.
        let may_map = !bag.has_bytes() || heap.guards.can_spare_mapping(random);
        // SAFETY: every slot that touches these pages is skipped, or has no bytes.
        if unsafe { heap.guards.place(run, markers, may_map) } == Cover::Protection {
            bag.protected_guards.fetch_add(1, Relaxed);
        }
    }
    bag.is_guarded.store(true, Relaxed);
}
