//! What the allocator tells people: faults, backtraces and statistics. Nothing here allocates.

pub(crate) mod census;
mod demangle;
mod entry;
mod escape;
mod fault;
mod frame;
mod journal;
mod json;
pub(crate) mod log;
pub(crate) mod pool_census;
mod pools;
mod signature;
mod spare;
mod stats;
pub(crate) mod status;
mod stop;
mod symbols;
mod text;
mod time;
mod trace;

pub use crate::heap::{Access, Block, Fault, FaultKind};
pub(crate) use entry::Entry;
pub(crate) use journal::Journal;
pub use pools::{Partition, PoolStats};
pub use stats::{ClassStats, Stats};
pub(crate) use stop::stop;
pub use text::Report;
pub(crate) use time::Time;
pub(crate) use trace::History;
pub use trace::Trace;
