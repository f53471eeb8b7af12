//! The way into the heap's routine path. What that declines takes the general one.
//!
//! With `sites` or `metadata` set, every call comes this way. So the usual `metadata` is compiled into
//! each slow entry point, and the others are compiled knowing whether the heap is sealed.

use core::ptr::NonNull;

use super::raw;
use super::thread::{self, Own};
use crate::heap::{Claim, Request};
use crate::ledger::ALIGN;
use crate::settings::Metadata;
use crate::site::Caller;

/// Leave to use that path, for one call.
pub(super) struct Routine(Own);

impl Routine {
    #[inline(always)]
    pub fn get() -> Option<Self> {
        thread::routine().map(Self)
    }

    #[inline(always)]
    pub fn allocate(self, request: Request, caller: &Caller) -> Option<NonNull<u8>> {
        match self.0.heap.options.metadata {
            _ if request.align() != ALIGN || request.partition != 0 => {
                raw::allocate_generally(request, caller)
            }
            Metadata::Local => self.allocate_knowing(false, request, caller),
            _ => self.allocate_protected(request, caller),
        }
    }

    #[inline(never)]
    fn allocate_protected(self, request: Request, caller: &Caller) -> Option<NonNull<u8>> {
        let _unlocked = self.0.heap.unlock();
        match self.0.heap.is_sealed() {
            true => self.allocate_knowing(true, request, caller),
            false => self.allocate_knowing(false, request, caller),
        }
    }

    #[inline(always)]
    fn allocate_knowing(
        self,
        sealed: bool,
        request: Request,
        caller: &Caller,
    ) -> Option<NonNull<u8>> {
        let (heap, cache) = self.0.open();
        let request = match &heap.sites {
            Some(sites) => request.site(sites.classify(caller, request.size)?),
            None => request,
        };
        // SAFETY: `thread::routine` answers only for a heap that has that path.
        let block = unsafe { heap.allocate_routinely(cache, request, sealed) };
        thread::report_any_fault(heap, cache);
        block.or_else(|| raw::allocate_generally(request, caller))
    }

    /// # Safety
    /// As for `raw::free`.
    #[inline(always)]
    pub unsafe fn free(self, block: *mut u8, claim: Claim) {
        // No load starts while a key is being unlocked, so these start before.
        claim.prefetch(block as usize);
        // SAFETY: the caller's promise.
        unsafe {
            match self.0.heap.options.metadata {
                Metadata::Local => self.free_knowing(false, block, claim),
                _ => self.free_protected(block, claim),
            }
        }
    }

    #[inline(never)]
    unsafe fn free_protected(self, block: *mut u8, claim: Claim) {
        let _unlocked = self.0.heap.unlock();
        // SAFETY: the caller's promise.
        unsafe {
            match self.0.heap.is_sealed() {
                true => self.free_knowing(true, block, claim),
                false => self.free_knowing(false, block, claim),
            }
        }
    }

    #[inline(always)]
    unsafe fn free_knowing(self, sealed: bool, block: *mut u8, claim: Claim) {
        let (heap, cache) = self.0.open();
        // SAFETY: as in `allocate_knowing`, and the caller's promise.
        unsafe {
            match heap.free_routinely(cache, block as usize, claim, sealed) {
                true => thread::report_any_fault(heap, cache),
                false => raw::free_generally(block, claim),
            }
        }
    }

    /// # Safety
    /// As for `raw::resize`.
    #[inline(never)]
    pub unsafe fn resize(
        self,
        block: *mut u8,
        claim: Claim,
        request: Request,
    ) -> Option<NonNull<u8>> {
        claim.prefetch(block as usize);
        let (_unlocked, sealed) = (self.0.heap.unlock(), self.0.heap.is_sealed());
        let (heap, cache) = self.0.open();
        // SAFETY: as in `allocate_knowing`, and the caller's promise.
        unsafe {
            let resized = heap.resize_routinely(cache, block as usize, claim, request, sealed);
            thread::report_any_fault(heap, cache);
            resized.or_else(|| raw::resize_generally(block, claim, request))
        }
    }
}
