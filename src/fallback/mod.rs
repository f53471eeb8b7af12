//! The Rust interface where guarder cannot run. It forwards to the system's allocator.
//!
//! It shares only the settings and the findings with the real thing, so that no change to the heap
//! can break another platform's build. `tests/fallback.rs` holds the two to the same signatures.

mod allocator;
#[cfg(feature = "allocator-api2")]
#[path = "../process/partition_allocator.rs"]
mod partition_allocator;

use core::fmt;

use crate::findings::{Report, Stats, Trace};
pub use allocator::Guarder;
#[cfg(feature = "allocator-api2")]
pub use partition_allocator::PartitionAllocator;

// No fault is found and no code is named on this target, so these have little to show.

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "guarder: {}", self.fault)
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_figures(out)
    }
}
