//! Figures about the pools of call sites and named partitions.

use core::fmt;

/// Whose addresses a pool has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Partition {
    /// One that the program named.
    Named(u16),
    /// One of the buckets of `sites=N`, counted from 1.
    Bucket(u32),
    /// A site of `sites=exact`, by a code address within its outermost call.
    Site(usize),
}

/// The part of [`Stats`](crate::Stats) that one size class of one partition accounts for.
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();
///
/// let key = ALLOCATOR.in_partition(1, || std::hint::black_box(vec![1_u8; 32]));
/// let stats = ALLOCATOR.stats();
/// assert!(stats.largest_pools().any(|pool| pool.live_bytes == key.len()));
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PoolStats {
    /// Whose pool it is.
    pub partition: Partition,
    /// As in [`ClassStats`](crate::ClassStats), or zero for all the partition's large blocks.
    pub slot_size: usize,
    /// Blocks allocated and not freed.
    pub live_blocks: usize,
    /// The sum of their requested sizes.
    pub live_bytes: usize,
    /// Physical memory behind the slots or blocks.
    pub resident_bytes: usize,
}

impl PoolStats {
    pub(super) fn write_json(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        let (kind, number) = self.partition.parts();
        write!(
            out,
            r#"{{"{kind}":{number},"slot_size":{},"live_blocks":{},"live_bytes":{},"resident_bytes":{}}}"#,
            self.slot_size, self.live_blocks, self.live_bytes, self.resident_bytes
        )
    }
}

impl Partition {
    pub(crate) fn parts(self) -> (&'static str, usize) {
        match self {
            Self::Named(name) => ("partition", name.into()),
            Self::Bucket(bucket) => ("bucket", bucket as usize),
            Self::Site(address) => ("site", address),
        }
    }
}
