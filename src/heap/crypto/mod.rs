//! The two secrets' uses: a MAC for canaries, and a generator for every random choice.

#[cfg(target_arch = "x86_64")]
mod aes_ni;
mod mac;
mod random;

pub(crate) use mac::{Mac, MacKey, Tag};
pub(crate) use random::Random;
