//! The one heap of a process: start-up, threads, `fork` and exit. The only place that dies.

#![allow(unsafe_code)]

mod access;
mod exit;
mod failure;
pub mod fast;
mod fork;
mod global;
mod history;
mod leaks;
mod libc_names;
mod log;
mod mismatch;
mod partition;
#[cfg(feature = "allocator-api2")]
mod partition_allocator;
mod profile;
pub mod raw;
pub(crate) mod runtime;
mod settings;
mod start;
#[cfg(test)]
mod tests;
mod thread;
mod trap;

pub use global::Guarder;
#[cfg(feature = "allocator-api2")]
pub use partition_allocator::PartitionAllocator;
