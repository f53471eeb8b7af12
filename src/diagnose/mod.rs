//! What the allocator tells people: faults, backtraces and statistics. Nothing here allocates.

mod demangle;
mod fault;
mod journal;
mod pools;
mod stats;
mod stop;
mod symbols;
mod text;
mod trace;

pub use fault::{Access, Block, Fault, FaultKind};
pub(crate) use journal::Journal;
pub use pools::{Partition, PoolStats};
pub use stats::{ClassStats, Stats};
pub(crate) use stop::{log_stops_by, stop};
pub use text::Report;
pub(crate) use trace::History;
pub use trace::Trace;
