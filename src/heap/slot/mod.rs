//! Slots and the bytes in them. Touches a program's memory, and decides nothing.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
mod bag;
pub(crate) mod bytes;
mod checks;
mod life;
mod word;

pub(crate) use bag::{Bag, PoolKey, Slot};
pub(crate) use checks::{Checks, Depth};
pub(crate) use life::{Custody, Live, Ready, Vacant, Witness};
pub use word::Family;
pub(crate) use word::{State, Word, WordCell};

/// Chooses the quickest way to read and zero bytes.
pub(crate) fn detect_processor() {
    #[cfg(target_arch = "x86_64")]
    avx2::detect();
}
