//! Blocks that live in a slot.

use core::ptr::NonNull;

use super::calls::foreign;
use super::held::{Held, hand_out};
use super::pools::Supply;
use super::{Claim, Heap, Request};
use crate::cache::{Cache, Chores, Local};
use crate::crypto::Random;
use crate::diagnose::FaultKind;
use crate::ledger::{ALIGN, Classes, MAX_OFFSET, MAX_SMALL, SizeClass};
use crate::server::Custody;
use crate::settings::Sites;
use crate::slot::{Bag, Checks, Depth, PoolKey, Slot, State, Ticket, Word};
use crate::sys::pages::{self, round_up};

/// glibc maps blocks of this size, so a program may free one whose pages it has protected.
const MAPPED_BY_GLIBC: usize = 128 << 10;

impl Heap {
    /// `None` for a large block.
    #[inline]
    pub(super) fn class_of(&self, request: Request) -> Option<SizeClass> {
        let (size, align) = (request.size, request.align());
        if align == ALIGN {
            if let Some(fit) = self.classes.fit(size) {
                return Some(fit.class);
            } else if size == 0 {
                return Some(SizeClass::EMPTY);
            }
        }
        let slack = align - ALIGN;
        let protectable = align >= self.page && size + align >= MAPPED_BY_GLIBC;
        (size <= MAX_SMALL && slack <= MAX_OFFSET && !protectable).then_some(())?;
        self.classes.of_footprint(self.footprint(request) + slack)
    }

    /// A page-aligned block has its last page to itself, since a program may protect it.
    #[inline]
    fn footprint(&self, request: Request) -> usize {
        Classes::footprint(match request.align() >= self.page {
            true => round_up(request.size, self.page),
            false => request.size,
        })
    }

    #[inline]
    pub(super) fn allocate_small(
        &self,
        cache: &mut Cache,
        class: SizeClass,
        request: Request,
        chores: Chores,
        supply: Supply,
    ) -> Option<NonNull<u8>> {
        let partition = request.partition;
        loop {
            let key = PoolKey { class, partition };
            let slot = self.draw(cache, key, supply)?;
            let seal = self
                .seals()
                .map(|seals| seals.of_drawn(slot, slot.word().load(), key));
            let local = &mut cache.local;
            let Some(word) = self.occupy(slot) else {
                continue;
            };
            if !slot.bag.has_bytes() {
                let word = Word::new(State::Live(request.family), 0, 0);
                seal.inspect(|seal| seal.set(Custody::Program(word)));
                slot.word().publish(word);
                return NonNull::new(slot.start as *mut u8);
            }
            if slot.is_big() && word.state() == State::Fresh && self.checks.must_be_zero(word) {
                pages::populate(slot.span().outer_pages(self.page));
            }
            let mark = self.checks.mark(slot, word, slot.is_big());
            if !self.verify_vacancy(local, slot, word, mark) {
                continue;
            }
            if chores.neighbours {
                self.inspect_neighbours(local, slot.ticket());
            }
            let offset = self.choose_offset(slot, word, request, &mut local.random);
            // SAFETY: the slot is `Busy` and verified, and the offset leaves room for the block.
            unsafe {
                Checks::unmark(mark);
                return Some(hand_out(self.checks, slot, seal, word, offset, request));
            }
        }
    }

    /// Makes `Busy` a slot that no other thread can draw, and returns what it was. `None` if it is
    /// retired.
    #[inline]
    pub(super) fn occupy(&self, slot: Slot) -> Option<Word> {
        if slot.is_big() {
            // The program may protect the pages of a big slot, so the inspector must be gone.
            return self.claim_vacant(slot.word());
        }
        let word = slot.word().load();
        word.is_vacant().then(|| slot.word().seize())?;
        Some(word)
    }

    /// Checks a free slot that no other thread can draw. A damaged one is retired.
    #[inline(always)]
    pub(super) fn verify_vacancy(
        &self,
        local: &mut Local,
        slot: Slot,
        word: Word,
        mark: Option<(usize, u64)>,
    ) -> bool {
        // SAFETY: a slot that can be lent is accessible.
        unsafe {
            let intact = self
                .checks
                .vacancy_is_intact(slot, word, mark, Depth::Whole);
            if !intact {
                local.record(self.mend_borders(slot, self.checks.describe_vacancy(slot, word)));
                slot.word().publish(word.with(State::Retired));
            }
            intact
        }
    }

    #[inline]
    fn choose_offset(
        &self,
        slot: Slot,
        word: Word,
        request: Request,
        random: &mut Random,
    ) -> usize {
        let first = slot.start.wrapping_neg() & (request.align() - 1);
        let room = match self.options.sites {
            Sites::Exact if request.align() > ALIGN => return first,
            Sites::Exact => return self.lifelong_offset(self.checks, slot, word),
            _ => (slot.span().len - self.footprint(request)).min(self.classes.offset_limit()),
        };
        let choices = (room.saturating_sub(first) >> request.align().trailing_zeros()) + 1;
        first + random.below(choices) * request.align()
    }

    /// The offset of every block in `slot` under `sites=exact`, so that their fields line up.
    #[inline(always)]
    pub(super) fn lifelong_offset(&self, checks: Checks, slot: Slot, word: Word) -> usize {
        let room = self.classes.common_room(slot.bag.key.class);
        match word.offset() {
            _ if room == 0 => 0,
            last if word.has_block() && last <= room => last,
            _ => lifelong_place(checks, slot.start, room / ALIGN + 1) * ALIGN,
        }
    }

    /// One of `choices` places in the extent at `start`.
    pub(super) fn choose_place(&self, start: usize, choices: usize, random: &mut Random) -> usize {
        match self.options.sites {
            Sites::Exact => lifelong_place(self.checks, start, choices),
            _ => random.below_wide(choices),
        }
    }

    /// Takes the block at `address` from the program, and checks its edges.
    #[inline]
    pub(super) fn hold_small(
        &self,
        local: &mut Local,
        bag: &'static Bag,
        address: usize,
        claim: Claim,
    ) -> Option<Held> {
        let Some(slot) = bag.slot_at(address) else {
            local.record(foreign(address));
            return None;
        };
        let mut word = match self.hold(slot.word(), |word| slot.block(word), address, claim) {
            Ok(word) => word,
            Err(mut fault) => {
                if fault.block.is_none() && bag.is_forgetful() {
                    fault.kind = FaultKind::DoubleFree;
                }
                local.record(fault);
                return None;
            }
        };
        let seal = self.seals().map(|seals| seals.of_live(slot, word));
        let block = slot.block(word);
        let tag = self.checks.tag(block);
        // SAFETY: a slot that has bytes and has been live is accessible, as is the byte before it.
        unsafe {
            if bag.has_bytes() && !self.checks.edges_are_intact(block, tag) {
                let fault = self.checks.examine_edges(block, slot.with_byte_before());
                if let Some(fault) = fault.filter(|_| word.state() != State::Damaged) {
                    local.record(self.mend_borders(slot, fault));
                }
                word = word.with(State::Damaged);
            }
        }
        Some(Held {
            slot,
            word,
            tag,
            seal,
        })
    }

    #[inline]
    pub(super) fn free_small(&self, cache: &mut Cache, held: Held, chores: Chores) {
        let slot = held.slot;
        if held.word.state() == State::Damaged {
            // SAFETY: the block is held.
            unsafe { self.checks.erase_contents(held.block()) };
            return held.end_block(State::Retired);
        }
        if slot.bag.has_bytes() {
            // SAFETY: just checked.
            unsafe { held.vacate(self.checks, slot.is_big()) };
            if chores.neighbours {
                self.inspect_neighbours(&mut cache.local, slot.ticket());
            }
        } else {
            held.end_block(State::Free);
        }
        match slot.bag.key.partition {
            0 => self.queue(cache, slot),
            _ => {
                let (class, big) = (slot.bag.key.class, slot.is_big());
                if let Some(leaving) = cache
                    .lobbies
                    .exchange(class, slot.ticket(), big, self.arena)
                {
                    self.leave_lobby(cache, leaving);
                }
            }
        }
    }

    #[inline(never)]
    pub(super) fn leave_lobby(&self, cache: &mut Cache, ticket: Ticket) {
        let slot = ticket.slot();
        let word = slot.word().load();
        let mark = self.checks.mark(slot, word, slot.is_big());
        if word.is_vacant()
            && (!slot.bag.has_bytes() || self.verify_vacancy(&mut cache.local, slot, word, mark))
        {
            self.queue(cache, slot);
        }
    }
}

/// A secret choice among `choices`, which is always the same for one `start`.
#[inline(always)]
fn lifelong_place(checks: Checks, start: usize, choices: usize) -> usize {
    let [secret, _] = checks.mac().tag(start, usize::MAX);
    ((u128::from(secret) * choices as u128) >> 64) as usize
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;
    use crate::settings::Options;

    #[test]
    fn freeing_a_damaged_block_does_not_hide_an_underflow_of_the_next() {
        let options = Options::new().neighbour_interval(0).patrol_interval(0);
        let heap = Heap::create(&options, [0; 32]).unwrap();
        let cache = heap.take_cache().unwrap();
        let allocate = |_| heap.allocate(cache, Request::new(7)).unwrap().addr().get();
        let blocks: Vec<_> = (0..200).map(allocate).collect();
        let has_next = |block: &&usize| blocks.contains(&(**block + ALIGN));
        let first = *blocks.iter().find(has_next).unwrap();
        // SAFETY: every access stays in the first slot, which stays mapped once it is retired.
        unsafe {
            (first as *mut u8).write_bytes(1, 8);
            assert_eq!(heap.faults().count(), 1);
            *((first + ALIGN - 1) as *mut u8) = 1;
            heap.free(cache, first, Claim::MALLOC);
            assert_eq!(*(first as *const [u8; 7]), [0; 7]);
            heap.free(cache, first + ALIGN, Claim::MALLOC);
        }
        let fault = cache.local.take_fault().unwrap();
        assert_eq!(fault.kind, FaultKind::Underflow);
    }
}
