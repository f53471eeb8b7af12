//! guarder for C and C++ programs: `libguarder.so` and `libguarder.a`.

#![cfg_attr(panic = "abort", no_std)]
#![allow(unsafe_code)]

use guarder::raw;

#[cfg(shared_library)]
mod calls;
mod extensions;
#[path = "../../src/malloc/mod.rs"]
mod malloc;
mod operators;
#[cfg(panic = "abort")]
mod panic;
mod reports;
mod start;
