//! The calls that the front ends are built on. Not part of the stable interface.
//!
//! A front end tries [`Fast`], and if that declines, calls its namesake here. None of these touches `errno`.

use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::Acquire;

pub use super::fast::Fast;
use super::routine::Routine;
use super::{failure, partition, sample, start, thread};
pub use crate::diagnose::Access;
use crate::diagnose::{Fault, Report, Stats};
pub use crate::heap::{Claim, Request};
use crate::settings::Options;
pub use crate::site::Caller;
pub use crate::slot::Family;
pub use crate::sys::exports;

/// What a heap that C code starts is built on.
static BASE: Options = Options::new();

/// Reads the options and takes over libc's names now, rather than at the first call. A mistake in
/// the options ends the process.
pub fn read_settings() {
    _ = start::settle(&BASE);
}

/// Whether the program is to use the system's allocator.
#[inline(always)]
pub fn hands_back() -> bool {
    start::hands_back(&BASE)
}

/// Whether a block must be freed as its family is.
pub fn checks_families() -> bool {
    start::heap(&BASE).is_some_and(|heap| heap.options.strict_delete)
}

/// `None` when memory is exhausted.
#[inline(always)]
pub fn allocate(request: Request, caller: &Caller) -> Option<NonNull<u8>> {
    match Routine::get() {
        Some(routine) => routine.allocate(request, caller),
        None => allocate_generally(request, caller),
    }
}

#[inline(never)]
pub(super) fn allocate_generally(request: Request, caller: &Caller) -> Option<NonNull<u8>> {
    let heap = start::heap(&BASE)?;
    let request = partition::assign(heap, request, caller)?;
    let block = thread::with_cache(heap, |cache| heap.allocate(cache, request));
    sample::after_allocating(heap, block)
}

/// Frees `block`, or reports why it cannot be freed.
///
/// # Safety
/// If `block` is live, the caller gives it up.
#[inline(always)]
pub unsafe fn free(block: *mut u8, claim: Claim) {
    // SAFETY: the caller's promise.
    unsafe {
        match Routine::get() {
            Some(routine) => routine.free(block, claim),
            None => free_generally(block, claim),
        }
    }
}

#[inline(never)]
pub(super) unsafe fn free_generally(block: *mut u8, claim: Claim) {
    if let Some(heap) = start::heap(&BASE) {
        sample::before_freeing(heap, block);
        // SAFETY: the caller's promise.
        thread::with_cache(heap, |cache| unsafe {
            heap.free(cache, block as usize, claim)
        });
    }
}

/// `request` has the block's alignment, or less. On `None` the block is as it was.
///
/// # Safety
/// If `block` is live and this succeeds, the caller gives it up.
#[inline(always)]
pub unsafe fn resize(block: *mut u8, claim: Claim, request: Request) -> Option<NonNull<u8>> {
    // SAFETY: the caller's promise.
    unsafe {
        match Routine::get() {
            Some(routine) => routine.resize(block, claim, request),
            None => resize_generally(block, claim, request),
        }
    }
}

#[inline(never)]
pub(super) unsafe fn resize_generally(
    block: *mut u8,
    claim: Claim,
    request: Request,
) -> Option<NonNull<u8>> {
    let heap = start::heap(&BASE)?;
    sample::before_freeing(heap, block);
    // SAFETY: the caller's promise.
    let resized = thread::with_cache(heap, |cache| unsafe {
        heap.resize(cache, block as usize, claim, request)
    });
    sample::after_allocating(heap, resized)
}

/// The size that was requested, or zero if `block` is not a live block.
pub fn usable_size(block: *const u8) -> usize {
    let found = start::started().and_then(|heap| heap.look_up(block as usize));
    let live = found.filter(|(word, found)| word.is_in_use() && found.start == block as usize);
    live.map_or(0, |(_, block)| block.size)
}

/// The bytes from `pointer` to the end of its block: zero if it is in the heap but in no live
/// block, and `None` if that cannot be told.
#[inline]
pub fn object_size(pointer: *const u8) -> Option<usize> {
    start::started()?.bytes_left(pointer as usize)
}

/// The fast path of [`check_access`], for `len` bytes at each pointer.
#[inline(always)]
pub fn surely_fit<const N: usize>(pointers: [*const u8; N], len: usize) -> bool {
    start::started().is_none_or(|heap| heap.surely_fit(pointers.map(|it| it as usize), len))
}

/// Reports an access of `len` bytes that leaves its block. Returns how many of them are in order.
#[inline(never)]
pub fn check_access(pointer: *const u8, len: usize, access: Access) -> usize {
    let left = object_size(pointer).unwrap_or(len).min(len);
    let start = pointer as usize;
    if let Some(heap) = start::started().filter(|_| left < len)
        && let Some(fault) = heap.explain(start + left)
    {
        let (access, requested) = (Some(access), Some(start..start.saturating_add(len)));
        failure::handle(
            heap,
            &Fault {
                access,
                requested,
                ..fault
            },
        );
    }
    left
}

/// Calls `hook` after each fault. `data` is kept for it among the metadata.
pub fn set_fault_hook(hook: Option<fn(&Report)>, data: *mut ()) {
    if let Some(heap) = start::heap(&BASE) {
        failure::set_hook(heap, hook, data);
    }
}

/// What was given to [`set_fault_hook`].
pub fn fault_hook_data() -> *mut () {
    start::started().map_or(ptr::null_mut(), |heap| {
        let _unlocked = heap.unlock();
        heap.journal().hook_data.load(Acquire)
    })
}

/// Gives idle pages back to the kernel. False if there were none.
pub fn trim() -> bool {
    start::started().is_some_and(|heap| thread::with_cache(heap, |cache| heap.trim(cache)))
}

/// Checks every block and free slot, reports each fault, and returns their number.
pub fn check_heap() -> usize {
    let Some(heap) = start::started() else {
        return 0;
    };
    heap.faults()
        .inspect(|fault| failure::handle(heap, fault))
        .count()
}

/// Counts the heap, but not its pages: that takes a system call which sandboxes may forbid.
pub fn stats() -> Stats {
    start::started()
        .map(|heap| heap.stats())
        .unwrap_or_default()
}

/// As [`stats`], with resident and released bytes, and pools.
pub fn stats_with_pages() -> Stats {
    let mut stats = stats();
    if let Some(heap) = start::started() {
        heap.count_pages(&mut stats);
        heap.count_pools(&mut stats);
    }
    stats
}
