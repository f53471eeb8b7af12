//! The Rust interface where guarder cannot run. It forwards to the system's allocator.
//!
//! It shares only the settings with the real thing, so that no change to the heap can break another
//! platform's build. `tests/fallback.rs` holds the two interfaces to the same signatures.

mod allocator;
mod report;
mod stats;

pub use allocator::Guarder;
pub use report::{Block, Fault, FaultKind, Report, Trace};
pub use stats::{ClassStats, Partition, PoolStats, Stats};
