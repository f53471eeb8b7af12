//! A hardened memory allocator for 64-bit Linux.
//!
//! ```
//! use guarder::Guarder;
//!
//! #[global_allocator]
//! static ALLOCATOR: Guarder = Guarder::new();
//! ```
//!
//! A double free, an overflow or a write after free now stops the program with a report.
//! [`Options`] trades time and memory for protection.

#![no_std]

#[cfg(not(all(
    target_os = "linux",
    target_pointer_width = "64",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64"),
)))]
compile_error!("guarder supports only 64-bit Linux, on x86-64 and little-endian AArch64");

#[cfg(any(test, fuzzing))]
extern crate std;

// The layers, from the top. Each imports only from those after it.

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod model; // what tests and fuzzers hold the heap to

#[cfg(feature = "malloc")]
mod malloc; // C's entry points

mod process; // start-up, threads, fork, the front ends' calls; the only place that dies

mod heap; // allocate, free, resize

mod cache; // each thread's buffers

mod server; // the ledger in another process, and seals on what stays in this one

mod site; // call site -> partition

mod slot; // touches a program's memory, decides nothing

mod ledger; // decides which slots are lent, touches no program's memory

mod space; // address space: regions, guards, the map, memory for metadata

mod diagnose; // faults and statistics

mod crypto; // AES-CMAC and ChaCha

mod settings; // every setting, the presets and their parser

mod sys; // the kernel, libc and assembly

pub use diagnose::{
    Block, ClassStats, Fault, FaultKind, Partition, PoolStats, Report, Stats, Trace,
};
pub use process::Guarder;
#[doc(hidden)]
pub use process::raw;
pub use settings::{LogFormat, Metadata, OnError, Options, Quarantine, Sites};

/// The manual's examples run as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/options.md")]
#[doc = include_str!("../docs/reports.md")]
struct Manual;
