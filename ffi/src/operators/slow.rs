//! The operators' slow paths: a replaced operator, and a failure.

use core::ffi::c_void;
use core::ptr;

use super::binding::{self, BOUND, Mode};
use super::unwinding::{self, Next};
use super::{Form, runtime};
use crate::malloc;
use crate::raw::{self, Caller, Expected, Family, Request};

/// One try, which returns null on failure. `wrappers` counts our frames above the one that this
/// is inlined in.
#[inline(always)]
fn allocate(size: usize, align: usize, form: Form, wrappers: u32) -> *mut c_void {
    if !align.is_power_of_two() {
        return ptr::null_mut();
    }
    let Some(family) = family(form) else {
        return allocate_by_name(size.max(1), align, form);
    };
    let request = Request::new(size).aligned(align).family(family);
    // SAFETY: the caller is used only within this call.
    malloc::slow::or_out_of_memory(raw::allocate(request, &unsafe { Caller::here(wrappers) }))
}

fn allocate_by_name(size: usize, align: usize, form: Form) -> *mut c_void {
    match form.single() {
        Form::Single => (BOUND.malloc)(size),
        _ => (size.checked_next_multiple_of(align))
            .map_or(ptr::null_mut(), |size| (BOUND.aligned_alloc)(align, size)),
    }
}

/// What the heap is told of the operator, or `None` if the call must be forwarded.
fn family(form: Form) -> Option<Family> {
    match binding::mode() {
        Mode::Direct => Some(form.family()),
        Mode::Unlabelled => Some(Family::Malloc),
        Mode::Forwarding => None,
    }
}

/// One round of a throwing `new`. Whatever may throw is left for the caller to call.
pub(super) extern "C" fn step(size: usize, align: usize, form: Form, next: &mut Next) {
    if form != form.single() && binding::may_be_replaced(form.single()) {
        let single = binding::new(form.single());
        *next = Next::finish_with(single as *const (), [size, align, 0]);
        return;
    }
    let block = allocate(size, align, form, 1);
    *next = if !block.is_null() {
        Next::give(block)
    } else if let Some(handler) = runtime::new_handler() {
        Next::retry_after(handler)
    } else {
        runtime::throw_bad_alloc()
    };
}

#[inline(never)]
pub(super) extern "C" fn new_nothrow(size: usize, align: usize, form: Form) -> *mut c_void {
    if !binding::may_be_replaced(form) && !binding::may_be_replaced(form.single()) {
        let block = allocate(size, align, form, 0);
        if !block.is_null() || runtime::new_handler().is_none() {
            return block;
        }
    }
    unwinding::null_if_thrown(size, align, binding::new(form))
}

/// # Safety
/// The block is null, or the caller's to give up.
#[inline(never)]
pub(super) unsafe extern "C" fn delete(block: *mut c_void, align: usize, form: Form) {
    // SAFETY: the caller's promise; the mode is the one that the block was allocated under.
    unsafe {
        match family(form) {
            Some(_) if block.is_null() => {}
            Some(family) => raw::free(block.cast(), Expected::new(family)),
            None if form == form.single() => (BOUND.free)(block),
            None => binding::delete(form.single())(block, align),
        }
    }
}

/// # Safety
/// The block is null, or the caller's to give up.
#[inline(never)]
pub(super) unsafe extern "C" fn delete_sized(
    block: *mut c_void,
    size: usize,
    align: usize,
    form: Form,
) {
    // Whoever allocated it, an object cannot be larger than the block that it lies in.
    let too_large = || raw::object_size(block.cast()).is_some_and(|room| room < size);
    // SAFETY: the caller's promise; the mode is the one that the block was allocated under.
    unsafe {
        match family(form) {
            Some(_) if block.is_null() => {}
            Some(family) => raw::free(block.cast(), Expected::new(family).at_most(size)),
            None if too_large() => raw::free(block.cast(), Expected::MALLOC.at_most(size)),
            None => binding::delete(form)(block, align),
        }
    }
}
