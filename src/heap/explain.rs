//! What an access outside every live block means.

use core::ptr;

use super::Heap;
use super::owner::Owner;
use crate::diagnose::{Block, Fault, FaultKind};
use crate::slot::{Bag, State, Word};
use crate::sys::pages::{self, Access, Span, round_down};

impl Heap {
    /// The fault in touching `address`, which lies in no live block. `None` if it cannot be told.
    pub fn explain(&self, address: usize) -> Option<Fault> {
        let _unlocked = self.unlock();
        let nearest = match self.owner(address) {
            Owner::Nobody => return None,
            Owner::Bag(bag) => nearest_block(bag, address),
            Owner::Large(large) => Some((large.word.load(), large.block())),
        };
        let nearest = nearest.filter(|&(word, _)| word != Word::FRESH);
        let kind = match nearest {
            Some((word, _)) if word.state() == State::Busy => return None,
            Some((word, _)) if !word.is_in_use() => FaultKind::UseAfterFree,
            Some((_, block)) if address < block.start => FaultKind::Underflow,
            _ => FaultKind::Overflow,
        };
        Some(Fault::new(kind, address, nearest.map(|(_, block)| block)))
    }

    /// The fault behind a `SIGSEGV`. `None` also for a live block's page, which the program must
    /// have protected itself.
    pub fn explain_trap(&self, address: usize) -> Option<Fault> {
        self.explain(address).filter(|fault| {
            let is_freed = fault.kind == FaultKind::UseAfterFree;
            is_freed
                || !fault
                    .block
                    .is_some_and(|block| self.shares_page(block, address))
        })
    }

    fn shares_page(&self, block: Block, address: usize) -> bool {
        let pages = block.pages(self.page);
        block.size > 0 && (pages.start..pages.end()).contains(&address)
    }

    /// Lets a trapped access go on, to a page of zeroes in an extent that is never used again.
    /// `None` in a bag, whose guards protect many blocks.
    pub fn tolerate_trap(&self, address: usize) -> Option<()> {
        let _unlocked = self.unlock();
        let Owner::Large(large) = self.owner(address) else {
            return None;
        };
        let _inspector = self.shared.inspection.lock();
        let word = large.word.load();
        if word.state() == State::Busy || !large.word.pin(word) {
            // The extent is changing hands. The access will be tried again.
            return Some(());
        }
        let still_a_fault = matches!(self.owner(address), Owner::Large(now) if ptr::eq(now, large))
            && !(word.is_in_use() && self.shares_page(large.block(), address));
        let (start, len) = (round_down(address, self.page), self.page);
        // SAFETY: the page belongs to the pinned extent, and holds no part of a live block.
        let opened = still_a_fault
            .then(|| unsafe { pages::replace(Span { start, len }, Access::ReadWrite) });
        let next = match word.is_in_use() {
            true => State::Damaged,
            false => State::Retired,
        };
        large
            .word
            .unpin(word, opened.map_or(word, |_| word.with(next)));
        opened.unwrap_or(Ok(())).ok()
    }
}

/// The freed block that held `address`, or else the nearest live one.
fn nearest_block(bag: &'static Bag, address: usize) -> Option<(Word, Block)> {
    let blocks = bag.all_slots().map(|slot| {
        let word = slot.word().load();
        (word, slot.block(word))
    });
    let holds = |block: Block| (block.start..block.end()).contains(&address);
    blocks
        .filter(|&(word, block)| word.is_in_use() || holds(block))
        .min_by_key(|&(_, block)| match address < block.start {
            true => block.start - address,
            false => address.saturating_sub(block.end()),
        })
}
