//! What the default does without. Each mode answers one of the core's questions its own way, and
//! none imports another.

pub(crate) mod leaks; // which blocks has the program lost?
pub(crate) mod pkey; // what surrounds the allocator's own work?
pub(crate) mod profile; // is this block recorded?
pub(crate) mod sample; // does this block get pages of its own?
pub(crate) mod server; // who keeps the ledger?
pub(crate) mod sites; // which pool serves this call?
pub(crate) mod sweep; // when may a freed block be used again?
#[cfg_attr(not(target_arch = "aarch64"), path = "tagging/absent.rs")]
pub(crate) mod tagging; // what marks a block's bounds?
