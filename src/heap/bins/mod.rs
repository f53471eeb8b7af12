//! A *bin* lists the bags of one class and partition, by what they have to offer a pool.
//!
//! The slots' states are the only record of which are vacant. Bins only count them. The classes are
//! dealt out among a few locks, and the holder of one also has the right to pin, release and unmap.

#![allow(unsafe_code)]

mod examine;
mod list;
mod make;
mod release;

use core::sync::atomic::Ordering::Relaxed;

pub(super) use self::examine::is_suspect;
use self::list::{List, Listing, Tier};
pub(super) use self::make::warm_up;
pub(super) use self::release::Urge;
use super::Heap;
use super::allowance::Allowance;
use super::cache::Local;
use super::class::SizeClass;
use super::slot::state::IN_BAG;
use super::slot::{Bag, History, PoolKey, Slot, Vacant};
use super::space::Directory;
use crate::sys::{Guard, prefetch};

/// How many locks the bins have between them.
pub(crate) const STRIPES: usize = 8;

/// What a pool may settle for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Supply {
    /// Only a full set of candidates.
    Full,
    /// Any slot that needs no more address space, even one that has not waited.
    Whatever,
}

/// The bins under one lock.
#[derive(Default)]
pub(super) struct Stripe {
    /// For each key, its bags by tier.
    bins: Directory<[List<0>; Tier::Full as usize]>,
    /// The sparse, empty and bare bags of all keys.
    idle: [List<1>; 3],
    /// The bytes of the first two of those.
    idle_bytes: usize,
    allowance: Allowance<{ 16 << 20 }>,
    /// How many bags have slots out, and the count at which to try again to unmap the bare ones.
    occupied: usize,
    retry_at: usize,
}

/// One stripe, with its lock held.
pub(super) struct Bins<'a> {
    heap: &'a Heap,
    class: SizeClass,
    stripe: Guard<'a, Stripe>,
}

impl<'a> Bins<'a> {
    #[inline]
    pub fn lock(heap: &'a Heap, class: SizeClass) -> Self {
        let stripe = heap.stripes[class.index() % STRIPES].lock();
        Self {
            heap,
            class,
            stripe,
        }
    }

    pub fn try_lock(heap: &'a Heap, class: SizeClass) -> Option<Self> {
        let stripe = heap.stripes[class.index() % STRIPES].try_lock()?;
        Some(Self {
            heap,
            class,
            stripe,
        })
    }

    /// `None` for a bag that another lock protects, or that is unmapped.
    #[inline(always)]
    fn listing(&self, bag: &Bag) -> Option<&'a Listing> {
        let is_ours =
            bag.key.class.index() % STRIPES == self.class.index() % STRIPES && bag.is_mapped();
        // SAFETY: the lock is held, and this folder uses a listing only within a method.
        is_ours.then(|| unsafe { Listing::of(bag) })
    }

    /// Borrows up to `most` slots of one bag, lowest first. It is `current` while that has any, which
    /// keeps a pool's slots together. The caller takes them all.
    #[inline(always)]
    pub fn take(
        &mut self,
        local: &mut Local,
        (key, current): (PoolKey, &mut Option<&'static Bag>),
        most: usize,
        supply: Supply,
    ) -> Option<impl Iterator<Item = Vacant>> {
        let has_any = |bag: &&Bag| self.listing(bag).is_some_and(|it| it.vacant() > 0);
        let bag = current.filter(has_any);
        let bag = *current.insert(bag.or_else(|| self.next_bag(local, key, supply))?);
        let listing = self.listing(bag)?;
        let count = most.min(listing.vacant());
        self.count_out(bag, listing, count);
        let slots = bag.find(listing.first_vacant.get(), IN_BAG).take(count);
        let is_warm = bag.warm.load(Relaxed) != 0;
        Some(slots.map(move |slot| {
            listing.first_vacant.set(slot.index());
            // Now they lie in order. They will be drawn in none that the processor could foresee.
            if is_warm {
                prefetch(slot.span().start);
            }
            // SAFETY: the slot was in its bag, which only the holder of the lock takes from.
            unsafe { Vacant::from_bag(slot) }
        }))
    }

    /// Borrows a slot that has had no block since its memory came from the kernel.
    pub fn take_fresh(
        &mut self,
        local: &mut Local,
        (key, current): (PoolKey, &mut Option<&'static Bag>),
    ) -> Option<Vacant> {
        let is_fresh = |slot: &Slot| slot.state().load().history() != Some(History::Freed);
        let from = local.random.below(key.class.slots_in_bag());
        let any = |bag: &'static Bag| {
            bag.find(from, IN_BAG)
                .chain(bag.find(0, IN_BAG))
                .find(is_fresh)
        };
        let slot = current
            .filter(|bag| bag.is_mapped())
            .and_then(any)
            .or_else(|| {
                let bare = self.stripe.bins.get_mut(key.packed())?[Tier::Bare as usize].first;
                bare.and_then(any)
                    .or_else(|| any(self.map_bag(local, key)?))
            })?;
        *current = Some(slot.bag());
        self.count_out(slot.bag(), self.listing(slot.bag())?, 1);
        // SAFETY: as in `take`.
        Some(unsafe { Vacant::from_bag(slot) })
    }

    fn count_out(&mut self, bag: &'static Bag, listing: &Listing, count: usize) {
        self.stripe.occupied += usize::from(listing.out.get() == 0);
        listing.out.update(|out| out + count as u32);
        listing.sparse_at.set(listing.out.get() / 2);
        let is_full = listing.vacant() == 0;
        self.file(
            bag,
            listing,
            if is_full { Tier::Full } else { Tier::Reserved },
        );
    }

    /// A mapped bag of `key` with a vacant slot.
    #[inline(never)]
    fn next_bag(
        &mut self,
        local: &mut Local,
        key: PoolKey,
        supply: Supply,
    ) -> Option<&'static Bag> {
        let bin = self.stripe.bins.entry(key.packed(), self.heap.arena)?;
        let first_of = |tiers: &[Tier]| tiers.iter().find_map(|&it| bin[it as usize].first);
        if let Some(bag) = first_of(&[Tier::Partial, Tier::Sparse, Tier::Empty]) {
            return Some(bag);
        }
        let bag = match first_of(&[Tier::Released, Tier::Bare]) {
            None if supply == Supply::Whatever => return first_of(&[Tier::Reserved]),
            None => self.map_bag(local, key)?,
            Some(bag) => bag,
        };
        self.stripe.allowance.note_needed(key.class.bag_len());
        Some(bag)
    }

    /// Takes back slots of the class that this was locked for.
    #[inline(always)]
    pub fn give(&mut self, local: &mut Local, slots: impl Iterator<Item = Vacant>) {
        let (map, class) = (self.heap.map, self.class);
        for slot in slots.filter_map(|vacant| vacant.slot_if_of(map, class)) {
            // SAFETY: the lock is that of its class.
            let listing = unsafe { Listing::of(slot.bag()) };
            // A slot that was found damaged is lost.
            let state = slot.state().load();
            if state.is_pooled() {
                // SAFETY: nobody else has the slot, and only the holder of the lock pins it.
                unsafe { slot.state().publish(state.moved()) };
                listing.first_vacant.update(|first| first.min(slot.index()));
                listing.out.update(|out| out.saturating_sub(1));
                if listing.out.get() <= listing.refile_at.get() {
                    self.refile(slot.bag(), listing);
                }
            }
        }
        local.chores.surplus_stripes |= u8::from(self.has_surplus()) << (class.index() % STRIPES);
    }

    /// Files a bag to which slots have come back.
    #[inline(never)]
    fn refile(&mut self, bag: &'static Bag, listing: &Listing) {
        let tier = match listing.out.get() {
            0 => Tier::Empty,
            out if out <= listing.sparse_at.get() => Tier::Sparse,
            out if out > listing.nearly_all() => Tier::Reserved,
            _ => Tier::Partial,
        };
        self.stripe.occupied -= usize::from(tier == Tier::Empty);
        self.file(bag, listing, tier);
    }

    #[inline(always)]
    fn file(&mut self, bag: &'static Bag, listing: &Listing, to: Tier) {
        listing.refile_at.set(match to {
            Tier::Sparse => 0,
            Tier::Partial => listing.sparse_at.get(),
            Tier::Full => u32::MAX,
            _ => listing.nearly_all(),
        });
        match listing.tier.replace(to) {
            // SAFETY: the bag is on the lists of that tier, under this lock.
            from if from != to => unsafe { self.stripe.relist(bag, from, to) },
            _ => {}
        }
    }
}

impl Stripe {
    /// # Safety
    /// The bag is this stripe's, and is on the lists of `from`.
    #[inline(never)]
    unsafe fn relist(&mut self, bag: &'static Bag, from: Tier, to: Tier) {
        let Some(bin) = self.bins.get_mut(bag.key.packed()) else {
            return;
        };
        let idle = |tier: Tier| (tier as usize).wrapping_sub(Tier::Sparse as usize);
        // SAFETY: the caller's promise.
        unsafe {
            List::pass(bin, bag, from as usize, to as usize);
            List::pass(&mut self.idle, bag, idle(from), idle(to));
        }
        let bytes = |tier| usize::from(idle(tier) < 2) * bag.span().len;
        self.idle_bytes = self.idle_bytes + bytes(to) - bytes(from);
    }
}
