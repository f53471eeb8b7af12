//! The way into the heap's fast path, of which each entry point has its own copy. Whatever these
//! decline, they leave unchanged for their namesakes in [`raw`](super::raw).

use core::ptr::NonNull;

use super::start;
use crate::heap::{Cache, Claim, Heap, Request};
use crate::sys::tls;

/// Runs `call` on the cache in `word`, if there is one.
///
/// # Safety
/// `word` is one of those that `thread::enable_fast_path` sets.
#[inline(always)]
unsafe fn with<T>(word: usize, call: impl FnOnce(&Heap, &mut Cache) -> Option<T>) -> Option<T> {
    // SAFETY: the word is zero, or this thread's own cache, which only a started heap gives out.
    // The reference ends with the call, which does not re-enter the allocator.
    unsafe {
        let cache = (word as *mut Cache).as_mut()?;
        call(&start::assume_started().heap, cache)
    }
}

/// Allocates.
#[inline(always)]
pub fn allocate(request: Request) -> Option<NonNull<u8>> {
    // SAFETY: the word is set only for a heap that has the usual checks.
    unsafe {
        with(
            tls::ALLOCATING_CACHE.get(),
            #[inline(always)]
            |heap, cache| heap.try_allocate(cache, heap.usual_checks(), request, &()),
        )
    }
}

/// Frees. Declines null.
///
/// # Safety
/// If `block` is live and this succeeds, the caller gives it up.
#[inline(always)]
pub unsafe fn free(block: *mut u8, claim: Claim) -> Option<()> {
    // SAFETY: as in `allocate`, and the caller's promise.
    unsafe {
        with(
            tls::FREEING_CACHE.get(),
            #[inline(always)]
            |heap, cache| heap.try_free(cache, heap.usual_checks(), block as usize, claim, &()),
        )
    }
}

/// Resizes, at ordinary alignment. Declines null, and a size of zero.
///
/// # Safety
/// As for `free`.
#[inline(always)]
pub unsafe fn resize(block: *mut u8, claim: Claim, size: usize) -> Option<NonNull<u8>> {
    // SAFETY: as in `allocate`, and the caller's promise.
    unsafe {
        with(
            tls::RESIZING_CACHE.get(),
            #[inline(always)]
            |heap, cache| {
                heap.try_resize(
                    cache,
                    heap.usual_checks(),
                    (block as usize, claim),
                    size,
                    &(),
                )
            },
        )
    }
}
