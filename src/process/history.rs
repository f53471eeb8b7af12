//! Records where sampled blocks are allocated and freed. No cache is in use meanwhile, since
//! walking the stack calls the loader.

use core::ptr::NonNull;

use super::runtime::Runtime;
use crate::diagnose::Trace;
use crate::modes::sample;
use crate::sys::tags::untagged;

/// Passes on what an allocation returned. Large blocks get a history too, since they have guards.
#[inline(always)]
pub(super) fn after_allocating(
    runtime: &Runtime,
    block: Option<NonNull<u8>>,
) -> Option<NonNull<u8>> {
    match runtime.heap.options.sample {
        0 => block,
        _ => note_allocation(runtime, block?),
    }
}

#[cold]
#[inline(never)]
fn note_allocation(runtime: &Runtime, block: NonNull<u8>) -> Option<NonNull<u8>> {
    let _unlocked = runtime.unlock();
    if let Some(history) = sample::begin_history(&runtime.heap, untagged(block.as_ptr() as usize)) {
        history.allocated.set(&Trace::capture());
    }
    Some(block)
}

/// Comes first, so that the history is whole by the time the block is inaccessible.
#[inline(always)]
pub(super) fn before_freeing(runtime: &Runtime, block: *mut u8) {
    if runtime.heap.options.sample != 0 {
        note_free(runtime, untagged(block as usize));
    }
}

#[cold]
#[inline(never)]
fn note_free(runtime: &Runtime, address: usize) {
    let (_unlocked, heap) = (runtime.unlock(), &runtime.heap);
    // A second free must not erase the first.
    if let Some(history) = sample::history(heap, address)
        && heap
            .look_up(address)
            .is_some_and(|(word, _)| word.is_in_use())
    {
        history.freed.set(&Trace::capture());
    }
}
