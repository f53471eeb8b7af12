//! Each call as the front ends make it: by the fast path, then the routine one, then the general.

use core::ptr::NonNull;

use crate::cache::Cache;
use crate::heap::ledger::ALIGN;
use crate::heap::{Claim, Heap, Request};

pub(super) fn allocate(heap: &Heap, cache: &mut Cache, request: Request) -> Option<NonNull<u8>> {
    let mut block = None;
    // SAFETY: the heap has each path that is taken.
    unsafe {
        if heap.has_fast_path() {
            block = heap.try_allocate(heap.options.wipe, cache, request);
        }
        if heap.has_routine_path() {
            block = block.or_else(|| heap.allocate_routinely(cache, request, false));
        }
    }
    block.or_else(|| heap.allocate(cache, request))
}

/// # Safety
/// As for `Heap::free`.
pub(super) unsafe fn free(heap: &Heap, cache: &mut Cache, address: usize, claim: Claim) {
    // SAFETY: as in `allocate`, and the caller's promise.
    unsafe {
        let freed = (heap.has_fast_path()
            && heap
                .try_free(heap.options.wipe, cache, address, claim)
                .is_some())
            || (heap.has_routine_path() && heap.free_routinely(cache, address, claim, false));
        if !freed {
            heap.free(cache, address, claim);
        }
    }
}

/// # Safety
/// As for `Heap::resize`.
pub(super) unsafe fn resize(
    heap: &Heap,
    cache: &mut Cache,
    address: usize,
    claim: Claim,
    request: Request,
) -> Option<NonNull<u8>> {
    let mut block = None;
    // SAFETY: as in `allocate`, and the caller's promise.
    unsafe {
        if heap.has_fast_path() && request.align() == ALIGN {
            block = heap.try_resize(heap.options.wipe, cache, address, claim, request.size);
        }
        if heap.has_routine_path() {
            block = block.or_else(|| heap.resize_routinely(cache, address, claim, request, false));
        }
        block.or_else(|| heap.resize(cache, address, claim, request))
    }
}
