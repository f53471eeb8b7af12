//! The life of a slot, as values that can only be moved.
//!
//! ```text
//! its bag -> Vacant -> Ready -> (the program's block) -> Live -> Vacant -> its bag
//! ```
//!
//! Each step makes its own checks, so no path can skip one. Whoever has one of these values has the
//! slot, and its bag stays mapped meanwhile. Dropping one loses the slot for good.

use core::num::NonZeroUsize;
use core::ptr::{self, NonNull};

use super::bag::Place;
use super::state::StateCell;
use super::{Checks, Depth, Family, History, PoolKey, Slot, State, bytes};
use crate::heap::class::{ALIGN, MAX_SMALL, SizeClass, margins};
use crate::heap::crypto::Tag;
use crate::heap::space::{AddressMap, Stack};
use crate::heap::{Block, Expected, Fault, Request};
use crate::sys::pages::{self, Span};
use crate::sys::{self, prefetch};

/// From this size up, one call maps a slot's untouched pages for less than their faults cost.
const WORTH_POPULATING: usize = 16 << 10;

/// What a slot holds, as far as a witness cares.
#[derive(Clone, Copy)]
pub(crate) enum Tenancy {
    /// With its last block, if it had one.
    Vacant(Option<Block>),
    Live(Block),
}

/// Is told of each change of a slot's tenancy, before anything is written to the slot.
pub(crate) trait Witness {
    fn observe(&self, slot: Slot, key: PoolKey, from: Tenancy, to: Tenancy);

    /// It will soon be told of `slot`.
    fn foresee(&self, _slot: Slot) {}
}

impl Witness for () {
    fn observe(&self, _: Slot, _: PoolKey, _: Tenancy, _: Tenancy) {}
}

/// A slot that has left its bag, and has no block. It is only the slot's address.
#[repr(transparent)]
pub(crate) struct Vacant(NonZeroUsize);

impl Vacant {
    /// # Safety
    /// The slot is pooled, and nobody else has it.
    pub unsafe fn new(slot: Slot) -> Self {
        // SAFETY: no bag lies at zero.
        Self(unsafe { NonZeroUsize::new_unchecked(slot.start) })
    }

    /// # Safety
    /// The slot is in its bag, and the caller has the lock of its bin.
    #[inline(always)]
    pub unsafe fn from_bag(slot: Slot) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            slot.state.publish(slot.state.load().moved());
            Self::new(slot)
        }
    }

    pub fn address(&self) -> usize {
        self.0.get()
    }

    pub fn addresses(all: &[Self]) -> &[usize] {
        // SAFETY: each is only a number.
        unsafe { &*(ptr::from_ref(all) as *const [usize]) }
    }

    #[inline(always)]
    pub fn slot(&self, map: AddressMap) -> Slot {
        // SAFETY: the slot's bag is mapped, so its entry names it and its class.
        unsafe {
            let entry = map.get_known(self.address());
            Slot::at(entry, entry.class(), self.address())
        }
    }

    #[inline(always)]
    pub fn slot_if_of(&self, map: AddressMap, class: SizeClass) -> Option<Slot> {
        // SAFETY: as in `slot`.
        unsafe {
            let entry = map.get_known(self.address());
            (entry.class().index() == class.index()).then(|| Slot::at(entry, class, self.address()))
        }
    }

    /// As `slot`, for a loop over one class.
    ///
    /// # Safety
    /// The slot is of `class`.
    #[inline(always)]
    pub unsafe fn slot_of(&self, map: AddressMap, class: SizeClass) -> Slot {
        // SAFETY: as in `slot`, and the caller's promise.
        let slot = unsafe { Slot::at(map.get_known(self.address()), class, self.address()) };
        let start = self.address();
        Slot { start, ..slot }
    }
}

/// A slot that has been drawn, with the offset and the canary of its next block.
pub(crate) struct Ready {
    vacant: Vacant,
    state: &'static StateCell,
    canary: u64,
    offset: u32,
    index: u32,
}

impl Ready {
    /// Starts loading the slot too.
    ///
    /// # Safety
    /// `slot` is that of `vacant`, and `checks` are its own.
    #[inline(always)]
    pub unsafe fn new(vacant: Vacant, slot: Slot, checks: Checks, offset: usize) -> Self {
        prefetch(slot.start);
        prefetch(slot.span().end() - 1);
        prefetch(ptr::from_ref(slot.state).addr());
        Self {
            vacant,
            state: slot.state,
            canary: checks.canary(slot.start + offset),
            offset: offset as u32,
            index: slot.index as u32,
        }
    }

    pub fn into_vacant(self) -> Vacant {
        self.vacant
    }

    pub fn vacant(&self) -> &Vacant {
        &self.vacant
    }

    /// Verifies the last slot of `list`, and puts a block in it. `None`, with nothing changed, if
    /// there is none, or if it is damaged, lost or pinned.
    ///
    /// # Safety
    /// The slots are of the request's pool, whose `checks` these are. The block fits at its offset.
    #[inline(always)]
    pub unsafe fn hand_out(
        list: &mut Stack<Self>,
        checks: Checks,
        request: Request,
        witness: &impl Witness,
    ) -> Option<NonNull<u8>> {
        let (class, partition) = (checks.class, request.partition);
        let slot_of = |ready: &Self| Slot {
            state: ready.state,
            index: ready.index as usize,
            class,
            start: ready.vacant.address(),
        };
        let ready = list.last()?;
        let (slot, canary, size) = (slot_of(ready), ready.canary, request.size);
        let offset = usize::from(!class.is_tiny()) * ready.offset as usize;
        let (start, state) = (slot.start + offset, slot.state.load());
        if !state.is_pooled() {
            return None;
        }
        // No block has been in an unused slot, and reading a big one would fault in every page.
        let is_cold = checks.big && !state.has_block() && !request.zeroed;
        let mark = checks.mark_in(slot, state);
        // SAFETY: the list has the slot, which is written only once it is busy.
        unsafe {
            if !is_cold {
                checks.expect_reading(slot, state);
                checks
                    .vacancy_is_intact(slot.span(), mark, Depth::Whole)
                    .then_some(())?;
            }
            slot.state.acquire(state).then_some(())?;
            list.pop().unwrap_unchecked();
            if let Some(next) = list.last() {
                witness.foresee(slot_of(next));
            }
            let (block, last) = (Block { start, size }, state.has_block());
            let before = Tenancy::Vacant(last.then(|| slot.block(state)));
            witness.observe(
                slot,
                PoolKey { class, partition },
                before,
                Tenancy::Live(block),
            );
            mark.unwrap_or_default().remove();
            if request.zeroed && !checks.wipe {
                bytes::wipe_used_pages(block.span());
            }
            checks.arm(slot, block, canary);
            slot.set_place(Place::new(offset, size, is_cold));
            (slot.state).publish(State::live(request.family, Slot::size_bits(size)));
            Some(NonNull::new_unchecked(start as *mut u8))
        }
    }
}

/// A block that has been taken from the program. Its slot is busy.
#[must_use]
pub(crate) struct Live<'a> {
    checks: Checks<'a>,
    slot: Slot,
    /// What the slot was, or damaged if it was found so.
    state: State,
    block: Block,
    tag: Tag,
}

impl<'a> Live<'a> {
    /// Takes `block`, if `slot` still holds it and is still in `state`, which is in use and not pinned.
    #[inline(always)]
    unsafe fn acquire(checks: Checks<'a>, slot: Slot, state: State, block: Block) -> Option<Self> {
        // The swap holds up all that follows it, so it comes before the slow part.
        slot.state.acquire(state).then_some(())?;
        // A racing free may have come first, and another block after it.
        if !slot.class.is_tiny() && slot.block(state) != block {
            // SAFETY: it has just been made busy.
            unsafe { slot.state.publish(state) };
            return None;
        }
        Some(Self {
            checks,
            slot,
            state,
            block,
            tag: checks.tag(block.start),
        })
    }

    #[inline(always)]
    fn is_intact(&self) -> bool {
        // SAFETY: a live slot is accessible.
        unsafe {
            (self.checks).surroundings_are_intact(self.slot, self.state, self.block, self.tag)
        }
    }

    /// Takes the block at `address` if it is as expected and undamaged. Otherwise changes nothing.
    ///
    /// # Safety
    /// `checks` are the slot's. If this succeeds, the program does not use the block meanwhile.
    #[inline(always)]
    pub unsafe fn take_if_sound(
        checks: Checks<'a>,
        slot: Slot,
        address: usize,
        expected: Expected,
    ) -> Option<Self> {
        let state = slot.state.load();
        state.is_live(expected.family).then_some(())?;
        let state = State::live(expected.family, state.size_bits());
        let block = slot.block_in_use(state);
        (block.start == address && expected.agrees_with(block.size)).then_some(())?;
        // SAFETY: the caller's promise.
        let live = unsafe { Self::acquire(checks, slot, state, block) }?;
        if !live.is_intact() {
            live.restore();
            return None;
        }
        Some(live)
    }

    /// Takes `block` if the slot has not changed since it was seen, and tells `damaged` of any damage
    /// that is new.
    ///
    /// # Safety
    /// As for `take_if_sound`. The slot was seen with `block`, in use and not pinned.
    #[inline(always)]
    pub unsafe fn take(
        checks: Checks<'a>,
        (slot, state, block): (Slot, State, Block),
        witness: &impl Witness,
        damaged: impl FnOnce(Fault),
    ) -> Option<Self> {
        // SAFETY: the caller's promise, and a live slot is accessible.
        unsafe {
            let mut live = Self::acquire(checks, slot, state, block)?;
            // A record that was tampered with must not decide what is read or erased.
            live.tell(witness, Tenancy::Live(block));
            if slot.place().is_some_and(Place::is_cold) && slot.span().len >= WORTH_POPULATING {
                pages::populate_for_reading(slot.span().outer_pages(4096));
            }
            if !state.is_damaged() && !live.is_intact() {
                (checks.examine_room(block, checks.room(slot, block))).map(damaged);
                live.state = state.damaged();
            }
            Some(live)
        }
    }

    #[inline(always)]
    fn tell(&self, witness: &impl Witness, next: Tenancy) {
        let (class, partition) = (self.slot.class, self.slot.bag().key.partition);
        let key = PoolKey { class, partition };
        witness.observe(self.slot, key, Tenancy::Live(self.block), next);
    }

    pub fn slot(&self) -> Slot {
        self.slot
    }

    /// Gives the block back to the program, as it was.
    #[inline(always)]
    pub fn restore(self) -> Block {
        // SAFETY: the slot is busy, and ours.
        unsafe { self.slot.state.publish(self.state) };
        self.block
    }

    /// Whether a block of `size` can lie where this one does, and would use enough of its slot.
    #[inline(always)]
    fn fits(&self, size: usize) -> bool {
        let (class, slot) = (self.slot.class, self.slot.span());
        if self.state.is_damaged() || class == SizeClass::EMPTY {
            return false;
        } else if class.is_tiny() {
            return SizeClass::tiny(size) == Some(class);
        }
        (1..=MAX_SMALL).contains(&size)
            && self.block.start + size + margins(slot.len).1 <= slot.end()
            && 2 * (size + 2 * ALIGN) >= slot.len
    }

    /// Resizes the block where it is, if it `fits`.
    #[inline(always)]
    pub fn resize(self, size: usize, witness: &impl Witness) -> Result<NonNull<u8>, Self> {
        if !self.fits(size) {
            return Err(self);
        }
        let (slot, new) = (self.slot, Block { size, ..self.block });
        self.tell(witness, Tenancy::Live(new));
        // SAFETY: the slot is busy, holds both footprints, and does not lie at zero.
        unsafe {
            self.checks.disarm(self.block, size);
            self.checks.arm(slot, new, Checks::canary_from(self.tag));
            slot.set_place(Place::new(new.start - slot.start, size, false));
            (slot.state).publish(State::live(Family::Malloc, Slot::size_bits(size)));
            Ok(NonNull::new_unchecked(new.start as *mut u8))
        }
    }

    /// # Safety
    /// `to` is another block, of `size` bytes.
    #[inline(always)]
    pub unsafe fn copy_to(&self, to: NonNull<u8>, size: usize) {
        let (start, len) = (self.block.start, size.min(self.block.size));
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
        self.tell(witness, Tenancy::Vacant(Some(self.block)));
        // SAFETY: the slot is busy, and then pooled and ours.
        unsafe {
            self.checks.erase(self.slot, self.block);
            let mark = self.checks.mark_of(self.slot, self.block, || self.tag);
            mark.unwrap_or_default().write();
            self.slot.state.publish(self.state.pooled(History::Freed));
            Vacant::new(self.slot)
        }
    }

    /// As `take_back`, but gives the slot's pages to the kernel.
    pub fn take_back_and_release(self, page: usize, witness: &impl Witness) -> Vacant {
        self.tell(witness, Tenancy::Vacant(Some(self.block)));
        // SAFETY: as in `take_back`, and the pages are the slot's alone.
        unsafe {
            self.checks.erase(self.slot, self.block);
            _ = pages::advise(self.slot.span().inner_pages(page), pages::Advice::Discard);
            (self.slot.state).publish(self.state.pooled(History::Released));
            Vacant::new(self.slot)
        }
    }

    /// Clears what a damaged block wrote around itself, if the program is to carry on. Otherwise that
    /// is left for the core dump, and the slot is lost.
    #[inline(always)]
    pub fn mend(self, carries_on: bool) -> Option<Self> {
        // SAFETY: the slot is busy.
        unsafe {
            match (self.state.is_damaged(), carries_on) {
                (false, _) => {}
                (true, true) => Checks::clear(self.slot),
                (true, false) => bytes::wipe_used_pages(self.block.span()),
            }
        }
        (carries_on || !self.state.is_damaged()).then_some(self)
    }
}
