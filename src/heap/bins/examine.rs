//! Judging a slot that other threads may be using.
//!
//! A small slot is first read as it is, and is pinned and read again only if it looks wrong. A big one
//! is always pinned first, since its next owner may protect its pages.

use super::Bins;
use crate::heap::Faults;
use crate::heap::slot::{Checks, Depth, History, Slot, State};
use crate::settings::OnError;

/// False if the slot is plainly intact, or has nothing to check.
///
/// # Safety
/// Its bag stays mapped, and `checks` are its own.
#[inline(always)]
pub(in crate::heap) unsafe fn is_suspect(checks: Checks, slot: Slot, depth: Depth) -> bool {
    let state = slot.state().load();
    match state.history() {
        Some(History::Unused) => return depth == Depth::Unused,
        Some(History::Released) if depth == Depth::Glance => return false,
        Some(_) => {}
        None if state.is_in_use() && !state.is_damaged() => {}
        None => return depth == Depth::Unused && state == State::SKIPPED,
    }
    // SAFETY: a small slot that has had a block is accessible while its bag is mapped.
    checks.big || !unsafe { checks.slot_is_intact(slot, state, depth) }
}

impl Bins<'_> {
    /// Adds any new damage of `slot` to `faults`, if it is in one of these bins.
    #[inline(never)]
    pub fn inspect(&mut self, faults: &mut Faults, slot: Slot, depth: Depth) {
        // SAFETY: the lock keeps a listed bag mapped. The slot is held as `state`.
        unsafe {
            if self.listing(slot.bag()).is_some()
                && is_suspect(self.heap.checks(slot.class()), slot, depth)
                && let Some(state) = self.hold(slot)
            {
                slot.state()
                    .publish(self.examine(faults, slot, state, depth));
            }
        }
    }

    /// Keeps `slot` as it is, unless it is busy or damaged, and returns the state to publish afterwards.
    ///
    /// # Safety
    /// It is in one of these bins, and is not held yet.
    pub(super) unsafe fn hold(&self, slot: Slot) -> Option<State> {
        let state = slot.state().load();
        let is_ours = state.is_in_bag() || state == State::SKIPPED;
        // SAFETY: the lock is held.
        (is_ours || (!state.is_busy() && !state.is_damaged() && unsafe { slot.state().pin(state) }))
            .then_some(state)
    }

    /// Returns the slot's next state. Takes a look first, which needs far less stack than describing
    /// a fault.
    ///
    /// # Safety
    /// The slot is held, and was in `state`.
    #[inline(never)]
    pub(super) unsafe fn examine(
        &mut self,
        faults: &mut Faults,
        slot: Slot,
        state: State,
        depth: Depth,
    ) -> State {
        let (checks, page) = (self.heap.checks(slot.class()), self.heap.page);
        let can_be_read = match state.is_in_use() {
            // Programs protect page-aligned blocks, and with them the canary's page.
            true => !checks.big || !slot.block(state).start.is_multiple_of(page),
            false => state.has_block() || slot.is_accessible(page),
        };
        if !can_be_read || !slot.bag().has_bytes() {
            return state;
        } else if !state.is_in_use() && depth != Depth::Glance {
            checks.expect_reading(slot, state);
        }
        // SAFETY: a slot that is held stays accessible.
        unsafe {
            match checks.slot_is_intact(slot, state, depth) {
                true => state,
                false => self.describe(faults, slot, state),
            }
        }
    }

    /// A vacant slot is repaired if the program is to carry on. Otherwise it is left for the core dump.
    #[cold]
    #[inline(never)]
    unsafe fn describe(&mut self, faults: &mut Faults, slot: Slot, state: State) -> State {
        let (checks, block) = (self.heap.checks(slot.class()), slot.block(state));
        let carries_on = self.heap.options.on_error == OnError::Log;
        // SAFETY: the slot is held, and is written only if it is vacant.
        unsafe {
            let fault = match state.is_in_use() {
                true => checks.examine_room(block, checks.room(slot, block)),
                false => Some(checks.describe_vacancy(slot, state)),
            };
            let Some(mut fault) = fault else {
                return state;
            };
            fault.found_in_passing = true;
            carries_on.then(|| Checks::mend_borders(slot, &fault));
            faults.add(fault, self.heap.arena);
            if state.is_in_use() {
                return state.damaged();
            } else if carries_on {
                Checks::clear(slot);
                checks.mark_in(slot, state).inspect(|mark| mark.write());
            } else if let Some(listing) = self.listing(slot.bag()).filter(|_| state.is_in_bag()) {
                self.count_out(slot.bag(), listing, 1);
            }
            let stays = carries_on || state == State::SKIPPED;
            if stays { state } else { state.busy() }
        }
    }
}
