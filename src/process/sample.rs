//! Records where sampled blocks are allocated and freed. No cache is borrowed meanwhile, since
//! walking the stack calls the loader.

use core::ptr::NonNull;

use super::trap;
use crate::diagnose::Trace;
use crate::heap::Heap;

/// Passes on what an allocation returned. Large blocks get a history too, since they have guards.
#[inline(always)]
pub(super) fn after_allocating(heap: &Heap, block: Option<NonNull<u8>>) -> Option<NonNull<u8>> {
    match heap.options.sample {
        0 => block,
        _ => note_allocation(heap, block?),
    }
}

#[cold]
#[inline(never)]
fn note_allocation(heap: &Heap, block: NonNull<u8>) -> Option<NonNull<u8>> {
    let _unlocked = heap.unlock();
    if let Some(history) = heap.begin_history(block.as_ptr() as usize) {
        history.allocated.set(&Trace::capture());
        trap::arm();
    }
    Some(block)
}

/// Comes first, so that the history is whole by the time the block is inaccessible.
#[inline(always)]
pub(super) fn before_freeing(heap: &Heap, block: *mut u8) {
    if heap.options.sample != 0 {
        note_free(heap, block as usize);
    }
}

#[cold]
#[inline(never)]
fn note_free(heap: &Heap, address: usize) {
    let _unlocked = heap.unlock();
    // A second free must not erase the first.
    if let Some(history) = heap.history(address)
        && heap
            .look_up(address)
            .is_some_and(|(word, _)| word.is_in_use())
    {
        history.freed.set(&Trace::capture());
        trap::arm();
    }
}
