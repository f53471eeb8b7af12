//! Looking for damage in slots that no call is about: those just freed, neighbours, and all.

#![allow(unsafe_code)]

use super::bins::{Bins, is_suspect};
use super::cache::Local;
use super::class::SizeClass;
use super::slot::state::USED;
use super::slot::{Checks, Depth, Slot, Vacant, bytes};
use super::{Faults, Heap, Owner, large};
use crate::sys::prefetch;

/// The next thing to inspect in a walk of the whole heap. After the bags come the large blocks.
#[derive(Clone, Copy, Default)]
pub(super) struct Walk {
    pub bag: usize,
    slot: usize,
    large: usize,
}

/// Records any damage to `slot`. Once this returns, nobody has it pinned.
#[inline(never)]
pub(super) fn inspect(heap: &Heap, local: &mut Local, slot: Slot, depth: Depth) {
    Bins::lock(heap, slot.class()).inspect(&mut local.faults, slot, depth);
}

/// Verifies the last slot that was handed in as soon as it was freed.
#[inline(never)]
pub(super) fn inspect_freed_alone(heap: &Heap, local: &mut Local, depth: Depth) {
    if let Owner::Slot(slot) = heap.owner(core::mem::take(&mut local.chores.freed_alone)) {
        inspect(heap, local, slot, depth);
    }
}

/// Verifies slots that were freed a moment ago, and so are still in the processor's cache.
///
/// # Safety
/// They are of `class`, which is small.
#[inline(never)]
pub(super) unsafe fn verify_freed(
    heap: &Heap,
    local: &mut Local,
    class: SizeClass,
    all: &[Vacant],
) {
    let are_intact = heap.with_checks(
        class,
        #[inline(always)]
        |checks| {
            // SAFETY: a pooled slot is accessible, and the caller's promise.
            unsafe {
                if !checks.has_marks() {
                    return bytes::are_zero(Vacant::addresses(all), checks.class.slot_size());
                }
                let mut slots = all.iter().map(|it| it.slot_of(heap.map, checks.class));
                !slots.any(
                    #[inline(always)]
                    |slot| is_suspect(checks, slot, Depth::Whole),
                )
            }
        },
    );
    for vacant in all.iter().take_while(|_| !are_intact) {
        inspect(heap, local, vacant.slot(heap.map), Depth::Whole);
    }
}

/// Starts loading the last line or two of each neighbour, where its canary is.
pub(super) fn prefetch_neighbours(slot: usize, size: usize) {
    (0..6).for_each(|edge| prefetch((slot + edge * size).wrapping_sub(2 * size + 1)));
}

/// Looks at the two slots on each side of `vacant`.
///
/// # Safety
/// `checks` are its own.
#[inline(always)]
pub(super) unsafe fn inspect_neighbours(
    heap: &Heap,
    local: &mut Local,
    checks: Checks,
    vacant: &Vacant,
) {
    // SAFETY: the caller's promise, and a pooled slot keeps its bag mapped.
    unsafe {
        let slot = vacant.slot_of(heap.map, checks.class);
        if is_suspect_beside(checks, slot.beside(-2))
            || is_suspect_beside(checks, slot.beside(-1))
            || is_suspect_beside(checks, slot.beside(1))
            || is_suspect_beside(checks, slot.beside(2))
        {
            inspect_around(heap, local, vacant);
        }
    }
}

#[inline(always)]
unsafe fn is_suspect_beside(checks: Checks, neighbour: Option<Slot>) -> bool {
    // SAFETY: the caller keeps the bag mapped.
    matches!(neighbour, Some(slot) if unsafe { is_suspect(checks, slot, Depth::Glance) })
}

#[inline(never)]
pub(super) fn inspect_around(heap: &Heap, local: &mut Local, vacant: &Vacant) {
    let slot = vacant.slot(heap.map);
    let mut bins = Bins::lock(heap, slot.class());
    for neighbour in [-2, -1, 1, 2].into_iter().filter_map(|it| slot.beside(it)) {
        bins.inspect(&mut local.faults, neighbour, Depth::Glance);
    }
}

/// Verifies every slot that has been freed. For a program that is exiting, perhaps while other threads
/// are stopped, so it waits for no bin's lock.
pub(super) fn verify_all_freed(heap: &Heap, local: &mut Local) {
    for bag in heap.bags() {
        let Some(mut bins) = Bins::try_lock(heap, bag.key.class).filter(|_| bag.is_mapped()) else {
            continue;
        };
        heap.with_checks(
            bag.key.class,
            #[inline(always)]
            |checks| {
                for slot in bag.find(0, USED) {
                    // SAFETY: the lock keeps the bag mapped.
                    if unsafe { is_suspect(checks, checks.own(slot), Depth::Whole) } {
                        bins.inspect(&mut local.faults, slot, Depth::Whole);
                    }
                }
            },
        );
    }
}

impl Walk {
    /// Goes on until there is a fault, the heap ends, or `budget` small slots' worth have been read.
    /// Only a walk without a budget waits for a lock.
    #[inline(never)]
    pub fn advance(
        &mut self,
        heap: &Heap,
        faults: &mut Faults,
        mut budget: usize,
        depth: Depth,
    ) -> Option<()> {
        let must_wait = budget == usize::MAX;
        while budget > 0 && faults.is_empty() {
            budget -= 1;
            if let Some(&bag) = heap.all_bags().get(self.bag) {
                let mut bins = match must_wait {
                    true => Bins::lock(heap, bag.key.class),
                    false => Bins::try_lock(heap, bag.key.class)?,
                };
                match bag.slot(self.slot).filter(|_| bag.is_mapped()) {
                    // SAFETY: the lock keeps the bag mapped.
                    Some(first) => unsafe { self.next_suspect(heap, first, &mut budget, depth) }
                        .map_or((), |slot| bins.inspect(faults, slot, depth)),
                    None => (self.bag, self.slot) = (self.bag + 1, 0),
                }
            } else if let Some(record) = heap.large_records().get(self.large) {
                (self.large, budget) = (self.large + 1, budget.saturating_sub(16));
                faults.first = large::inspect(heap, record, depth);
            } else {
                (*self, budget) = (Self::default(), 0);
            }
        }
        Some(())
    }

    /// # Safety
    /// The bag of `first` stays mapped.
    unsafe fn next_suspect(
        &mut self,
        heap: &Heap,
        first: Slot,
        budget: &mut usize,
        depth: Depth,
    ) -> Option<Slot> {
        heap.with_checks(
            first.class(),
            #[inline(always)]
            |checks| {
                // SAFETY: the checks are the slot's.
                let mut slot = unsafe { checks.own(first) };
                let cost = 1 + checks.class.slot_size() / 256;
                loop {
                    let is_read = slot.state().load().has_block();
                    *budget = budget.saturating_sub(if is_read { cost } else { 1 });
                    self.slot = slot.index() + 1;
                    // SAFETY: the caller's promise.
                    if unsafe { is_suspect(checks, slot, depth) } {
                        return Some(slot);
                    }
                    slot = slot.beside(1).filter(|_| *budget > 0)?;
                }
            },
        )
    }
}
