//! The common calls: small, at ordinary alignment, with a buffer ready and no chore due.
//!
//! These take no lock and call no function. At anything unusual they decline, having changed
//! nothing, and a slower path starts again and says what is wrong.
//!
//! # Safety
//! Each needs a heap that `has_fast_path`, and is told as a constant whether that wipes.

use core::ptr::NonNull;

use super::held::{Held, fits_in_place, hand_out, resize_in_place, try_hold};
use super::{Claim, Heap, Request};
use crate::cache::{Buffer, Cache, Local};
use crate::ledger::{ALIGN, Fit};
use crate::server::Seals;
use crate::settings::{Metadata, Sites};
use crate::slot::{Checks, Depth, PoolKey, Slot};
use crate::sys::prefetch;

/// What a draw is compiled to know.
#[derive(Clone, Copy)]
pub(super) struct Drawing {
    pub checks: Checks,
    pub fit: Fit,
    /// With a server, the pool that the slot's seal must name.
    pub sealed_as: Option<PoolKey>,
    pub sites: Sites,
}

impl Heap {
    pub fn has_fast_path(&self) -> bool {
        let is_plain = self.sites.is_none() && self.options.metadata == Metadata::Local;
        self.has_routine_path() && is_plain && self.options.canary
    }

    #[inline(always)]
    pub unsafe fn try_allocate(
        &self,
        wipe: bool,
        cache: &mut Cache,
        request: Request,
    ) -> Option<NonNull<u8>> {
        let Cache { local, buffers, .. } = cache;
        let fit = self.classes.fit(request.size)?;
        let buffer = &mut buffers.plain[fit.class.index()];
        let ordinary = request.align() == ALIGN && request.partition == 0;
        (ordinary && buffer.can_draw() && local.allocations.is_quiet()).then_some(())?;
        // SAFETY: the caller's promise, and the buffer can be drawn from.
        unsafe {
            let drawing = Drawing {
                checks: self.usual_checks(wipe).with_canary(),
                fit,
                sealed_as: None,
                sites: Sites::Off,
            };
            self.try_draw(drawing, buffer, local, request)
        }
    }

    /// Counts the call, unless it has a chore.
    ///
    /// # Safety
    /// The buffer can be drawn from, and is of the request's class.
    #[inline(always)]
    pub(super) unsafe fn try_draw(
        &self,
        drawing: Drawing,
        buffer: &mut Buffer,
        local: &mut Local,
        request: Request,
    ) -> Option<NonNull<u8>> {
        let Drawing { checks, fit, .. } = drawing;
        // SAFETY: a slot in a buffer is accessible and ours.
        unsafe {
            let quiet = local.allocations.is_quiet();
            let slot = buffer.peek().slot();
            let word = slot.word().load();
            let seal = drawing.sealed_as.map(
                #[inline(always)]
                |key| Seals(checks.mac()).of_drawn(slot, word, key),
            );
            let mark = checks.mark(slot, word, false);
            let intact =
                word.is_vacant() && checks.vacancy_is_intact(slot, word, mark, Depth::Whole);
            let mut draw = intact.then(|| local.random.try_draw())??;
            if quiet {
                local.allocations.pass();
            }
            slot.word().seize();
            Checks::unmark(mark);

            let next = buffer.advance(&mut draw).slot();
            next.prefetch();
            seal.inspect(|_| prefetch(next.seal().as_ptr() as usize));
            let offset = match drawing.sites {
                Sites::Exact => self.lifelong_offset(checks, slot, word),
                _ => draw.below(fit.offsets.into()) * ALIGN,
            };
            Some(hand_out(checks, slot, seal, word, offset, request))
        }
    }

    /// # Safety
    /// If `address` is a live block and this succeeds, the caller gives it up.
    #[inline(always)]
    pub unsafe fn try_free(
        &self,
        wipe: bool,
        cache: &mut Cache,
        address: usize,
        claim: Claim,
    ) -> Option<()> {
        let Cache { local, buffers, .. } = cache;
        let (slot, class) = self.plain_slot(local, address, claim)?;
        let buffer = &mut buffers.plain[class];
        buffer.has_room().then_some(())?;
        // SAFETY: the caller's promise, and the buffer has room.
        unsafe {
            let checks = self.usual_checks(wipe).with_canary();
            let held = try_hold(checks, slot, address, claim, false)?;
            finish_free(checks, local, buffer, held);
        }
        Some(())
    }

    /// # Safety
    /// As for `try_free`.
    #[inline(always)]
    pub unsafe fn try_resize(
        &self,
        wipe: bool,
        cache: &mut Cache,
        address: usize,
        claim: Claim,
        size: usize,
    ) -> Option<NonNull<u8>> {
        let (slot, class) = self.plain_slot(&cache.local, address, claim)?;
        cache.buffers.plain[class].has_room().then_some(())?;
        // SAFETY: the caller's promise. A new block is distinct, and only takes from a buffer.
        unsafe {
            let checks = self.usual_checks(wipe).with_canary();
            let held = try_hold(checks, slot, address, claim, false)?;
            if fits_in_place(held, size) {
                return Some(resize_in_place(checks, held, size));
            }
            let moved = self.try_allocate(wipe, cache, Request::new(size));
            let moved = held.copy_or_restore(moved, size)?;
            finish_free(
                checks,
                &mut cache.local,
                &mut cache.buffers.plain[class],
                held,
            );
            Some(moved)
        }
    }

    /// The slot at `address` and the index of its class, if a free there has no chore.
    #[inline(always)]
    fn plain_slot(&self, local: &Local, address: usize, claim: Claim) -> Option<(Slot, usize)> {
        claim.prefetch(address);
        let bag = self.plain_bag(address)?;
        let slot = bag.slot_at(address)?;
        local.prefetch_if_draining(slot, address);
        local
            .frees
            .is_quiet()
            .then_some((slot, bag.key.class.index()))
    }
}

/// # Safety
/// `buffer` is of the block's class, and has room.
#[inline(always)]
unsafe fn finish_free(checks: Checks, local: &mut Local, buffer: &mut Buffer, held: Held) {
    local.frees.pass();
    // SAFETY: the caller's promise, and a plain slot has bytes.
    unsafe {
        buffer.push_back(held.slot.ticket());
        held.vacate(checks, false);
    }
}
