//! Room to work in, for code that has no heap and may have little stack.

use core::slice;

use super::pages::{self, Access, Span};

/// A mapping of zeroes, unmapped on drop.
pub struct Scratch(Span);

impl Scratch {
    /// `None` if the kernel refuses.
    pub fn new(length: usize) -> Option<Self> {
        pages::map(0, length, Access::ReadWrite).ok().map(Self)
    }

    /// All of it.
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping lasts until drop, and nothing else refers to it.
        unsafe { slice::from_raw_parts_mut(self.0.start as *mut u8, self.0.len) }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no longer borrowed.
        unsafe { pages::unmap(self.0) }
    }
}
