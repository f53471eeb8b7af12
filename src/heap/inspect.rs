//! Looking for damage in blocks that other threads may be using: neighbours, and the whole heap.
//!
//! A small slot is first read with no lock, and is pinned and read again only if it looks wrong. A
//! big one is always pinned first, since its next owner may protect its pages.

use super::Heap;
use crate::cache::Local;
use crate::diagnose::Fault;
use crate::ledger::BIG_SLOT;
use crate::settings::OnError;
use crate::slot::{Checks, Depth, Slot, State, Ticket, Word, WordCell, bytes};

/// One step of the patrol checks this many small slots, or as much memory in larger ones.
const PATROL_STEP: usize = 48;

/// The next thing to inspect. After the last shard's bags come the large blocks.
#[derive(Clone, Copy, Default)]
pub(super) struct Patrol {
    shard: usize,
    record: usize,
    slot: usize,
}

/// What one move of the patrol came to.
enum Step {
    Read { cost: usize },
    Found(Fault),
    Finished,
}

impl Heap {
    #[cold]
    pub(super) fn wait_for_inspector(&self) {
        drop(self.shared.inspection.lock());
    }

    /// Makes `cell` `Busy` once no inspector has it, and returns what it was, if that is vacant.
    #[inline]
    pub(super) fn claim_vacant(&self, cell: &WordCell) -> Option<Word> {
        loop {
            let word = Some(cell.load()).filter(|word| word.is_vacant())?;
            if word.is_pinned() {
                self.wait_for_inspector();
            } else if cell.claim(word) {
                return Some(word);
            }
        }
    }

    /// The caller has the slot, which keeps its bag mapped.
    #[inline(never)]
    pub(super) fn inspect_neighbours(&self, local: &mut Local, ticket: Ticket) {
        let slot = ticket.slot();
        let is_usual = self.has_routine_path() && self.options.wipe && !slot.is_big();
        // SAFETY: just checked. The usual case is compiled on its own, with no call and no loop.
        let is_sound = is_usual
            && unsafe {
                self.is_sound_beside(slot, -2)
                    && self.is_sound_beside(slot, -1)
                    && self.is_sound_beside(slot, 1)
                    && self.is_sound_beside(slot, 2)
            };
        if !is_sound {
            self.inspect_any_neighbours(local, ticket);
        }
    }

    /// # Safety
    /// The heap `has_routine_path` and wipes, and the slot is not big.
    #[inline(always)]
    unsafe fn is_sound_beside(&self, slot: Slot, distance: isize) -> bool {
        // SAFETY: the caller's promise.
        let checks = unsafe { self.usual_checks(true) };
        match slot.beside(distance) {
            Some(neighbour) => !self.is_suspect(checks, neighbour, false, Depth::Mark),
            None => true,
        }
    }

    #[inline(never)]
    fn inspect_any_neighbours(&self, local: &mut Local, ticket: Ticket) {
        let slot = ticket.slot();
        for neighbour in [-2, -1, 1, 2]
            .into_iter()
            .filter_map(|distance| slot.beside(distance))
        {
            if self.is_suspect(self.checks, neighbour, slot.is_big(), Depth::Mark) {
                let _inspector = self.shared.inspection.lock();
                if let Some(fault) = self.inspect_slot(neighbour, Depth::Mark) {
                    local.record(Fault {
                        found_in_passing: true,
                        ..fault
                    });
                }
            }
        }
    }

    /// Inspects a little more of the heap.
    #[inline(never)]
    pub(super) fn patrol(&self, local: &mut Local) {
        let mut patrol = self.shared.inspection.lock();
        if let Some(fault) = self.walk(&mut patrol, PATROL_STEP, Depth::Whole) {
            local.record(fault);
        }
    }

    /// Every fault in the heap. No lock is held between one and the next.
    pub fn faults(&self) -> impl Iterator<Item = Fault> {
        let mut place = Patrol::default();
        core::iter::from_fn(move || {
            let _unlocked = self.unlock();
            let _inspector = self.shared.inspection.lock();
            self.walk(&mut place, usize::MAX, Depth::Released)
        })
    }

    /// Goes on until a fault, the end of the heap, or `budget` small slots' worth have been read.
    fn walk(&self, place: &mut Patrol, mut budget: usize, depth: Depth) -> Option<Fault> {
        while budget > 0 {
            match self.step(place, budget, depth) {
                Step::Read { cost } => budget = budget.saturating_sub(cost),
                Step::Found(fault) => {
                    return Some(Fault {
                        found_in_passing: true,
                        ..fault
                    });
                }
                Step::Finished => break,
            }
        }
        None
    }

    #[inline(always)]
    fn step(&self, place: &mut Patrol, budget: usize, depth: Depth) -> Step {
        let outcome = |fault: Option<Fault>, cost| fault.map_or(Step::Read { cost }, Step::Found);
        let Some(shard) = self.shared.pools.shards.get(place.shard) else {
            let Some(large) = self.shared.large.records.get(place.record) else {
                *place = Patrol::default();
                return Step::Finished;
            };
            place.record += 1;
            return outcome(self.inspect_large(large, depth), 4);
        };
        let Some(bag) = shard.bags.get(place.record) else {
            (place.shard, place.record) = (place.shard + 1, 0);
            return Step::Read { cost: 1 };
        };
        if place.slot >= bag.slot_count() || !bag.is_mapped() || !bag.has_bytes() {
            (place.record, place.slot) = (place.record + 1, 0);
            return Step::Read { cost: 1 };
        }
        let (first, cost_each) = (place.slot, bag.slot_size().div_ceil(256));
        let mut rest = first..first + budget.min(bag.slot_count()).div_ceil(cost_each);
        let (checks, big) = (self.checks, bag.slot_size() >= BIG_SLOT);
        let mut slots = rest.by_ref().map_while(|index| bag.slot(index));
        let suspect = slots.find(|&slot| self.is_suspect(checks, slot, big, depth));
        place.slot = rest.start;
        let fault = suspect.and_then(|slot| self.inspect_slot(slot, depth));
        outcome(fault, (place.slot - first) * cost_each)
    }

    /// False if the slot is plainly intact, or has nothing to check. Takes no lock.
    #[inline(always)]
    fn is_suspect(&self, checks: Checks, slot: Slot, big: bool, depth: Depth) -> bool {
        let word = slot.word().load();
        // SAFETY: a small slot that has been lent is accessible while its bag is mapped.
        self.is_checkable(slot, word, big, depth)
            && (big || !unsafe { is_intact(checks, slot, word, false, depth) })
    }

    #[inline(always)]
    fn is_checkable(&self, slot: Slot, word: Word, big: bool, depth: Depth) -> bool {
        match word.state() {
            // Programs protect page-aligned blocks, and with them the canary's page.
            State::Live(_) => !big || slot.block(word).start & (self.page - 1) != 0,
            State::Free => true,
            State::Fresh => depth == Depth::Released && !slot.touches_guard(self.page),
            State::Busy | State::Retired | State::Damaged => false,
        }
    }

    /// The caller is the inspector.
    fn inspect_slot(&self, slot: Slot, depth: Depth) -> Option<Fault> {
        let word = slot.word().load();
        self.is_checkable(slot, word, slot.is_big(), depth)
            .then_some(())?;
        // SAFETY: a pinned slot stays accessible: only a small one can be seized for a new block.
        let fault = slot.word().examine(word, || unsafe {
            if is_intact(self.checks, slot, word, slot.is_big(), depth) {
                None
            } else if word.is_vacant() {
                Some(self.checks.describe_vacancy(slot, word))
            } else {
                self.checks
                    .examine_edges(slot.block(word), slot.with_byte_before())
            }
        });
        fault.map(|fault| self.mend_borders(slot, fault))
    }

    /// A slot's last byte is also the byte before the next one's block. If the program is to carry
    /// on, that byte is zeroed again, or its damage would be blamed on the other slot too.
    #[cold]
    pub(super) fn mend_borders(&self, slot: Slot, fault: Fault) -> Fault {
        let changed = fault.changed.clone().unwrap_or_default();
        for border in [slot.start - 1, slot.span().end() - 1] {
            if self.options.on_error == OnError::Log && changed.contains(&border) {
                // SAFETY: the byte has just been read, and no block ever covers it.
                unsafe { bytes::store(border, 0_u8) };
            }
        }
        fault
    }
}

/// # Safety
/// The slot `is_checkable`, and is accessible.
#[inline(always)]
unsafe fn is_intact(checks: Checks, slot: Slot, word: Word, big: bool, depth: Depth) -> bool {
    let block = slot.block(word);
    // SAFETY: the caller's promise.
    unsafe {
        match word.is_vacant() {
            true => {
                let word = if depth == Depth::Released {
                    slot.recall(word)
                } else {
                    word
                };
                checks.vacancy_is_intact(slot, word, checks.mark(slot, word, big), depth)
            }
            false => checks.edges_are_intact(block, checks.tag(block)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::heap::{Claim, Request, owner::Owner};
    use crate::settings::Options;

    /// Otherwise the slot's next owner could protect the pages that the inspector is reading.
    #[test]
    fn releasing_a_big_slot_respects_the_inspector() {
        let options = Options::new().quarantine(crate::settings::Quarantine::Off);
        let heap = Heap::create(&options.patrol_interval(0), [0; 32]).unwrap();
        let cache = heap.take_cache().unwrap();
        let address = heap
            .allocate(cache, Request::new(100_000))
            .unwrap()
            .addr()
            .get();
        // SAFETY: the block is not used again.
        unsafe { heap.free(cache, address, Claim::MALLOC) };
        let Owner::Bag(bag) = heap.owner(address) else {
            panic!("not in a bag");
        };
        let cell = bag.slot_at(address).unwrap().word();
        let (inspector, mut trimmer) = (heap.shared.inspection.lock(), None);
        cell.examine(cell.load(), || {
            let trimmer = trimmer.insert(thread::spawn(|| heap.trim(cache)));
            while !trimmer.is_finished() && !heap.shared.inspection.raw().is_awaited() {
                thread::yield_now();
            }
            assert!(cell.load().is_pinned());
            None::<Fault>
        });
        drop(inspector);
        trimmer.unwrap().join().unwrap();
        assert_eq!(cell.load().state(), State::Fresh);
    }
}
