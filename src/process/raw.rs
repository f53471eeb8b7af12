//! The calls that the front ends are built on. Not part of the stable interface.
//!
//! A front end tries [`fast`], and if that declines, calls its namesake here. None of these touches
//! `errno`.

use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::Acquire;

pub use super::access::{
    Glance, check_access, check_copy, is_readable, object_size, shortfall, surely_fit, usable_size,
};
pub use super::fast;
pub use super::log::{before_changing_root, before_entering_sandbox};
use super::runtime::Runtime;
pub use super::trap::{note_new_handler, without_our_handler};
use super::{failure, history, partition, profile, start, thread};
use crate::diagnose::{Report, Stats, census, pool_census};
use crate::heap::Cache;
use crate::heap::fast::Reach;
pub use crate::heap::slot::Family;
pub use crate::heap::{Access, Expected, Request, Totals};
use crate::modes::profile::Sample;
pub use crate::modes::sites::Caller;
use crate::settings::Options;
pub use crate::sys::module::with_constants_writable;
pub use crate::sys::{Scratch, exports, syscall};

/// What a heap that C code starts is built on.
static BASE: Options = Options::new();

/// Reads the options now, rather than at the first call. A mistake in
/// the options ends the process.
pub fn read_settings() {
    if start::settle(&BASE).sweep {
        // It needs files that the program may be unable to open by its first call.
        start::runtime(&BASE);
    }
}

/// Points libc's names of the `malloc` family at ours, if that is wanted and not yet done. A front
/// end that wins the loader's functions must call this before it passes any of them on.
pub fn take_over_libc_names() {
    start::take_over_libc_names(&BASE);
}

/// Whether the program is to use the system's allocator.
#[inline(always)]
pub fn hands_back() -> bool {
    start::hands_back(&BASE)
}

/// Whether a block must be freed as its family is.
pub fn checks_families() -> bool {
    start::runtime(&BASE).is_some_and(|runtime| runtime.heap.options.strict_delete)
}

/// `None` when memory is exhausted.
#[inline(always)]
pub fn allocate(request: Request, caller: &Caller) -> Option<NonNull<u8>> {
    if let Some(block) = fast::allocate_within(Reach::Offset, request) {
        return Some(block);
    }
    let runtime = start::runtime(&BASE)?;
    allocate_in(runtime, partition::assign(runtime, request, caller)?)
}

#[inline(never)]
fn allocate_in(runtime: &'static Runtime, request: Request) -> Option<NonNull<u8>> {
    // SAFETY: the runtime does not re-enter the allocator.
    let block = unsafe {
        thread::with_cache(
            runtime,
            #[inline(always)]
            |cache| runtime.allocate(cache, request),
        )
    };
    match runtime.takes_stacks {
        true => note_new_block(runtime, block?, request.size),
        false => block,
    }
}

#[inline(never)]
fn note_new_block(runtime: &Runtime, block: NonNull<u8>, size: usize) -> Option<NonNull<u8>> {
    profile::after_allocating(runtime, block, size);
    history::after_allocating(runtime, Some(block))
}

#[inline(never)]
fn note_old_block(runtime: &Runtime, block: *mut u8) -> Option<Sample> {
    history::before_freeing(runtime, block);
    profile::before_freeing(runtime, block)
}

/// Frees `block`, or reports why it cannot be freed.
///
/// # Safety
/// If `block` is live, the caller gives it up.
#[inline(always)]
pub unsafe fn free(block: *mut u8, expected: Expected) {
    // SAFETY: the caller's promise.
    unsafe {
        fast::free_within(Reach::Offset, block, expected)
            .unwrap_or_else(|| free_any(block, expected))
    }
}

#[inline(never)]
unsafe fn free_any(block: *mut u8, expected: Expected) {
    if let Some(runtime) = start::runtime(&BASE) {
        if runtime.takes_stacks {
            note_old_block(runtime, block);
        }
        // SAFETY: as in `allocate_in`, and the caller's promise.
        unsafe {
            thread::with_cache(
                runtime,
                #[inline(always)]
                |cache| runtime.free(cache, block as usize, expected),
            )
        };
    }
}

/// `request` has the block's alignment, or less. On `None` the block is as it was.
///
/// # Safety
/// If `block` is live and this succeeds, the caller gives it up.
#[inline(never)]
pub unsafe fn resize(block: *mut u8, expected: Expected, request: Request) -> Option<NonNull<u8>> {
    let runtime = start::runtime(&BASE)?;
    // SAFETY: the caller's promise.
    unsafe {
        match runtime.takes_stacks {
            true => resize_and_record(runtime, block, expected, request),
            false => resize_in(runtime, block, expected, request),
        }
    }
}

#[inline(always)]
unsafe fn resize_in(
    runtime: &'static Runtime,
    block: *mut u8,
    expected: Expected,
    request: Request,
) -> Option<NonNull<u8>> {
    // SAFETY: as in `allocate_in`, and the caller's promise.
    unsafe {
        thread::with_cache(
            runtime,
            #[inline(always)]
            |cache| runtime.resize(cache, block as usize, expected, request),
        )
    }
}

#[inline(never)]
unsafe fn resize_and_record(
    runtime: &'static Runtime,
    block: *mut u8,
    expected: Expected,
    request: Request,
) -> Option<NonNull<u8>> {
    let sample = note_old_block(runtime, block);
    // SAFETY: the caller's promise.
    let Some(resized) = (unsafe { resize_in(runtime, block, expected, request) }) else {
        profile::after_failing_to_resize(runtime, block, sample);
        return None;
    };
    note_new_block(runtime, resized, request.size)
}

/// Calls `hook` after each fault. `data` is kept for it among the metadata.
pub fn set_fault_hook(hook: Option<fn(&Report)>, data: *mut ()) {
    if let Some(runtime) = start::runtime(&BASE) {
        failure::set_hook(runtime, hook, data);
    }
}

/// What was given to [`set_fault_hook`].
pub fn fault_hook_data() -> *mut () {
    start::started().map_or(ptr::null_mut(), |runtime| {
        let _unlocked = runtime.unlock();
        runtime.journal.hook_data.load(Acquire)
    })
}

/// Runs one of the heap's own methods, if it has been made.
fn with_heap<T: Default>(work: impl FnOnce(&Runtime, &mut Cache) -> T) -> T {
    start::started().map_or_else(T::default, |runtime| {
        // SAFETY: no method of the heap re-enters the allocator.
        unsafe { thread::with_cache(runtime, |cache| work(runtime, cache)) }
    })
}

/// Gives idle pages back to the kernel. False if there were none.
pub fn trim() -> bool {
    with_heap(|runtime, cache| runtime.heap.trim(cache))
}

/// Verifies the slots that have been freed.
pub(super) fn inspect_at_exit() {
    with_heap(|runtime, cache| runtime.heap.inspect_at_exit(cache));
}

/// Unmaps all that is idle.
pub fn reclaim() {
    with_heap(|runtime, cache| runtime.heap.reclaim(cache));
}

/// From now on, gives pages back only to [`trim`], or at a limit.
pub fn keep_pages() {
    start::runtime(&BASE);
    with_heap(|runtime, _| runtime.heap.keep_pages());
}

/// Makes every page of every block and slot resident.
pub fn populate() {
    with_heap(|runtime, _| runtime.heap.populate_all());
}

/// Takes the same short time for any heap.
pub fn totals() -> Totals {
    with_heap(|runtime, cache| runtime.heap.totals(cache))
}

/// Checks every block and free slot, reports each fault, and returns their number.
pub fn check_heap() -> usize {
    let Some(runtime) = start::started() else {
        return 0;
    };
    let mut faults = runtime.heap.faults();
    let next = || {
        let _unlocked = runtime.unlock();
        faults.next()
    };
    core::iter::from_fn(next)
        .inspect(|fault| failure::handle(runtime, fault))
        .count()
}

/// Writes the heap profile to an open file. The error is a number as in `errno`.
pub fn write_profile(descriptor: i32) -> Result<(), i32> {
    start::runtime(&BASE);
    profile::write(descriptor)
}

/// Counts the heap, but not its pages: that takes system calls which a sandbox may forbid.
pub fn stats() -> Stats {
    start::started().map_or_else(Stats::default, |runtime| {
        let _unlocked = runtime.unlock();
        runtime.stats()
    })
}

/// As [`stats`], with resident and released bytes, and pools.
pub fn stats_with_pages() -> Stats {
    let mut stats = stats();
    if let Some(runtime) = start::started() {
        let _unlocked = runtime.unlock();
        census::count_pages(&runtime.heap, &mut stats);
        pool_census::count(&runtime.heap, &mut stats, |number| {
            partition::describe(runtime, number)
        });
    }
    stats
}
