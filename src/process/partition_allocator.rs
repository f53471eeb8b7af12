//! A named partition as an allocator for one collection. The fallback compiles this file too.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use allocator_api2::alloc::{AllocError, Allocator};

use super::Guarder;

/// Allocates at addresses that only one partition ever uses. [`Guarder::partition`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct PartitionAllocator<'a> {
    guarder: &'a Guarder,
    name: u16,
}

impl Guarder {
    /// An allocator for the partition `name`, so that a collection keeps to those addresses
    /// wherever it grows. It need not be the global allocator. Needs the `allocator-api2` feature.
    ///
    /// ```
    /// static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();
    /// const SECRETS: u16 = 1;
    ///
    /// let mut key = allocator_api2::vec::Vec::new_in(ALLOCATOR.partition(SECRETS));
    /// key.extend_from_slice(b"correct horse");
    /// assert_eq!(ALLOCATOR.object_size(key.as_ptr()), Some(key.capacity()));
    /// ```
    pub const fn partition(&self, name: u16) -> PartitionAllocator<'_> {
        PartitionAllocator {
            guarder: self,
            name,
        }
    }
}

// SAFETY: every copy uses the process's one heap, and a block lasts until it is deallocated.
#[allow(unsafe_code)]
unsafe impl Allocator for PartitionAllocator<'_> {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let block = match layout.size() {
            0 => ptr::without_provenance_mut(layout.align()),
            // SAFETY: the layout is not empty.
            _ => (self.guarder).in_partition(self.name, || unsafe { self.guarder.alloc(layout) }),
        };
        NonNull::new(ptr::slice_from_raw_parts_mut(block, layout.size())).ok_or(AllocError)
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        if layout.size() != 0 {
            // SAFETY: the caller gives up a block from `allocate`, which had this very size.
            unsafe { self.guarder.dealloc(block.as_ptr(), layout) }
        }
    }
}
