//! Address space: where mappings go, who owns an address, and memory for metadata.

#![allow(unsafe_code)]

mod arena;
mod directory;
mod guards;
mod map;
mod regions;
mod ring;
mod stack;
mod table;
mod window;

pub(crate) use arena::{Arena, Shield};
pub(crate) use directory::Directory;
pub(crate) use guards::{Cover, Guards};
pub(crate) use map::{AddressMap, Entry};
pub(crate) use regions::Regions;
pub(crate) use ring::Ring;
pub(crate) use stack::Stack;
pub(crate) use table::Table;

pub(crate) use super::class::GRANULE;
