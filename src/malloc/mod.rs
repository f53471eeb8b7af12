//! C's `malloc` family, with glibc's edge cases and `errno`.
//!
//! This folder is compiled into `libguarder.so`, and into the crate itself under its `malloc`
//! feature, so it uses nothing but `raw`.
//!
//! No entry point calls another by name. The executable may define that name itself, and call
//! ours from there.

#![allow(unsafe_code)]

mod aliases;
mod figures;
mod locking;
pub(crate) mod slow;
pub(crate) mod system;

use core::arch::asm;
use core::ffi::{c_int, c_void};
use core::ptr::NonNull;

use crate::raw::{self, Expected, Request, fast};

/// What C promises of every block.
pub(crate) const ORDINARY_ALIGNMENT: usize = 16;

/// Whether the loader bound a name to our definition, rather than to the program's.
/// The entry points that this is asked of lie in one section.
pub(crate) fn is_ours(function: *const ()) -> bool {
    unsafe extern "C" {
        static __start_guarder_entry: u8;
        static __stop_guarder_entry: u8;
    }
    (&raw const __start_guarder_entry..&raw const __stop_guarder_entry).contains(&function.cast())
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "guarder_entry")]
extern "C" fn malloc(size: usize) -> *mut c_void {
    allocate(size)
}

#[inline(always)]
fn allocate(size: usize) -> *mut c_void {
    match fast::allocate(Request::new(size)) {
        Some(block) => block.as_ptr().cast(),
        None => slow::malloc(size),
    }
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "guarder_entry")]
extern "C" fn calloc(count: usize, each: usize) -> *mut c_void {
    let size = count.saturating_mul(each);
    match fast::allocate(Request::new(size).zeroed()) {
        Some(block) => block.as_ptr().cast(),
        None => slow::calloc(size),
    }
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "guarder_entry")]
unsafe extern "C" fn free(block: *mut c_void) {
    // SAFETY: the caller gives the block up.
    unsafe { fast::free(block.cast(), Expected::MALLOC).unwrap_or_else(|| slow::free(block)) }
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "guarder_entry")]
unsafe extern "C" fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: the caller gives the block up, unless null is returned for a size above zero.
    unsafe {
        match block.is_null() {
            true => allocate(size),
            false => match fast::resize(block.cast(), Expected::MALLOC, size) {
                Some(block) => block.as_ptr().cast(),
                None => slow::realloc(block, size),
            },
        }
    }
}

/// Like glibc's, this goes through the program's own `realloc` if there is one.
#[unsafe(no_mangle)]
unsafe extern "C" fn reallocarray(block: *mut c_void, count: usize, each: usize) -> *mut c_void {
    let Some(size) = count.checked_mul(each) else {
        return slow::fail(libc::ENOMEM);
    };
    let mut bound_realloc = realloc as unsafe extern "C" fn(_, _) -> _;
    // SAFETY: does nothing. Unlike `black_box`, it lets the call be a jump, so that `realloc` sees
    // the program's call site.
    unsafe { asm!("/* {} */", inout(reg) bound_realloc, options(pure, readonly, nostack)) };
    // SAFETY: the caller's contract is that of `realloc`.
    unsafe { bound_realloc(block, size) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free_sized(block: *mut c_void, size: usize) {
    // SAFETY: the caller gives the block up.
    unsafe { slow::free_sized(block, size) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free_aligned_sized(block: *mut c_void, _align: usize, size: usize) {
    // SAFETY: the caller gives the block up.
    unsafe { slow::free_sized(block, size) }
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "guarder_entry")]
extern "C" fn aligned_alloc(align: usize, size: usize) -> *mut c_void {
    slow::memalign(align, size)
}

#[unsafe(no_mangle)]
extern "C" fn memalign(align: usize, size: usize) -> *mut c_void {
    slow::memalign(align, size)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(out: *mut *mut c_void, align: usize, size: usize) -> c_int {
    if !align.is_power_of_two() || align < size_of::<usize>() {
        return libc::EINVAL;
    }
    let Some(block) = NonNull::new(slow::allocate(Request::new(size).aligned(align))) else {
        return libc::ENOMEM;
    };
    // SAFETY: the caller passes room for a pointer.
    unsafe { out.write(block.as_ptr()) };
    0
}

#[unsafe(no_mangle)]
extern "C" fn valloc(size: usize) -> *mut c_void {
    slow::valloc(size)
}

#[unsafe(no_mangle)]
extern "C" fn pvalloc(size: usize) -> *mut c_void {
    slow::pvalloc(size)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn malloc_usable_size(block: *mut c_void) -> usize {
    let size = raw::usable_size(block.cast());
    match (size == 0 && !block.is_null()).then(system::get).flatten() {
        // SAFETY: the block came from that allocator.
        Some(system) => unsafe { (system.malloc_usable_size)(block) },
        None => size,
    }
}
