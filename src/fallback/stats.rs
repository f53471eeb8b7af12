//! Figures about guarder's heap, which is always empty on this target.

#![allow(missing_docs, reason = "documented where guarder runs")]

use core::{fmt, iter};

/// Declares `Stats`, and lists its figures by name for the table and the JSON.
macro_rules! stats {
    ($($figure:ident)*) => {
        #[derive(Clone, Debug, Default)]
        #[non_exhaustive]
        pub struct Stats {
            $(pub $figure: usize,)*
        }

        impl Stats {
            fn figures(&self) -> impl Iterator<Item = (&str, usize)> {
                [$((stringify!($figure), self.$figure)),*].into_iter()
            }
        }
    };
}

stats! {
    live_blocks live_bytes large_blocks large_bytes resident_bytes released_bytes mapped_bytes
    guards_placed guards_skipped entropy_bits faults sites wrappers pools sweeps held_bytes
    held_back_blocks
}

impl Stats {
    pub fn classes(&self) -> impl Iterator<Item = &ClassStats> {
        iter::empty()
    }

    pub fn largest_pools(&self) -> impl Iterator<Item = &PoolStats> {
        iter::empty()
    }

    pub fn write_json(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        out.write_str("{")?;
        for (name, value) in self.figures() {
            write!(out, r#""{name}":{value},"#)?;
        }
        out.write_str(r#""largest_pools":[],"classes":[]}"#)
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.figures()
            .try_for_each(|(name, value)| writeln!(out, "  {name:<16}{value:>14}"))
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ClassStats {
    pub slot_size: usize,
    pub live_blocks: usize,
    pub live_bytes: usize,
    pub resident_bytes: usize,
    pub released_bytes: usize,
    pub slot_bits: usize,
    pub address_bits: usize,
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PoolStats {
    pub partition: Partition,
    pub slot_size: usize,
    pub live_blocks: usize,
    pub live_bytes: usize,
    pub resident_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Partition {
    Named(u16),
    Bucket(u32),
    Site(usize),
}
