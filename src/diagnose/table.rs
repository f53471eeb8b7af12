//! Statistics as a table, in which call sites have their names.

use core::fmt;

use super::frame::Namer;
use super::{Partition, Stats};

const HEADING: &str = "  slot_size  live_blocks  live_bytes  resident_bytes  pool";

impl fmt::Display for Stats {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_figures(out)?;
        if self.pools > 0 {
            writeln!(out, "{HEADING}")?;
        }
        for pool in self.largest_pools() {
            write!(
                out,
                "{:>11}{:>13}{:>12}{:>16}  ",
                pool.slot_size, pool.live_blocks, pool.live_bytes, pool.resident_bytes
            )?;
            match (pool.partition, pool.partition.parts()) {
                (Partition::Site(address), _) => Namer::default().write_frame(out, address)?,
                (_, (kind, number)) => writeln!(out, "{kind} {number}")?,
            }
        }
        Ok(())
    }
}
