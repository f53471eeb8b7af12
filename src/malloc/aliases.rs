//! glibc's other names for its entry points. Programs that wrap `malloc` call these.

// musl gives some of these names to an allocator that it keeps for itself.
#![cfg(target_env = "gnu")]

use core::ffi::c_void;

use super::slow;

#[unsafe(no_mangle)]
extern "C" fn __libc_malloc(size: usize) -> *mut c_void {
    slow::malloc(size)
}

#[unsafe(no_mangle)]
extern "C" fn __libc_calloc(count: usize, each: usize) -> *mut c_void {
    slow::calloc(count.saturating_mul(each))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __libc_realloc(block: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: the caller's contract is that of `realloc`.
    unsafe { slow::realloc(block, size) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __libc_free(block: *mut c_void) {
    // SAFETY: the caller gives the block up.
    unsafe { slow::free(block) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cfree(block: *mut c_void) {
    // SAFETY: the caller gives the block up.
    unsafe { slow::free(block) }
}

#[unsafe(no_mangle)]
extern "C" fn __libc_memalign(align: usize, size: usize) -> *mut c_void {
    slow::memalign(align, size)
}

#[unsafe(no_mangle)]
extern "C" fn __libc_valloc(size: usize) -> *mut c_void {
    slow::valloc(size)
}

#[unsafe(no_mangle)]
extern "C" fn __libc_pvalloc(size: usize) -> *mut c_void {
    slow::pvalloc(size)
}
