//! Pages of freed blocks, kept for the next ones, since moving a page costs far less than faulting
//! in a new one. `free` moves them to a new extent and erases them there, ready for a block.
//!
//! Erasing reads every page, since nothing tells which were touched. So `free` never makes room:
//! pages that do not fit are unmapped unread, and old ones give way only to a block that finds none.

use super::Purpose;
use super::idle::Idle;
use super::place::Plan;
use super::record::{Held, Large, Phase};
use crate::heap::cache::Local;
use crate::heap::space::Cover;
use crate::heap::{Heap, Request};
use crate::sys::pages::Access;

/// As in glibc, longer blocks always go back to the kernel.
const LONGEST: usize = 33 << 20;

impl Idle {
    /// Whether `len` more bytes fit the allowance, and unless that is none, the list.
    fn has_room(&self, len: usize) -> bool {
        let bytes: usize = self.ready.iter().flatten().map(|it| it.mapped().len).sum();
        let has_place = len == 0 || self.ready.iter().any(Option::is_none);
        has_place && bytes + len <= self.allowance.bytes()
    }
}

impl<'a> Held<'a> {
    /// Moves the pages to a new extent of `len` mapped bytes, if they are plain.
    ///
    /// # Safety
    /// Nothing relies on the pages staying where they are, and `len` is not their length.
    pub unsafe fn move_pages(
        &mut self,
        local: &mut Local,
        len: usize,
        align: usize,
    ) -> Option<Self> {
        let request = Request::new(len).aligned(align).within(self.partition);
        let mut plan = Plan::new(self.heap, local, request, Purpose::Growth);
        (self.can_move() && !plan.is_pinned).then_some(())?;
        // The mapping takes the place of the old one, so there is no need to ask for it.
        (plan.len, plan.cover, plan.access) = (len, Cover::Protection, Access::None);
        let mut heir = plan.find_extent(local)?;
        // SAFETY: both extents are held, and the new one has no block.
        unsafe {
            if self.move_to(&mut heir, plan.heap).is_none() {
                heir.abandon();
                return None;
            }
        }
        (heir.phase, heir.forks) = (Phase::Unused, plan.heap.shared.large.forks());
        Some(heir)
    }

    /// Takes the pages of a freed block, if they are plain and worth keeping.
    ///
    /// # Safety
    /// The block has been given up.
    #[inline(never)]
    pub unsafe fn recycle(&mut self, local: &mut Local) -> Option<()> {
        let (heap, len) = (self.heap, self.mapped.len);
        (self.can_move() && (1..=LONGEST).contains(&len)).then_some(())?;
        let mut idle = Idle::lock(heap);
        if !idle.has_room(len) {
            idle.allowance.note_given_up(len);
            drop(idle);
            evict(heap, Some(0));
            return None;
        }
        drop(idle);
        // SAFETY: the caller's promise. Pages that have moved are plain.
        unsafe {
            // One page more or fewer, by turns.
            let mut heir = self.move_pages(local, len ^ heap.page, 1)?;
            heir.erase(heap);
            let mut idle = Idle::lock(heap);
            let Some(vacancy) = idle.ready.iter().position(Option::is_none) else {
                drop(idle);
                heir.abandon();
                return None;
            };
            idle.ready[..=vacancy].rotate_right(1);
            idle.ready[0] = Some(heir.publish());
        }
        Some(())
    }
}

/// Unmaps the oldest pages until there is `room` for so many bytes, or all. False if there were none.
pub(super) fn evict(heap: &Heap, room: Option<usize>) -> bool {
    let next = || {
        let mut idle = Idle::lock(heap);
        room.is_none_or(|len| !idle.has_room(len)).then_some(())?;
        let oldest = idle.ready.iter_mut().rev().find_map(Option::take)?;
        let held = idle.hold(heap, oldest)?;
        (idle.allowance).note_given_up(room.map_or(0, |_| held.mapped.len));
        Some(held)
    };
    // SAFETY: a ready extent has no block.
    let evicted = core::iter::from_fn(next).map(|held| unsafe { held.abandon() });
    evicted.count() > 0
}

/// The ready extent that suits `plan` best, all accessible.
#[inline(never)]
pub(super) fn take<'a>(plan: &Plan<'a>) -> Option<Held<'a>> {
    let (heap, request, len) = (plan.heap, plan.request, plan.len);
    let mut idle = (!plan.is_snug && !plan.is_pinned).then(|| Idle::lock(heap))?;
    let suits = |record: &Large| {
        // SAFETY: the lock is held, and the record is not busy.
        let extent = (record.phase() == Phase::Unused).then(|| unsafe { record.extent() });
        extent.is_some_and(|it| {
            // One of quite another length is left for its own kind, or both would keep faulting.
            (len / 2..len / 2 * 3).contains(&it.mapped.len)
                && it.partition == request.partition
                && it.mapped.start.is_multiple_of(request.align())
                // Other pages would make a sparse table resident.
                && (it.is_zeroed || !request.zeroed)
                // A child must not take the address that its parent will.
                && it.forks == heap.shared.large.forks()
        })
    };
    let misfit = |it: &Large| (it.mapped().len < len, it.mapped().len.abs_diff(len));
    let candidates = idle.ready.iter_mut().filter(|it| it.is_some_and(suits));
    let best = candidates.min_by_key(|it| it.map(misfit));
    let best = best.and_then(Option::take);
    let held = best.and_then(|it| idle.hold(heap, it));
    let found = held.as_ref().map_or(0, |it| it.mapped.len);
    idle.allowance.note_needed(len.saturating_sub(found));
    drop(idle);
    if held.is_none() && len <= LONGEST {
        evict(heap, Some(len));
    }
    let mut held = held?;
    // SAFETY: the extent has no block. Valgrind has to be told that new pages are accessible.
    unsafe {
        if held.lengthen(len, Access::ReadWrite, heap.page).is_none() {
            held.abandon();
            return None;
        }
        (found < len).then(|| held.uncover(held.mapped));
    }
    Some(held)
}
