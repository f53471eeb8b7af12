//! The way into the heap's fast path, of which each entry point has its own copy. Whatever these
//! decline, they leave unchanged for their namesakes in [`raw`](super::raw).

use core::num::NonZero;
use core::ptr::NonNull;

use super::start;
use crate::heap::class::SizeClass;
use crate::heap::fast::{self, Reach};
use crate::heap::{Cache, Expected, Heap, Request};
use crate::sys::tls;

/// Runs `call` on the cache in `word`, if there is one.
///
/// A profiled thread's word is negated, so that the one test which the default makes anyway also
/// sets it aside. It gets its cache only if the profiler need not hear of the call: the `old` block
/// is not sampled, and the `new_bytes` do not reach the next sample.
///
/// # Safety
/// `word` is one of those that `thread::enable_fast_path` sets.
#[inline(always)]
unsafe fn with<T>(
    mut word: usize,
    (old, new_bytes): (Option<*mut u8>, Option<usize>),
    call: impl Fn((&Heap, &mut Cache)) -> Option<T>,
) -> Option<T> {
    #[cold]
    fn seldom() {}

    // SAFETY: a word that is not zero stands for this thread's own cache, and is set only for a
    // started heap with the usual checks. It is negated only if there is a profiler. The reference
    // ends with the call, which does not re-enter the allocator.
    unsafe {
        if word as isize <= 0 {
            word = NonZero::new(word)?.get().wrapping_neg();
            let runtime = start::assume_started();
            let profiler = runtime.profiler.as_ref().unwrap_unchecked();
            if old.is_some_and(|block| profiler.may_hold(block as usize)) {
                return None;
            }
            // A second copy of the call, since the bytes count only if it succeeds.
            if let Some(size) = new_bytes {
                (size < tls::UNTIL_SAMPLE.get()).then_some(())?;
                let outcome = call((&runtime.heap, &mut *(word as *mut Cache)))?;
                let left = tls::UNTIL_SAMPLE.afresh().get() - size;
                tls::UNTIL_SAMPLE.afresh().set(left);
                return Some(outcome);
            }
            seldom();
        }
        call((&start::assume_started().heap, &mut *(word as *mut Cache)))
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
pub unsafe fn free(block: *mut u8, expected: Expected) -> Option<()> {
    // SAFETY: the caller's promise.
    unsafe { free_within(Reach::Tiny, block, expected) }
}

#[inline(always)]
pub(super) fn allocate_within(reach: Reach, request: Request) -> Option<NonNull<u8>> {
    // SAFETY: the word is one of the two.
    unsafe {
        with(
            tls::ALLOCATING_CACHE.get(),
            (None, Some(request.size)),
            #[inline(always)]
            |thread| fast::allocate(thread, reach, request, &()),
        )
    }
}

/// # Safety
/// As for `free`.
#[inline(always)]
pub(super) unsafe fn free_within(reach: Reach, block: *mut u8, expected: Expected) -> Option<()> {
    // SAFETY: as in `allocate_within`, and the caller's promise.
    unsafe {
        with(
            tls::FREEING_CACHE.get(),
            (Some(block), None),
            #[inline(always)]
            |thread| fast::free(thread, reach, (block as usize, expected), &()),
        )
    }
}

/// Resizes a small block, at ordinary alignment. Declines null, and a size of zero.
///
/// # Safety
/// As for `free`.
// Its frame would otherwise stay on the stack under the general path.
#[inline(never)]
pub unsafe fn resize(block: *mut u8, expected: Expected, size: usize) -> Option<NonNull<u8>> {
    // SAFETY: as in `allocate_within`, and the caller's promise.
    unsafe {
        with(
            tls::RESIZING_CACHE.get(),
            (Some(block), Some(size)),
            #[inline(always)]
            |(heap, cache)| {
                let old = (block as usize, expected);
                match fast::resize((heap, cache), Reach::Tiny, old, size) {
                    None => fast::resize((heap, cache), Reach::Offset, old, size),
                    tiny => tiny,
                }
            },
        )
    }
}
