//! `Guarder`, as a name for the system's allocator.

#![allow(unsafe_code)]

extern crate std;

use std::alloc::{GlobalAlloc, Layout, System};

use super::{Report, Stats};
use crate::settings::Options;

/// The allocator. On this target it forwards to [`System`], and protects nothing.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Guarder {}

impl Guarder {
    /// The system's allocator.
    pub const fn new() -> Self {
        Self {}
    }

    /// The same: options have no effect on this target.
    pub const fn with_options(_options: Options) -> Self {
        Self {}
    }

    /// Whether guarder serves the allocations, which on this target it never does.
    pub fn is_active(&self) -> bool {
        false
    }

    /// Runs `work`. This target has no partitions.
    pub fn in_partition<T>(&self, _name: u16, work: impl FnOnce() -> T) -> T {
        work()
    }

    /// Checks nothing on this target, and so finds no faults.
    pub fn check_heap(&self) -> usize {
        0
    }

    /// Does nothing on this target.
    pub fn trim(&self) {}

    /// Every figure is zero on this target.
    pub fn stats(&self) -> Stats {
        Stats::default()
    }

    /// Zero on this target.
    pub fn live_bytes(&self) -> usize {
        0
    }

    /// Zero on this target.
    pub fn peak_bytes(&self) -> usize {
        0
    }

    /// `None` on this target.
    pub fn profile(&self) -> Option<impl Iterator<Item = u8> + use<>> {
        None::<core::iter::Empty<u8>>
    }

    /// `None` on this target, where no pointer is guarder's.
    pub fn object_size<T: ?Sized>(&self, _pointer: *const T) -> Option<usize> {
        None
    }

    /// The hook is never called on this target.
    pub fn set_fault_hook(&self, _hook: Option<fn(&Report)>) {}
}

// SAFETY: every call goes unchanged to `System`, which has the same contract.
unsafe impl GlobalAlloc for Guarder {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller gives a layout that is not empty.
        unsafe { System.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller gives a layout that is not empty.
        unsafe { System.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's block came from here, and so from `System`.
        unsafe { System.dealloc(block, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's block came from here, and so from `System`.
        unsafe { System.realloc(block, layout, size) }
    }
}
