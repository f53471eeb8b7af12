//! Slots and the bytes in them. Touches a program's memory, and decides nothing.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
mod bag;
pub(crate) mod bytes;
mod checks;
mod life;
pub(crate) mod state;

pub(crate) use bag::{Bag, PoolKey, Slot};
pub(crate) use checks::{Checks, Depth};
pub(crate) use life::{Live, Ready, Tenancy, Vacant, Witness};
pub use state::Family;
pub(crate) use state::{History, State};
