//! The calling thread's stack.

use core::hint::black_box;
use core::{mem, ptr};

use super::pages::Span;
use super::{apart, is_locking, sandbox};

/// As libc knows it. May allocate.
pub(crate) fn own() -> Option<Span> {
    let (mut first, mut len) = (ptr::null_mut(), 0);
    // SAFETY: the attributes are integers, and libc reads them only once it has filled them in.
    unsafe {
        let mut attributes = mem::zeroed();
        if sandbox::is_entered()
            || is_locking()
            || libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) != 0
        {
            return None;
        }
        libc::pthread_attr_getstack(&attributes, &mut first, &mut len);
        libc::pthread_attr_destroy(&mut attributes);
    }
    let start = first as usize;
    Some(Span { start, len })
}

/// Erases the nearest dead frames, if the stack has room. glibc discards those further down when a
/// thread ends.
#[inline(never)]
pub(crate) fn erase_below() {
    const DEPTH: usize = 24 << 10;
    let stack = own().unwrap_or_default();
    let here = &raw const stack as usize;
    if stack.contains(here) && here - stack.start > 2 * DEPTH {
        apart(|| _ = black_box(&mut [0_u8; DEPTH]));
    }
}
