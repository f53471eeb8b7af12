//! Looking for damage in slots that other threads may be using: neighbours, freed slots, all.
//!
//! A small slot is first read with no lock, and is pinned and read again only if it looks wrong. A
//! big one is always pinned first, since its next owner may protect its pages.

#![allow(unsafe_code)]

use super::cache::{Cache, Local};
use super::class::{CLASS_COUNT, SizeClass};
use super::pool::Pool;
use super::slot::{Checks, Depth, PoolKey, Slot, State, Vacant, Word, bytes};
use super::{BOOKS, Fault, Heap};
use crate::settings::OnError;

/// One step of the patrol checks this many small slots, or as much memory in larger ones.
const PATROL_STEP: usize = 48;
/// How much of the newest part of a queue is verified, on patrol and at exit.
const NEWEST_BYTES: usize = 16 << 10;
const NEWEST_SLOTS: usize = 8;

/// The next thing to inspect. After the last book's bags come the large blocks.
#[derive(Clone, Copy, Default)]
pub(super) struct Patrol {
    book: usize,
    record: usize,
    slot: usize,
}

impl Heap {
    #[cold]
    pub(super) fn wait_for_inspector(&self) {
        drop(self.shared.inspection.lock());
    }

    /// Records any damage to `slot`.
    #[inline]
    pub fn inspect(&self, local: &mut Local, slot: &Vacant, depth: Depth) {
        // SAFETY: a slot that is lent keeps its bag mapped.
        unsafe { self.inspect_mapped(local, slot.slot(), depth) }
    }

    /// # Safety
    /// The bag stays mapped.
    #[inline(never)]
    unsafe fn inspect_mapped(&self, local: &mut Local, slot: Slot, depth: Depth) {
        // SAFETY: the caller's promise, and this thread becomes the inspector.
        unsafe {
            if self.is_suspect(self.checks(slot.bag().key.class), slot, depth) {
                let _inspector = self.shared.inspection.lock();
                self.inspect_as_inspector(local, slot, depth);
            }
        }
    }

    /// Takes a look first, which needs far less stack than describing a fault.
    ///
    /// # Safety
    /// The caller is the inspector, and the bag is mapped.
    #[inline(always)]
    pub(super) unsafe fn inspect_as_inspector(&self, local: &mut Local, slot: Slot, depth: Depth) {
        let (checks, word) = (self.checks(slot.bag().key.class), slot.word().load());
        if self.is_checkable(checks, slot, word, depth) && slot.word().pin(word) {
            // SAFETY: as in `inspect_slot`.
            let is_intact = unsafe { checks.slot_is_intact(slot, word, depth) };
            if slot.word().unpin(word, word) && !is_intact {
                self.record_damage(local, slot, depth);
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn record_damage(&self, local: &mut Local, slot: Slot, depth: Depth) {
        if let Some(fault) = self.inspect_slot(slot, depth) {
            self.record(local, fault);
        }
    }

    /// The slots are small, and of `class`.
    #[inline(never)]
    pub(super) fn verify_freed(&self, local: &mut Local, class: SizeClass, freed: &[Vacant]) {
        let are_intact = self.with_checks(
            class,
            #[inline(always)]
            |checks| {
                for slot in freed.iter().map(Vacant::slots_of(class)) {
                    // SAFETY: a slot that is lent is accessible.
                    if !unsafe {
                        checks.vacancy_is_intact(slot, checks.mark_now_in(slot), Depth::Whole)
                    } {
                        return false;
                    }
                }
                true
            },
        );
        if !are_intact {
            self.inspect_all(local, freed.iter());
        }
    }

    #[inline(never)]
    pub(super) fn inspect_neighbours(&self, local: &mut Local, slot: &Vacant) {
        let slot = slot.slot();
        let is_any_suspect = self.with_checks(
            slot.bag().key.class,
            #[inline(always)]
            // SAFETY: a slot that is lent keeps its bag mapped.
            |checks| unsafe {
                self.is_suspect_beside(checks, slot.beside(-2))
                    || self.is_suspect_beside(checks, slot.beside(-1))
                    || self.is_suspect_beside(checks, slot.beside(1))
                    || self.is_suspect_beside(checks, slot.beside(2))
            },
        );
        if is_any_suspect {
            for neighbour in [-2, -1, 1, 2]
                .into_iter()
                .filter_map(|distance| slot.beside(distance))
            {
                // SAFETY: as above.
                unsafe { self.inspect_mapped(local, neighbour, Depth::Glance) };
            }
        }
    }

    #[inline(always)]
    unsafe fn is_suspect_beside(&self, checks: Checks, neighbour: Option<Slot>) -> bool {
        // SAFETY: the caller keeps the bag mapped.
        matches!(neighbour, Some(slot) if unsafe { self.is_suspect(checks, slot, Depth::Glance) })
    }

    /// Inspects what was freed last in one class, and then a little more of the whole heap.
    #[inline(never)]
    pub(super) fn patrol(&self, cache: &mut Cache) {
        let local = &mut cache.local;
        let classes = (1..=CLASS_COUNT).map(|step| SizeClass::numbered(local.chores.class + step));
        let is_in_use = |class: &SizeClass| cache.ready[class.index()].capacity() > 0;
        if let Some(class) = classes.into_iter().find(is_in_use) {
            local.chores.class = class.index();
            self.inspect_all(local, cache.freed[class.index()].iter());
            let mut shard = self.shards.lock(local, class);
            if let Some(pool) = shard.pools.get_mut(
                PoolKey {
                    class,
                    partition: 0,
                }
                .packed(),
            ) {
                self.inspect_newest(local, pool);
            }
        }
        if core::mem::take(&mut local.chores.alone_is_new) {
            let class = local.chores.last_alone;
            let shard = self.shards.lock(local, class);
            self.inspect_all(
                local,
                shard.latest.iter().flat_map(|all| &all[class.index()]),
            );
        }
        let mut patrol = self.shared.inspection.lock();
        if let Some(fault) = self.walk(&mut patrol, PATROL_STEP, Depth::Whole) {
            self.record(local, fault);
        }
    }

    /// Verifies the slots that were freed last, at a bounded cost. For a program that is exiting,
    /// perhaps from a signal handler or while other threads are stopped, so it waits for no shard.
    pub fn inspect_latest(&self, cache: &mut Cache) {
        if self.options.patrol_interval == 0 || self.shared.inspection.try_lock().is_none() {
            return;
        }
        self.inspect_all(
            &mut cache.local,
            cache.freed.iter().flat_map(|list| list.iter()),
        );
        for mut shard in self.shards.all.iter().filter_map(|shard| shard.try_lock()) {
            let latest = shard.latest.iter().flat_map(|all| all.iter().flatten());
            self.inspect_all(&mut cache.local, latest);
            for pool in shard.pools.iter_mut() {
                self.inspect_newest(&mut cache.local, pool);
            }
        }
    }

    fn inspect_newest(&self, local: &mut Local, pool: &Pool) {
        let count = pool.key.class.slots_in(NEWEST_BYTES).clamp(1, NEWEST_SLOTS);
        self.inspect_all(local, pool.queue.newest_first().take(count));
    }

    fn inspect_all<'a>(&self, local: &mut Local, slots: impl Iterator<Item = &'a Vacant>) {
        for slot in slots {
            let class = slot.bag().key.class;
            let depth = match class.slot_size() {
                _ if class == local.chores.last_alone => Depth::Released,
                ..=NEWEST_BYTES => Depth::Whole,
                _ => Depth::Glance,
            };
            self.inspect(local, slot, depth);
        }
    }

    /// The next fault in the heap, each time it is called. No lock is held in between.
    pub fn faults(&self) -> impl Iterator<Item = Fault> {
        let mut place = Patrol::default();
        core::iter::from_fn(move || {
            let _inspector = self.shared.inspection.lock();
            self.walk(&mut place, usize::MAX, Depth::Unused)
        })
    }

    /// Goes on until a fault, the end of the heap, or `budget` small slots' worth have been read.
    fn walk(&self, place: &mut Patrol, mut budget: usize, depth: Depth) -> Option<Fault> {
        while budget > 0 {
            let (cost, fault) = if place.book < BOOKS {
                self.step_through_bags(place, budget, depth)
            } else if let Some(record) = self.shared.large.records.get(place.record) {
                place.record += 1;
                (16, self.shared.large.inspect(self, record, depth))
            } else {
                *place = Patrol::default();
                return None;
            };
            if fault.is_some() {
                return fault;
            }
            budget = budget.saturating_sub(cost);
        }
        None
    }

    /// Returns what the step cost, and what it found.
    fn step_through_bags(
        &self,
        place: &mut Patrol,
        budget: usize,
        depth: Depth,
    ) -> (usize, Option<Fault>) {
        let Some(&bag) = self.bags_of(place.book).get(place.record) else {
            (place.book, place.record) = (place.book + 1, 0);
            return (1, None);
        };
        let class = bag.key.class;
        if place.slot >= class.slots_in_bag() || !bag.is_mapped() || !bag.has_bytes() {
            (place.record, place.slot) = (place.record + 1, 0);
            return (1, None);
        }
        let (first, cost_each) = (place.slot, class.slot_size().div_ceil(256));
        let mut rest = first..first + budget.min(class.slots_in_bag()).div_ceil(cost_each);
        let suspect = self.with_checks(
            class,
            #[inline(always)]
            |checks| {
                let mut slot = bag.slot(first)?;
                loop {
                    rest.start = slot.index() + 1;
                    // SAFETY: the bag is mapped, and the inspector's lock keeps it so.
                    if unsafe { self.is_suspect(checks, slot, depth) } {
                        return Some(slot);
                    }
                    slot = slot.beside(1).filter(|next| next.index() < rest.end)?;
                }
            },
        );
        place.slot = rest.start;
        let fault = suspect.and_then(|slot| self.inspect_slot(slot, depth));
        ((place.slot - first) * cost_each, fault)
    }

    /// False if the slot is plainly intact, or has nothing to check.
    ///
    /// # Safety
    /// Its bag stays mapped.
    #[inline(always)]
    pub(super) unsafe fn is_suspect(&self, checks: Checks, slot: Slot, depth: Depth) -> bool {
        let word = slot.word().load();
        // SAFETY: a small slot that is checkable is accessible while its bag is mapped.
        self.is_checkable(checks, slot, word, depth)
            && (checks.big || !unsafe { checks.slot_is_intact(slot, word, depth) })
    }

    #[inline(always)]
    fn is_checkable(&self, checks: Checks, slot: Slot, word: Word, depth: Depth) -> bool {
        match word.state() {
            // Programs protect page-aligned blocks, and with them the canary's page.
            State::Live(_) => !checks.big || slot.block(word).start & (self.page - 1) != 0,
            State::Free => true,
            State::Fresh if word.has_block() => depth >= Depth::Released,
            State::Fresh => depth == Depth::Unused && slot.is_accessible(self.page),
            State::Busy | State::Retired | State::Damaged => false,
        }
    }

    /// The caller is the inspector.
    #[inline(never)]
    fn inspect_slot(&self, slot: Slot, depth: Depth) -> Option<Fault> {
        let (checks, word) = (self.checks(slot.bag().key.class), slot.word().load());
        if !self.is_checkable(checks, slot, word, depth) {
            return None;
        }
        // SAFETY: a pinned slot stays accessible: only a small one can be seized for a new block.
        let mut fault = slot.word().examine(word, || unsafe {
            let block = slot.block(word);
            match checks.slot_is_intact(slot, word, depth) {
                true => None,
                false if word.is_vacant() => Some(checks.describe_vacancy(slot, word)),
                false => checks.examine_room(block, checks.room(slot, block)),
            }
        })?;
        fault.found_in_passing = true;
        Some(self.mend_borders(slot, fault))
    }

    /// A slot's last byte is also the byte before the next one's block. If the program is to carry
    /// on, that byte is zeroed again, or its damage would be blamed on the other slot too.
    #[cold]
    pub(super) fn mend_borders(&self, slot: Slot, fault: Fault) -> Fault {
        let changed = fault.changed.clone().unwrap_or_default();
        for border in [slot.span().start - 1, slot.span().end() - 1] {
            if self.options.on_error == OnError::Log && changed.contains(&border) {
                // SAFETY: the byte has just been read, and no block ever covers it.
                unsafe { bytes::store(border, 0_u8) };
            }
        }
        fault
    }
}
