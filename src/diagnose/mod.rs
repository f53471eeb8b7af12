//! What the allocator tells people: faults, backtraces and statistics. Nothing here allocates.

pub(crate) mod census;
mod demangle;
mod entry;
mod escape;
mod fault;
mod frame;
mod journal;
mod json;
mod leak;
pub(crate) mod log;
pub(crate) mod pool_census;
mod signature;
mod spare;
pub(crate) mod status;
mod stop;
pub(crate) mod stray;
mod symbols;
mod table;
mod text;
mod time;
mod trace;

pub use crate::findings::*;
pub(crate) use entry::Entry;
pub(crate) use journal::Journal;
pub(crate) use leak::{Leak, LeakTotal};
pub(crate) use stop::stop;
pub(crate) use time::Time;
pub(crate) use trace::{History, hash};
