//! The way into the heap's fast path, of which each entry point has its own copy. Whatever these
//! decline, they leave unchanged for their namesakes in [`raw`](super::raw).

use core::ptr::NonNull;

use super::start;
use crate::heap::class::SizeClass;
use crate::heap::fast::{self, Reach};
use crate::heap::{Cache, Claim, Heap, Request};
use crate::sys::tls;

/// Runs `call` on the cache in `word`, if there is one.
///
/// # Safety
/// `word` is one of those that `thread::enable_fast_path` sets.
#[inline(always)]
unsafe fn with<T>(word: usize, call: impl FnOnce((&Heap, &mut Cache)) -> Option<T>) -> Option<T> {
    // SAFETY: the word is zero, or this thread's own cache, which is set only for a started heap with
    // the usual checks. The reference ends with the call, which does not re-enter the allocator.
    unsafe {
        let (cache, heap) = (
            (word as *mut Cache).as_mut()?,
            &start::assume_started().heap,
        );
        call((heap, cache))
    }
}

/// Allocates a tiny block.
#[inline(always)]
pub fn allocate(request: Request) -> Option<NonNull<u8>> {
    // First, so that other sizes leave at once.
    SizeClass::tiny(request.size)?;
    allocate_within(Reach::Tiny, request)
}

/// Frees a tiny block. Declines null.
///
/// # Safety
/// If `block` is live and this succeeds, the caller gives it up.
#[inline(always)]
pub unsafe fn free(block: *mut u8, claim: Claim) -> Option<()> {
    // SAFETY: the caller's promise.
    unsafe { free_within(Reach::Tiny, block, claim) }
}

#[inline(always)]
pub(super) fn allocate_within(reach: Reach, request: Request) -> Option<NonNull<u8>> {
    // SAFETY: the word is one of the two.
    unsafe {
        with(
            tls::ALLOCATING_CACHE.get(),
            #[inline(always)]
            |thread| fast::allocate(thread, reach, request, &()),
        )
    }
}

/// # Safety
/// As for `free`.
#[inline(always)]
pub(super) unsafe fn free_within(reach: Reach, block: *mut u8, claim: Claim) -> Option<()> {
    // SAFETY: as in `allocate_within`, and the caller's promise.
    unsafe {
        with(
            tls::FREEING_CACHE.get(),
            #[inline(always)]
            |thread| fast::free(thread, reach, (block as usize, claim), &()),
        )
    }
}

/// Resizes a small block, at ordinary alignment. Declines null, and a size of zero.
///
/// # Safety
/// As for `free`.
// Its frame would otherwise stay on the stack under the general path.
#[inline(never)]
pub unsafe fn resize(block: *mut u8, claim: Claim, size: usize) -> Option<NonNull<u8>> {
    // SAFETY: as in `allocate_within`, and the caller's promise.
    unsafe {
        with(
            tls::RESIZING_CACHE.get(),
            #[inline(always)]
            |(heap, cache)| {
                let old = (block as usize, claim);
                match fast::resize((heap, cache), Reach::Tiny, old, size) {
                    None => fast::resize((heap, cache), Reach::Offset, old, size),
                    tiny => tiny,
                }
            },
        )
    }
}
