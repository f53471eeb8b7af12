//! How much the heap holds, in constant time.

use core::sync::atomic::Ordering::Relaxed;

use super::{Cache, Heap};

/// What the heap holds, as far as its threads have told. Small blocks count as their slots.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// The bytes of the slots that have blocks.
    pub slot_bytes: usize,
    /// Address space for slots.
    pub mapped_bytes: usize,
    /// Blocks that have pages of their own.
    pub large_blocks: usize,
    /// The sum of their sizes.
    pub large_bytes: usize,
}

impl Heap {
    /// The bytes of all blocks. Each thread's lists may add a little.
    pub fn bytes_in_use(&self) -> usize {
        self.slot_bytes() + self.shared.large.totals().1
    }

    pub(super) fn slot_bytes(&self) -> usize {
        self.shared.bytes_out.load(Relaxed).max(0) as usize
    }

    /// Exact for the thread of `cache`. Other threads' lists count as blocks.
    pub fn totals(&self, cache: &mut Cache) -> Totals {
        let out = self.shared.bytes_out.load(Relaxed) + cache.local.bytes_out;
        let (large_blocks, large_bytes) = self.shared.large.totals();
        Totals {
            slot_bytes: (out.max(0) as usize).saturating_sub(cache.bytes_held(self)),
            mapped_bytes: self.mapped_bytes(),
            large_blocks,
            large_bytes,
        }
    }

    /// The bytes of all regions.
    pub fn mapped_bytes(&self) -> usize {
        self.regions().mapped()
    }
}
