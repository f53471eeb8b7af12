//! Runs the C and C++ programs of `tests/programs/` on `libguarder.so`, each in a fresh process.
//!
//! ```ignore
//! scenario("bugs.c", "double_free").options("preset=strict").dies(SIGABRT, "double free");
//! ```
//!
//! A test that needs a tool, root or namespaces says so as in `#[needs::test(gdb, namespaces)]`.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `CC`, `CXX` | the host's compilers |
//! | `GUARDER_TEST_TARGET` | the Rust target to build the library for, if not the host |
//! | `GUARDER_TEST_TOOLCHAIN` | the folder of a Rust toolchain that has that target |
//! | `GUARDER_TEST_QEMU` | the qemu-user command that runs the programs, with its arguments |
//! | `GUARDER_TEST_LIBRARY` | a library to test in place of building one |

// Every test file compiles this module, and uses only part of it.
#![allow(dead_code, unused_imports)]

mod build;
pub mod fleet;
mod run;

pub use build::{
    Program, archive, cargo, debuggable, dependent, library, program, root, scratch, target,
};
pub use libc::{SIGABRT, SIGSEGV};
pub use run::{Outcome, Scenario, command, emulated};

/// One case of a program in `tests/programs/`, with guarder preloaded.
pub fn scenario(file: &str, case: &str) -> Scenario {
    program(file).case(case)
}

/// Makes a test of each named case of a program, which must exit 0 under each set of options.
#[allow(unused_macros)]
macro_rules! cases_succeed {
    ($file:literal, $options:expr, [$($case:ident $(needs $need:ident)?),* $(,)?]) => {$(
        #[needs::test($($need)?)]
        fn $case() {
            for options in $options {
                let case = $crate::support::scenario($file, stringify!($case));
                case.options(options).succeeds();
            }
        }
    )*};
}
pub(crate) use cases_succeed;
