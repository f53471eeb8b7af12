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
//!
//! The crate has three features to choose from:
//!
//! - `allocator-api2` adds `Guarder::partition`, an allocator that keeps a collection apart.
//! - `fallback` lets it compile where guarder cannot run, such as on macOS, on Windows and under
//!   Miri. There it forwards to the system's allocator, and [`Guarder::is_active`] is false.
//! - `malloc` defines C's `malloc` in the executable, so that its C and C++ code is covered too.

#![no_std]

#[cfg(any(test, fuzzing))]
extern crate std;

/// Keeps one of two lists of items. Under this name, rustfmt still finds the modules in them.
macro_rules! cfg_if {
    (if #[cfg($condition:meta)] { $($then:item)* } else { $($otherwise:item)* }) => {
        $(#[cfg($condition)] $then)*
        $(#[cfg(not($condition))] $otherwise)*
    };
}

cfg_if! {
    if #[cfg(all(
        target_os = "linux",
        target_pointer_width = "64",
        target_endian = "little",
        any(target_arch = "x86_64", target_arch = "aarch64"),
        not(miri),
    ))] {
        // The layers, from the top. Each imports only from those after it.

        #[cfg(any(test, fuzzing))]
        #[doc(hidden)]
        pub mod model; // what tests and fuzzers hold the heap to

        #[cfg(feature = "malloc")]
        mod malloc; // C's entry points

        mod process; // start-up, threads, fork, the front ends' calls; the only place that dies

        mod modes; // what the default does without

        mod scan; // reading the program's memory for pointers

        mod diagnose; // reports and statistics

        mod heap; // the core: allocate, free, resize

        mod findings; // faults, backtraces and statistics, as plain values

        mod settings; // every setting, the presets and their parser

        mod sys; // the kernel, libc and assembly

        pub use process::Guarder;
        #[cfg(feature = "allocator-api2")]
        pub use process::PartitionAllocator;
        #[doc(hidden)]
        pub use process::raw;
    } else {
        #[cfg(not(feature = "fallback"))]
        compile_error!(
            "guarder runs only on 64-bit Linux, on x86-64 and little-endian AArch64, and not under \
             Miri. Enable its `fallback` feature to use the system's allocator everywhere else."
        );

        mod fallback; // the same interface, on the system's allocator

        #[allow(dead_code, unused_imports, reason = "no heap makes findings here")]
        mod findings;

        #[allow(dead_code, unused_imports, reason = "no heap reads the settings here")]
        mod settings;

        pub use fallback::Guarder;
        #[cfg(feature = "allocator-api2")]
        pub use fallback::PartitionAllocator;
    }
}

pub use findings::{
    Block, ClassStats, Fault, FaultKind, Partition, PoolStats, Report, Stats, Trace,
};
pub use settings::{
    GuardSide, Leaks, LogFormat, Metadata, OnError, Options, Quarantine, Sites, Tagging,
};

/// The manual's examples run as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/install.md")]
#[doc = include_str!("../docs/memory.md")]
#[doc = include_str!("../docs/options.md")]
#[doc = include_str!("../docs/reports.md")]
struct Manual;
