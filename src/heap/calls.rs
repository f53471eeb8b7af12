//! Allocate, free and resize, for any request.

#![allow(unsafe_code)]

use core::ptr::NonNull;

use super::bins::Supply;
use super::cache::{Cache, Local};
use super::slot::Slot;
use super::{Block, Expected, Fault, FaultKind, Heap, Owner, Purpose, Request, large, slots};
use crate::sys::{apart, pages};

/// No address space is this large, and sums of smaller sizes cannot overflow.
const ABSURD: usize = 1 << 47;

impl Heap {
    /// `None` when memory is exhausted.
    #[inline]
    pub fn allocate(
        &self,
        cache: &mut Cache,
        request: Request,
        purpose: Purpose,
    ) -> Option<NonNull<u8>> {
        if request.size >= ABSURD || request.align() >= ABSURD || purpose == Purpose::Unmoved {
            return None;
        }
        self.attempt(cache, request, purpose, Supply::Full)
            .or_else(|| self.allocate_at_the_limit(cache, request, purpose))
    }

    #[inline(never)]
    fn attempt(
        &self,
        cache: &mut Cache,
        request: Request,
        purpose: Purpose,
        supply: Supply,
    ) -> Option<NonNull<u8>> {
        match slots::class_of(self, request).filter(|_| purpose != Purpose::Snug) {
            // SAFETY: the class is that of the request.
            Some(class) => unsafe { slots::allocate(self, cache, (class, request), supply) },
            None => large::allocate(self, &mut cache.local, request, purpose),
        }
    }

    /// Gives up what is idle, the cheapest first. Entropy and the wait come second to success.
    #[cold]
    #[inline(never)]
    fn allocate_at_the_limit(
        &self,
        cache: &mut Cache,
        request: Request,
        purpose: Purpose,
    ) -> Option<NonNull<u8>> {
        let retry = |cache: &mut Cache, supply| {
            let purpose = if purpose == Purpose::Snug {
                Purpose::Ordinary
            } else {
                purpose
            };
            self.attempt(cache, request, purpose, supply)
        };
        let has_slot = slots::class_of(self, request).is_some();
        if (self.give_up_idle_space(&mut cache.local) || purpose == Purpose::Snug)
            && let Some(block) = retry(cache, Supply::Full)
        {
            return Some(block);
        }
        if has_slot && let Some(block) = retry(cache, Supply::Whatever) {
            return Some(block);
        }
        if !pages::would_grant(request.size.saturating_sub(self.mapped_bytes())) {
            return None;
        }
        let with_more_space = self.reclaim(cache).then(|| retry(cache, Supply::Full));
        (with_more_space.flatten()).or_else(|| has_slot.then(|| retry(cache, Supply::Whatever))?)
    }

    /// Twice the number of calls that the exchange which `request` is about to cause will serve, on
    /// average. Zero if it causes none.
    pub fn calls_ahead_doubled(&self, cache: &mut Cache, request: Request) -> usize {
        let (Some(class), partition) = (slots::class_of(self, request), request.partition) else {
            return 2;
        };
        match cache.ready_list(class, partition) {
            Some(list) if !list.is_empty() => 0,
            list => {
                let capacity = list.map_or(0, |list| list.capacity());
                cache.local.next_capacity(class, capacity).max(1) + 1
            }
        }
    }

    /// # Safety
    /// If `address` is a live block, the caller gives it up.
    #[inline]
    pub unsafe fn free(&self, cache: &mut Cache, address: usize, expected: Expected) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.owner(address) {
                Owner::Nobody => self.refuse(&mut cache.local, None, address),
                Owner::Slot(slot) => {
                    if let Some(live) =
                        slots::take(self, &mut cache.local, slot, (address, expected))
                    {
                        slots::free(self, cache, live);
                    }
                }
                Owner::Large(record) => {
                    large::free(self, &mut cache.local, record, (address, expected))
                }
            }
        }
    }

    /// A block that moves stays in its partition. On `None`, the block is as it was.
    ///
    /// # Safety
    /// If `address` is a live block and this succeeds, the caller gives it up.
    #[inline(always)]
    pub unsafe fn resize(
        &self,
        cache: &mut Cache,
        (address, expected): (usize, Expected),
        request: Request,
        purpose: Purpose,
    ) -> Option<NonNull<u8>> {
        let slot = match self.owner(address) {
            Owner::Slot(slot) => slot,
            Owner::Nobody => {
                self.refuse(&mut cache.local, None, address);
                return None;
            }
            Owner::Large(record) => {
                let request = request.at_most(ABSURD);
                // SAFETY: the caller's promise.
                return unsafe {
                    large::resize(self, cache, (record, (address, expected)), request, purpose)
                };
            }
        };
        // SAFETY: the caller's promise.
        unsafe { self.resize_slot(cache, slot, (address, expected), request, purpose) }
    }

    #[inline(never)]
    unsafe fn resize_slot(
        &self,
        cache: &mut Cache,
        slot: Slot,
        (address, expected): (usize, Expected),
        request: Request,
        purpose: Purpose,
    ) -> Option<NonNull<u8>> {
        let given = (address, expected);
        // SAFETY: the caller's promise. The new block is another, of that size.
        unsafe {
            let old = match slots::resize(self, &mut cache.local, slot, given, request.size)? {
                Ok(block) => return Some(block),
                Err(old) => old,
            };
            let request = request.within(slot.bag().key.partition);
            let moved = self.allocate(cache, request, purpose.after(old, request))?;
            // It was given back meanwhile, since holding it would take stack from the deepest call.
            let is_moved = apart(|| {
                let live = slots::take(self, &mut cache.local, slot, given)?;
                live.copy_to(moved, request.size);
                slots::free(self, cache, live);
                Some(moved)
            });
            if is_moved.is_none() {
                apart(|| self.free(cache, moved.addr().get(), Expected::MALLOC));
            }
            is_moved
        }
    }

    /// Records the fault in freeing `address`, which is not the start of a block in use.
    #[cold]
    #[inline(never)]
    pub(super) fn refuse(&self, local: &mut Local, known: Option<Block>, address: usize) {
        let kind = match known {
            Some(block) if block.start == address => FaultKind::DoubleFree,
            _ => FaultKind::InvalidFree,
        };
        self.record(local, Fault::new(kind, address, known));
    }
}
