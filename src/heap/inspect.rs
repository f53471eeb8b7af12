//! Looking for damage in slots that no call is about: those just freed, neighbours, and all.

#![allow(unsafe_code)]

use super::bins::{Bins, is_suspect};
use super::cache::Local;
use super::class::SizeClass;
use super::slot::state::USED;
use super::slot::{Checks, Depth, Slot, Vacant};
use super::{Fault, Heap};
use crate::sys::pages::Span;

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
    if let Some(fault) = Bins::lock(heap, slot.class()).inspect(slot, depth) {
        heap.record(local, fault);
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
            for vacant in all {
                let (start, len) = (vacant.address(), checks.class.slot_size());
                // SAFETY: a pooled slot is accessible, and the caller's promise.
                unsafe {
                    let slot = checks
                        .has_marks()
                        .then(|| vacant.slot_of(heap.map, checks.class));
                    let mark = slot.and_then(|slot| checks.mark_in(slot, slot.state().load()));
                    if !checks.vacancy_is_intact(Span { start, len }, mark, Depth::Whole) {
                        return false;
                    }
                }
            }
            true
        },
    );
    for vacant in all.iter().take_while(|_| !are_intact) {
        inspect(heap, local, vacant.slot(heap.map), Depth::Whole);
    }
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
fn inspect_around(heap: &Heap, local: &mut Local, vacant: &Vacant) {
    let slot = vacant.slot(heap.map);
    let mut bins = Bins::lock(heap, slot.class());
    for neighbour in [-2, -1, 1, 2].into_iter().filter_map(|it| slot.beside(it)) {
        if let Some(fault) = bins.inspect(neighbour, Depth::Glance) {
            heap.record(local, fault);
        }
    }
}

/// Verifies every slot that has been freed. For a program that is exiting, perhaps while other threads
/// are stopped, so it waits for no lock.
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
                    if unsafe { is_suspect(checks, checks.own(slot), Depth::Whole) }
                        && let Some(fault) = bins.inspect(slot, Depth::Whole)
                    {
                        heap.record(local, fault);
                    }
                }
            },
        );
    }
}

impl Walk {
    /// Goes on until a fault, the end of the heap, or `budget` small slots' worth have been read.
    /// Only a walk without a budget waits for a lock.
    #[inline(never)]
    pub fn advance(&mut self, heap: &Heap, mut budget: usize, depth: Depth) -> Option<Fault> {
        let must_wait = budget == usize::MAX;
        while budget > 0 {
            budget -= 1;
            let fault = if let Some(&bag) = heap.all_bags().get(self.bag) {
                let mut bins = match must_wait {
                    true => Bins::lock(heap, bag.key.class),
                    false => Bins::try_lock(heap, bag.key.class)?,
                };
                let Some(first) = bag.slot(self.slot).filter(|_| bag.is_mapped()) else {
                    (self.bag, self.slot) = (self.bag + 1, 0);
                    continue;
                };
                // SAFETY: the lock keeps the bag mapped.
                let suspect = unsafe { self.next_suspect(heap, first, &mut budget, depth) };
                suspect.and_then(|slot| bins.inspect(slot, depth))
            } else if let Some(record) = heap.large_records().get(self.large) {
                (self.large, budget) = (self.large + 1, budget.saturating_sub(16));
                heap.shared.large.inspect(heap, record, depth)
            } else {
                *self = Self::default();
                return None;
            };
            if fault.is_some() {
                return fault;
            }
        }
        None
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
