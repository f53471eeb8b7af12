//! What an entry point jumps to when the fast path declines.
//!
//! These stay out of line and take their arguments in registers, so that the entry points need
//! no stack frame for them.

use core::ffi::{c_int, c_void};
use core::hint::black_box;
use core::ptr::{self, NonNull};

use super::{ORDINARY_ALIGNMENT, system};
use crate::raw::{self, Caller, Expected, Request};

#[cold]
pub(super) fn fail(error: c_int) -> *mut c_void {
    // SAFETY: every thread has an `errno`.
    unsafe { *libc::__errno_location() = error };
    ptr::null_mut()
}

pub(crate) fn or_out_of_memory(block: Option<NonNull<u8>>) -> *mut c_void {
    block.map_or_else(|| fail(libc::ENOMEM), |block| block.as_ptr().cast())
}

/// Inlined, so that the call site is read from the frame that the program called.
#[inline(always)]
pub(crate) fn allocate(request: Request) -> *mut c_void {
    match system::get() {
        // SAFETY: the caller is used only within this call.
        None => or_out_of_memory(raw::allocate(request, &unsafe { Caller::here(0) })),
        Some(system) if request.zeroed => (system.calloc)(1, request.size),
        Some(system) if request.align() <= ORDINARY_ALIGNMENT => (system.malloc)(request.size),
        Some(system) => (system.memalign)(request.align(), request.size),
    }
}

#[inline(never)]
pub(super) extern "C" fn malloc(size: usize) -> *mut c_void {
    allocate(Request::new(size))
}

#[inline(never)]
pub(super) extern "C" fn calloc(size: usize) -> *mut c_void {
    allocate(Request::new(size).zeroed())
}

/// Rounds an odd alignment up to a power of two, as glibc does.
#[inline(never)]
pub(super) extern "C" fn memalign(align: usize, size: usize) -> *mut c_void {
    match align.checked_next_power_of_two() {
        Some(align) => allocate(Request::new(size).aligned(align)),
        None => fail(libc::EINVAL),
    }
}

pub(super) fn valloc(size: usize) -> *mut c_void {
    memalign(page_size(), size)
}

pub(super) fn pvalloc(size: usize) -> *mut c_void {
    match size.checked_next_multiple_of(page_size()) {
        Some(size) => valloc(size),
        None => fail(libc::ENOMEM),
    }
}

fn page_size() -> usize {
    // SAFETY: reads what the kernel passed at start-up, which always has this entry.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// # Safety
/// The block is null, or the caller's to give up.
#[inline(always)]
unsafe fn release(block: *mut c_void, expected: Expected) {
    if block.is_null() {
        return;
    }
    // SAFETY: the caller's promise; one allocator serves the whole run.
    unsafe {
        match system::get() {
            None => raw::free(block.cast(), expected),
            Some(system) => (system.free)(block),
        }
    }
}

/// # Safety
/// As for C's `free`.
#[inline(never)]
pub(super) unsafe extern "C" fn free(block: *mut c_void) {
    // SAFETY: the caller's promise.
    unsafe { release(block, Expected::MALLOC) }
}

/// # Safety
/// As for C's `free`. If the program has a `free` of its own, the block is that one's.
pub(super) unsafe fn free_sized(block: *mut c_void, size: usize) {
    let bound_free = black_box(super::free as unsafe extern "C" fn(_));
    // SAFETY: the caller's promise.
    unsafe {
        if system::free_arrives_here(bound_free as *const ()) {
            release(block, Expected::MALLOC.exactly(size));
        } else {
            bound_free(block);
        }
    }
}

/// # Safety
/// As for C's `realloc`. A size of zero frees the block, as in glibc.
#[inline(never)]
pub(super) unsafe extern "C" fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    if block.is_null() {
        return malloc(size);
    }
    // SAFETY: the caller's promise; one allocator serves the whole run.
    unsafe {
        if let Some(system) = system::get() {
            (system.realloc)(block, size)
        } else if size == 0 {
            free(block);
            ptr::null_mut()
        } else {
            or_out_of_memory(raw::resize(
                block.cast(),
                Expected::MALLOC,
                Request::new(size),
            ))
        }
    }
}
