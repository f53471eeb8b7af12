//! Allocate, free and resize, for any request.

use core::ptr::NonNull;

use super::held::{fits_in_place, resize_in_place};
use super::large::Purpose;
use super::owner::Owner;
use super::pools::Supply;
use super::{Claim, Heap, Request};
use crate::cache::{Cache, Chores, Local};
use crate::diagnose::{Block, Fault, FaultKind};
use crate::slot::{State, Word, WordCell};
use crate::sys;

/// No address space is this large, and sums of smaller sizes cannot overflow.
const ABSURD: usize = 1 << 47;

impl Heap {
    /// `None` when memory is exhausted.
    #[inline]
    pub fn allocate(&self, cache: &mut Cache, request: Request) -> Option<NonNull<u8>> {
        self.allocate_for(cache, request, Purpose::Ordinary)
    }

    fn allocate_for(
        &self,
        cache: &mut Cache,
        request: Request,
        purpose: Purpose,
    ) -> Option<NonNull<u8>> {
        (request.size < ABSURD && request.align() < ABSURD).then_some(())?;
        let chores = self.begin(cache, |local| local.allocations.tick(&mut local.random));
        if chores.sample
            && request.size != 0
            && let Some(block) = self.allocate_large(&mut cache.local, request, Purpose::Sample)
        {
            return Some(block);
        }
        let class = self.class_of(request);
        let attempt = |cache: &mut Cache, supply| match class {
            Some(class) => self.allocate_small(cache, class, request, chores, supply),
            None => self.allocate_large(&mut cache.local, request, purpose),
        };
        attempt(cache, Supply::Full).or_else(|| {
            self.reclaim(cache, request.size)?;
            attempt(cache, Supply::Whatever)
        })
    }

    /// # Safety
    /// If `address` is a live block, the caller gives it up.
    #[inline]
    pub unsafe fn free(&self, cache: &mut Cache, address: usize, claim: Claim) {
        let chores = self.begin(cache, |local| local.frees.tick(&mut local.random));
        match self.owner(address) {
            Owner::Nobody => cache.local.record(foreign(address)),
            Owner::Bag(bag) => {
                if let Some(held) = self.hold_small(&mut cache.local, bag, address, claim) {
                    self.free_small(cache, held, chores);
                }
            }
            Owner::Large(large) => {
                if let Some(held) = self.hold_large(&mut cache.local, large, address, claim) {
                    self.free_large(&mut cache.local, held);
                }
            }
        }
    }

    /// A block that moves stays in its partition. On `None`, the block is as it was.
    ///
    /// # Safety
    /// If `address` is a live block and this succeeds, the caller gives it up.
    pub unsafe fn resize(
        &self,
        cache: &mut Cache,
        address: usize,
        claim: Claim,
        request: Request,
    ) -> Option<NonNull<u8>> {
        let chores = self.begin(cache, |local| local.frees.tick(&mut local.random));
        match self.owner(address) {
            Owner::Nobody => {
                cache.local.record(foreign(address));
                None
            }
            Owner::Bag(bag) => {
                let held = self.hold_small(&mut cache.local, bag, address, claim)?;
                if held.word.state() != State::Damaged && fits_in_place(held, request.size) {
                    // SAFETY: the block is held, and the new size fits.
                    return Some(unsafe { resize_in_place(self.checks, held, request.size) });
                }
                let moved = self.copy(cache, held.block(), bag.key.partition, request);
                match moved {
                    Some(_) => self.free_small(cache, held, chores),
                    None => held.slot.word().publish(held.word),
                }
                moved
            }
            Owner::Large(large) => {
                let mut held = self.hold_large(&mut cache.local, large, address, claim)?;
                if request.size < ABSURD
                    && let Some(block) = self.resize_large(&mut cache.local, &mut held, request)
                {
                    return Some(block);
                }
                let moved = self.copy(cache, large.block(), held.partition(), request);
                match moved {
                    Some(_) => self.free_large(&mut cache.local, held),
                    None => held.restore(),
                }
                moved
            }
        }
    }

    /// A new block with the contents of `old`, which the caller holds.
    fn copy(
        &self,
        cache: &mut Cache,
        old: Block,
        partition: u32,
        request: Request,
    ) -> Option<NonNull<u8>> {
        let purpose = match request.size > old.size {
            true => Purpose::Growth,
            false => Purpose::Ordinary,
        };
        let new = self.allocate_for(
            cache,
            Request {
                partition,
                ..request
            },
            purpose,
        )?;
        let kept = old.size.min(request.size);
        // SAFETY: both blocks are ours, distinct, and at least that long.
        unsafe { sys::copy(old.start as *const u8, new.as_ptr(), kept) };
        Some(new)
    }

    /// Counts a call, and does the chores that do not depend on its block.
    #[inline(always)]
    fn begin(&self, cache: &mut Cache, tick: impl FnOnce(&mut Local) -> Chores) -> Chores {
        let chores = tick(&mut cache.local);
        if chores.patrol {
            self.patrol(&mut cache.local);
        }
        chores
    }

    /// Makes `cell` `Busy`, if it stands for a block in use at `address` that is as claimed.
    /// Returns what it was.
    #[inline(always)]
    pub(super) fn hold(
        &self,
        cell: &WordCell,
        block_of: impl Fn(Word) -> Block,
        address: usize,
        claim: Claim,
    ) -> Result<Word, Fault> {
        loop {
            let word = cell.load();
            let block = block_of(word);
            if !word.is_in_use() || block.start != address {
                return Err(misuse(word, block, address));
            }
            if let Some(fault) = claim.objection(block, word.state(), self.options.strict_delete) {
                return Err(fault);
            }
            if word.is_pinned() {
                self.wait_for_inspector();
            } else if cell.claim(word) {
                return Ok(word);
            }
        }
    }
}

pub(super) fn foreign(address: usize) -> Fault {
    Fault::new(FaultKind::InvalidFree, address, None)
}

/// The fault in freeing `address`, which is not the start of a block in use.
#[cold]
fn misuse(word: Word, block: Block, address: usize) -> Fault {
    let known = word.has_block().then_some(block);
    match known {
        Some(block) if block.start == address => Fault::new(FaultKind::DoubleFree, address, known),
        _ => Fault::new(FaultKind::InvalidFree, address, known),
    }
}
