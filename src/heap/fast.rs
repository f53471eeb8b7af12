//! The fast path: small blocks, while the thread's lists last.
//!
//! It takes no lock and makes no call. Whatever it declines, it leaves unchanged for `calls`.
//!
//! # Safety
//! Each `try_` function needs the heap's `checks` for small slots.

#![allow(unsafe_code)]

use core::ptr::NonNull;

use super::class::{ALIGN, SizeClass};
use super::slot::{Bag, Checks, Live, PoolKey, Ready, Slot, Witness};
use super::space::Entry;
use super::{Cache, Claim, Heap, Request};

impl Heap {
    /// Whether the checks of small slots are those that the entry points are compiled for.
    pub fn has_usual_checks(&self) -> bool {
        self.is_usual
    }

    /// # Safety
    /// The heap `has_usual_checks`.
    #[inline(always)]
    pub unsafe fn usual_checks(&self) -> Checks<'_> {
        // SAFETY: the usual checks include the fastest MAC.
        unsafe { Checks::usual(&self.key, &self.options) }
    }

    #[inline(always)]
    pub fn with_small_checks<T>(&self, work: impl FnOnce(Checks) -> T) -> T {
        self.with_checks(SizeClass::SMALLEST, work)
    }

    /// Runs a copy of `work` in which the checks of `class` are constants, if they are the usual.
    #[inline(always)]
    pub(super) fn with_checks<T>(&self, class: SizeClass, work: impl FnOnce(Checks) -> T) -> T {
        // SAFETY: both kinds of constant checks need the fastest MAC.
        unsafe {
            match class.is_small() {
                true if self.is_usual => work(Checks::usual(&self.key, &self.options)),
                true if self.is_usual_with_poison => {
                    work(Checks::usual(&self.key, &self.options).with_poison())
                }
                _ => work(self.checks(class)),
            }
        }
    }

    #[inline(always)]
    pub unsafe fn try_allocate(
        &self,
        cache: &mut Cache,
        checks: Checks,
        request: Request,
        witness: &impl Witness,
    ) -> Option<NonNull<u8>> {
        let class = self
            .classes
            .small(request.size)
            .filter(|_| request.align() == ALIGN)?;
        let partition = request.partition;
        let key = PoolKey { class, partition };
        // SAFETY: the list is that of `key`, and any block of the class fits at any offset.
        unsafe { Ready::hand_out(cache.ready_list(key)?, key, checks, request, witness) }
    }

    /// Declines null. If `address` is a live block and this succeeds, the caller gives it up.
    #[inline(always)]
    pub unsafe fn try_free(
        &self,
        cache: &mut Cache,
        checks: Checks,
        address: usize,
        claim: Claim,
        witness: &impl Witness,
    ) -> Option<()> {
        claim.prefetch(address);
        let entry = self.map.get(address);
        // Only small classes ever have room here, and only a mapped bag's entry names one.
        let room = cache.freed[SizeClass::numbered(entry.0).index()].room()?;
        // SAFETY: as just said, and the caller's promise.
        let live = unsafe { take_if_sound(checks, entry, address, claim, witness) }?;
        room.put(live.take_back(witness));
        Some(())
    }

    /// As `try_free`, and declines a size of zero. The alignment is the ordinary one.
    #[inline(always)]
    pub unsafe fn try_resize(
        &self,
        cache: &mut Cache,
        checks: Checks,
        (address, claim): (usize, Claim),
        size: usize,
        witness: &impl Witness,
    ) -> Option<NonNull<u8>> {
        claim.prefetch(address);
        let entry = self.map.get(address);
        let class = SizeClass::numbered(entry.0).index();
        cache.freed[class].room()?;
        // SAFETY: as in `try_free`. The new block is another, of that size.
        unsafe {
            let live = match take_if_sound(checks, entry, address, claim, witness)?
                .resize(size, witness)
            {
                Ok(block) => return Some(block),
                Err(live) => live,
            };
            let request = Request::new(size).within(live.slot().bag().key.partition);
            let Some(moved) = self.try_allocate(cache, checks, request, witness) else {
                live.restore();
                return None;
            };
            live.copy_to(moved, size);
            cache.freed[class].room()?.put(live.take_back(witness));
            Some(moved)
        }
    }
}

/// `entry` is that of `address`, and of a bag of small slots.
#[inline(always)]
unsafe fn take_if_sound<'a>(
    checks: Checks<'a>,
    entry: Entry,
    address: usize,
    claim: Claim,
    witness: &impl Witness,
) -> Option<Live<'a>> {
    // SAFETY: the caller's promise.
    unsafe {
        let bag = &*(entry.record() as *const Bag);
        let slot = Slot::at(bag, SizeClass::numbered(entry.0), address);
        witness.foresee(slot);
        Live::take_if_sound(checks, slot, address, claim)
    }
}
