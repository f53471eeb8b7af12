//! The steps that every path takes while it has a slot `Busy`.

use core::ptr::NonNull;

use super::{Claim, Request};
use crate::crypto::Tag;
use crate::diagnose::Block;
use crate::ledger::{ALIGN, Classes, MAX_SMALL};
use crate::server::{Custody, Seals, SlotSeal};
use crate::slot::{Checks, Family, Slot, State, Word, bytes};
use crate::sys::{self, pages::Span, prefetch};

/// A block whose slot this thread has made `Busy`.
#[derive(Clone, Copy)]
pub(super) struct Held {
    pub slot: Slot,
    /// What the slot was, or `Damaged` if its edges were found so.
    pub word: Word,
    pub tag: Tag,
    pub seal: Option<SlotSeal>,
}

impl Held {
    #[inline(always)]
    pub fn block(self) -> Block {
        self.slot.block(self.word)
    }

    /// Erases the block, and leaves the slot `Free`, but still the caller's. `big` tells which
    /// kind it is.
    ///
    /// # Safety
    /// The slot has bytes.
    #[inline(always)]
    pub unsafe fn vacate(self, checks: Checks, big: bool) {
        // SAFETY: the slot is held.
        unsafe { checks.erase(self.block(), self.tag, big) };
        self.end_block(State::Free);
    }

    #[inline(always)]
    pub fn end_block(self, state: State) {
        (self.seal).inspect(|seal| seal.set(Custody::Buffer(self.word)));
        self.slot.word().publish(self.word.with(state));
    }

    /// Copies the block to `new`, or if there is none, gives it back to the program.
    ///
    /// # Safety
    /// `new` is another block, of `size` bytes.
    #[inline(always)]
    pub unsafe fn copy_or_restore(
        self,
        new: Option<NonNull<u8>>,
        size: usize,
    ) -> Option<NonNull<u8>> {
        let old = self.block();
        match new {
            // SAFETY: both blocks are at least that long.
            Some(new) => unsafe {
                sys::copy(old.start as *const u8, new.as_ptr(), size.min(old.size))
            },
            None => self.slot.word().publish(self.word),
        }
        new
    }
}

/// Whether `size` bytes fit where the block is, and use enough of its slot to stay.
#[inline(always)]
pub(super) fn fits_in_place(held: Held, size: usize) -> bool {
    let slot_size = held.slot.span().len;
    (1..=MAX_SMALL).contains(&size)
        && held.slot.bag.has_bytes()
        && held.word.offset() + Classes::footprint(size) <= slot_size
        && 2 * (size + 2 * ALIGN) >= slot_size
}

/// Makes `slot` `Busy`, if it has a block at `address` that is as claimed and undamaged.
///
/// # Safety
/// If it succeeds, the caller gives the block up, or restores it.
#[inline(always)]
pub(super) unsafe fn try_hold(
    checks: Checks,
    slot: Slot,
    address: usize,
    claim: Claim,
    sealed: bool,
) -> Option<Held> {
    if sealed {
        prefetch(slot.seal().as_ptr() as usize);
    }
    let word = slot.word().load();
    let block = slot.block(word);
    let expected = word.is(State::Live(claim.family)) && block.start == address;
    (expected && claim.agrees_with(block.size)).then_some(())?;
    let tag = checks.tag(block);
    let seal = match sealed {
        true => Some(Seals(checks.mac()).of(slot)),
        false => None,
    };
    // A racing free may change the seal, so it is `calls` that judges a mismatch.
    let genuine = seal.is_none_or(|seal| seal.shows(Custody::Program(word)));
    // SAFETY: a slot that has been live is accessible.
    let sound = genuine && unsafe { checks.edges_are_intact(block, tag) };
    (sound && slot.word().claim(word)).then_some(Held {
        slot,
        word,
        tag,
        seal,
    })
}

/// Puts a block in `slot`, which was `word` and has no mark.
///
/// # Safety
/// This thread has made the slot `Busy`, and the block's footprint fits at `offset`.
#[inline(always)]
pub(super) unsafe fn hand_out(
    checks: Checks,
    slot: Slot,
    seal: Option<SlotSeal>,
    word: Word,
    offset: usize,
    request: Request,
) -> NonNull<u8> {
    let (start, size) = (slot.start + offset, request.size);
    // SAFETY: the footprint is inside the slot, which does not lie at zero.
    unsafe {
        if request.zeroed && !checks.leaves_zero(word) {
            let len = Classes::footprint(size);
            bytes::wipe(Span { start, len });
        }
        checks.arm(slot, Block { start, size });
        let word = Word::new(State::Live(request.family), offset, size);
        seal.inspect(|seal| seal.set(Custody::Program(word)));
        slot.word().publish(word);
        NonNull::new_unchecked(start as *mut u8)
    }
}

/// # Safety
/// The block is held, and `size` `fits_in_place`.
#[inline(always)]
pub(super) unsafe fn resize_in_place(checks: Checks, held: Held, size: usize) -> NonNull<u8> {
    let (slot, old) = (held.slot, held.block());
    // SAFETY: both footprints are inside the slot, which does not lie at zero.
    unsafe {
        checks.disarm(old, size);
        checks.arm(slot, Block { size, ..old });
        let word = Word::new(State::Live(Family::Malloc), held.word.offset(), size);
        held.seal.inspect(|seal| seal.set(Custody::Program(word)));
        slot.word().publish(word);
        NonNull::new_unchecked(old.start as *mut u8)
    }
}
