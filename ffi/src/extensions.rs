//! The calls of `guarder.h` that act on the heap.

use core::ffi::{c_int, c_void};

use crate::malloc::slow;
use crate::raw::{self, Request};

#[unsafe(no_mangle)]
extern "C" fn guarder_check_heap() -> usize {
    raw::check_heap()
}

#[unsafe(no_mangle)]
extern "C" fn guarder_malloc_in(partition: u16, size: usize) -> *mut c_void {
    slow::allocate(Request::new(size).partition(partition))
}

#[unsafe(no_mangle)]
extern "C" fn guarder_write_profile(descriptor: c_int) -> c_int {
    raw::write_profile(descriptor).err().unwrap_or(0)
}
