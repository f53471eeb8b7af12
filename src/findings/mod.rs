//! What a program can learn about its heap, as plain values. Every target has these types.

mod fault;
mod pools;
mod report;
mod stats;

pub use fault::{Access, Block, Fault, FaultKind};
pub use pools::{Partition, PoolStats};
pub use report::{Report, Trace};
pub use stats::{ClassStats, Stats};
