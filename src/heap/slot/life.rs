//! The life of a slot, as values that can only be moved.
//!
//! ```text
//! ledger -> Vacant -> Ready -> (the program's block) -> Live -> Vacant -> ledger
//! ```
//!
//! Each step makes its own checks, so no path can skip one. Whoever has one of these values has the
//! slot, and its bag stays mapped meanwhile. Dropping one loses the slot for good.

use core::num::NonZeroUsize;
use core::ptr::NonNull;

use super::{Bag, Checks, Depth, Family, PoolKey, Slot, State, Word, bytes};
use crate::heap::class::{ALIGN, MAX_SMALL, SizeClass, margins};
use crate::heap::crypto::Tag;
use crate::heap::ledger::Loan;
use crate::heap::space::Stack;
use crate::heap::{Block, Claim, Fault, Request};
use crate::sys;
use crate::sys::pages::{self, Span};

/// Who has a slot.
#[derive(Clone, Copy)]
pub(crate) enum Custody {
    Ledger,
    /// It is lent and vacant.
    Pool(Word),
    Program(Word),
}

/// Is told of each change of hands, before anything is written to the slot.
pub(crate) trait Witness {
    fn observe(&self, slot: Slot, key: PoolKey, from: Custody, to: Custody);

    /// It will soon be told of `slot`.
    #[inline(always)]
    fn foresee(&self, _slot: Slot) {}
}

impl Witness for () {
    #[inline(always)]
    fn observe(&self, _: Slot, _: PoolKey, _: Custody, _: Custody) {}
}

/// A slot that the ledger has lent, and that has no block.
#[repr(transparent)]
pub(crate) struct Vacant(NonZeroUsize);

impl Vacant {
    /// # Safety
    /// `bag` has a slot `index`, which is lent, and which nobody else has.
    #[inline(always)]
    pub unsafe fn new(bag: &'static Bag, index: usize) -> Self {
        // SAFETY: the bag's address is not zero, and is below 2^48.
        Self(unsafe { NonZeroUsize::new_unchecked(((bag as *const Bag as usize) << 16) | index) })
    }

    #[inline(always)]
    pub fn bag(&self) -> &'static Bag {
        // SAFETY: the value was made from a bag, and bags last as long as the heap.
        unsafe { &*((self.0.get() >> 16) as *const Bag) }
    }

    #[inline(always)]
    fn index(&self) -> usize {
        self.0.get() & 0xffff
    }

    #[inline(always)]
    pub fn slot(&self) -> Slot {
        // SAFETY: the value was made from one of the bag's slots.
        unsafe { self.bag().slot_unchecked(self.index()) }
    }

    /// As `slot`, for many slots that are all of `class`.
    #[inline(always)]
    pub fn slots_of(class: SizeClass) -> impl Fn(&Self) -> Slot + Copy {
        let span_of = class.slots();
        move |vacant| {
            let (bag, index) = (vacant.bag(), vacant.index());
            let span = span_of(bag.start(), index);
            Slot { bag, index, span }
        }
    }

    #[inline(always)]
    pub fn into_loan(self) -> Loan {
        Loan {
            bag: self.bag().enrolment().bag,
            index: self.index() as u32,
        }
    }
}

/// A slot that has been drawn, with the address and the canary of its next block.
pub(crate) struct Ready {
    vacant: Vacant,
    address: usize,
    canary: u64,
    offset: u32,
    slot_size: u32,
}

impl Ready {
    /// Gets slots of `class` ready, each for a block at the `offset` chosen for it.
    #[inline(always)]
    pub fn prepare(
        list: &mut Stack<Self>,
        slots: impl Iterator<Item = Vacant>,
        (class, checks): (SizeClass, Checks),
        mut offset: impl FnMut(Span) -> usize,
    ) {
        let slot_of = Vacant::slots_of(class);
        list.extend(slots.map(
            #[inline(always)]
            |vacant| {
                let slot = slot_of(&vacant);
                let offset = offset(slot.span);
                let address = slot.span.start + offset;
                Self {
                    vacant,
                    address,
                    canary: checks.canary(address),
                    offset: offset as u32,
                    slot_size: slot.span.len as u32,
                }
            },
        ));
    }

    pub fn into_vacant(self) -> Vacant {
        self.vacant
    }

    #[inline(always)]
    pub fn vacant(&self) -> &Vacant {
        &self.vacant
    }

    #[inline(always)]
    pub fn slot(&self) -> Slot {
        let (start, len) = (self.address - self.offset as usize, self.slot_size as usize);
        Slot {
            bag: self.vacant.bag(),
            index: self.vacant.index(),
            span: Span { start, len },
        }
    }

    /// Verifies the last slot of `list`, and puts a block in it. `None`, with nothing changed, if
    /// there is none, or if it is damaged, retired or being inspected.
    ///
    /// # Safety
    /// The slots are of the pool `key`, whose `checks` these are. The block fits at its address.
    #[inline(always)]
    pub unsafe fn hand_out(
        list: &mut Stack<Self>,
        key: PoolKey,
        checks: Checks,
        request: Request,
        witness: &impl Witness,
    ) -> Option<NonNull<u8>> {
        let ready = list.last()?;
        let slot = ready.slot();
        let (start, size, canary) = (ready.address, request.size, ready.canary);
        let (block, word) = (Block { start, size }, slot.word().load());
        let mark = checks.mark_in(slot, word);
        // Reading an unused big slot would cost a page fault for each page.
        let must_verify = !checks.big || word.has_block() || request.zeroed;
        if checks.big && checks.wipe && must_verify && word.state() == State::Fresh {
            pages::populate_for_reading(slot.span.outer_pages(4096));
        }
        // SAFETY: the slot is lent to the list, and is written only once it is `Busy`.
        unsafe {
            if !word.is_vacant()
                || (must_verify && !checks.vacancy_is_intact(slot, mark, Depth::Whole))
            {
                return None;
            }
            if !checks.heeds_pins {
                slot.word().seize();
            } else if !slot.word().claim(word.unpinned()) {
                return None;
            }
            list.pop().unwrap_unchecked();
            // One at a time, so that the loads overlap the program's own work.
            if let Some(next) = list.last() {
                next.slot().prefetch();
                witness.foresee(next.slot());
            }
            let live = Word::new(State::Live(request.family), start - slot.span.start, size);
            witness.observe(slot, key, Custody::Pool(word), Custody::Program(live));
            if let Some(mark) = mark {
                mark.remove();
            }
            if request.zeroed && !checks.wipe {
                bytes::wipe_used_pages(block.span());
            }
            checks.arm(slot, block, canary);
            slot.word().publish(live);
            Some(NonNull::new_unchecked(start as *mut u8))
        }
    }
}

/// A block that has been taken from the program. Its slot is `Busy`.
#[must_use]
pub(crate) struct Live<'a> {
    checks: Checks<'a>,
    slot: Slot,
    /// What the slot was, or `Damaged` if it was found so.
    word: Word,
    tag: Tag,
}

impl<'a> Live<'a> {
    /// Takes the block at `address` if it is as claimed and undamaged. Otherwise changes nothing.
    ///
    /// # Safety
    /// `checks` are the slot's. If this succeeds, the program does not use the block meanwhile.
    #[inline(always)]
    pub unsafe fn take_if_sound(
        checks: Checks<'a>,
        slot: Slot,
        address: usize,
        claim: Claim,
    ) -> Option<Self> {
        let word = slot.word().load();
        let (start, size) = (address, word.size());
        let is_as_claimed = word.is(State::Live(claim.family)) && claim.agrees_with(size);
        // The swap holds up all that follows it, so it comes before the slow part.
        if !is_as_claimed || slot.block(word).start != address || !slot.word().claim(word) {
            return None;
        }
        let tag = checks.tag(address);
        // SAFETY: a live slot is accessible.
        if !unsafe { checks.surroundings_are_intact(slot, Block { start, size }, tag) } {
            slot.word().publish(word);
            return None;
        }
        Some(Self {
            checks,
            slot,
            word,
            tag,
        })
    }

    /// Takes a block whose slot was `word`, and tells `damaged` of any damage that is new.
    ///
    /// # Safety
    /// As for `take_if_sound`, and this thread has made the slot `Busy`.
    #[inline(always)]
    pub unsafe fn take(
        checks: Checks<'a>,
        slot: Slot,
        mut word: Word,
        damaged: impl FnOnce(Fault),
    ) -> Self {
        let block = slot.block(word);
        let tag = checks.tag(block.start);
        // SAFETY: a live slot is accessible.
        unsafe {
            if word.state() != State::Damaged && !checks.surroundings_are_intact(slot, block, tag) {
                checks
                    .examine_room(block, checks.room(slot, block))
                    .map(damaged);
                word = word.with(State::Damaged);
            }
        }
        Self {
            checks,
            slot,
            word,
            tag,
        }
    }

    #[inline(always)]
    pub fn block(&self) -> Block {
        self.slot.block(self.word)
    }

    #[inline(always)]
    pub fn slot(&self) -> Slot {
        self.slot
    }

    #[inline(always)]
    pub fn is_damaged(&self) -> bool {
        self.word.state() == State::Damaged
    }

    /// Gives the block back to the program, as it was.
    #[inline(always)]
    pub fn restore(self) {
        self.slot.word().publish(self.word);
    }

    /// Whether a block of `size` can lie where this one does, and would use enough of its slot.
    #[inline(always)]
    pub fn fits(&self, size: usize) -> bool {
        let (word, len) = (self.word, self.slot.span.len);
        (1..=MAX_SMALL).contains(&size)
            && word.offset() + size + margins(len).1 <= len
            && 2 * (size + 2 * ALIGN) >= len
            && word.size() > 0
            && !self.is_damaged()
    }

    /// Resizes the block where it is, if it `fits`.
    #[inline(always)]
    pub fn resize(self, size: usize, witness: &impl Witness) -> Result<NonNull<u8>, Self> {
        let (slot, word, old) = (self.slot, self.word, self.block());
        if !self.fits(size) {
            return Err(self);
        }
        let resized = Word::new(State::Live(Family::Malloc), word.offset(), size);
        witness.observe(
            slot,
            slot.bag.key,
            Custody::Program(word),
            Custody::Program(resized),
        );
        // SAFETY: the slot is `Busy`, holds both footprints, and does not lie at zero.
        unsafe {
            self.checks.disarm(old, size);
            self.checks
                .arm(slot, Block { size, ..old }, Checks::canary_from(self.tag));
            slot.word().publish(resized);
            Ok(NonNull::new_unchecked(old.start as *mut u8))
        }
    }

    /// # Safety
    /// `to` is another block, of `size` bytes.
    #[inline(always)]
    pub unsafe fn copy_to(&self, to: NonNull<u8>, size: usize) {
        let (start, len) = (self.block().start, size.min(self.word.size()));
        // SAFETY: both blocks are at least that long.
        unsafe {
            match self.checks.big {
                true => bytes::copy_used_pages(Span { start, len }, to.addr().get()),
                false => sys::copy(start as *const u8, to.as_ptr(), len),
            }
        }
    }

    /// Erases a block that is not damaged, and marks its slot.
    #[inline(always)]
    pub fn take_back(self, witness: &impl Witness) -> Vacant {
        let mark = self.checks.mark_of(self.slot, self.block(), || self.tag);
        self.end(
            State::Free,
            witness,
            #[inline(always)]
            || {
                if let Some(mark) = mark {
                    // SAFETY: the slot is `Busy`.
                    unsafe { mark.write() }
                }
            },
        )
    }

    /// As `take_back`, but gives the slot's pages to the kernel.
    pub fn take_back_and_release(self, page: usize, witness: &impl Witness) -> Vacant {
        let inner = self.slot.span.inner_pages(page);
        self.end(State::Fresh, witness, || {
            // SAFETY: the pages are the slot's alone.
            _ = unsafe { pages::advise(inner, pages::Advice::Discard) }
        })
    }

    #[inline(always)]
    fn end(self, state: State, witness: &impl Witness, once_erased: impl FnOnce()) -> Vacant {
        let (slot, word) = (self.slot, self.word);
        witness.observe(
            slot,
            slot.bag.key,
            Custody::Program(word),
            Custody::Pool(word),
        );
        // SAFETY: the slot is `Busy`, and it stays lent and ours.
        unsafe {
            self.checks.erase(self.block());
            once_erased();
            slot.word().publish(word.with(state));
            Vacant::new(slot.bag, slot.index)
        }
    }

    /// Erases a damaged block and nothing around it, where there may be damage still to report.
    /// The slot is never used again.
    #[cold]
    pub fn retire(self) {
        if self.checks.wipe {
            // SAFETY: the bytes are the block's.
            unsafe { bytes::wipe_used_pages(self.block().span()) };
        }
        self.abandon();
    }

    /// Ends the block without touching its slot, which is never used again.
    pub fn abandon(self) {
        self.slot.word().publish(self.word.with(State::Retired));
    }
}
