//! Figures about the heap, as a struct, a table and JSON.

use core::fmt;

use super::PoolStats;

/// A count of the heap. Displays as a table. Other threads may change the heap while it is counted.
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();
///
/// let stats = ALLOCATOR.stats();
/// assert_eq!(stats.faults, 0);
/// println!("{stats}");
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Blocks allocated and not freed.
    pub live_blocks: usize,
    /// The sum of their requested sizes.
    pub live_bytes: usize,
    /// Those of the live blocks that have pages of their own: large ones, and samples.
    pub large_blocks: usize,
    /// The sum of their requested sizes.
    pub large_bytes: usize,
    /// Physical memory behind slots and large blocks.
    pub resident_bytes: usize,
    /// Pages that once held blocks, and are back with the kernel until they are needed again.
    pub released_bytes: usize,
    /// Address space reserved for blocks.
    pub mapped_bytes: usize,
    /// Guards that were placed.
    pub guards_placed: usize,
    /// Guards that were left out, for want of mappings.
    pub guards_skipped: usize,
    /// The `entropy` setting, or the least `address_bits` of a class if that is less.
    pub entropy_bits: usize,
    /// Faults so far, printed or not.
    pub faults: usize,
    /// Call sites so far, under `sites=exact`. Buckets keep no record of theirs.
    pub sites: usize,
    /// Calls that were found to lie in a wrapper.
    pub wrappers: usize,
    /// Pools that belong to a call site, a bucket or a named partition.
    pub pools: usize,
    /// Scans of memory that `sweep` has finished.
    pub sweeps: usize,
    /// Freed bytes that `sweep` holds back from reuse.
    pub held_bytes: usize,
    /// Freed blocks to which its last scan found a pointer.
    pub held_back_blocks: usize,
    pub(crate) classes: Classes,
    pub(crate) largest_pools: [Option<PoolStats>; Self::LARGEST_POOLS],
}

/// The part of [`Stats`] that one size class accounts for.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ClassStats {
    /// The bytes for a block, its canary and its offset. Zero for the class of `malloc(0)`.
    pub slot_size: usize,
    /// Blocks allocated and not freed.
    pub live_blocks: usize,
    /// The sum of their requested sizes.
    pub live_bytes: usize,
    /// Physical memory behind the slots.
    pub resident_bytes: usize,
    /// Pages that once held blocks, and are back with the kernel.
    pub released_bytes: usize,
    /// The entropy in the choice of a slot, rounded down.
    pub slot_bits: usize,
    /// That of slot and offset together, at ordinary alignment.
    pub address_bits: usize,
}

/// By the number of the class. `None` for one that has no bag.
#[derive(Clone, Debug)]
pub(crate) struct Classes(pub [Option<ClassStats>; Stats::MOST_CLASSES]);

impl Default for Classes {
    fn default() -> Self {
        Self([None; _])
    }
}

/// Passes each field to `$each`, with its name.
macro_rules! visit {
    ($each:ident, $record:ident: $($field:ident),*) => {{
        $($each(stringify!($field), $record.$field)?;)*
        Ok(())
    }};
}

type Visitor<'a> = &'a mut dyn FnMut(&str, usize) -> fmt::Result;

impl Stats {
    pub(crate) const MOST_CLASSES: usize = 64;
    pub(crate) const LARGEST_POOLS: usize = 16;

    /// The size classes that have been used, smallest first.
    ///
    /// ```
    /// #[global_allocator]
    /// static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();
    ///
    /// let stats = ALLOCATOR.stats();
    /// let in_slots: usize = stats.classes().map(|class| class.live_bytes).sum();
    /// assert_eq!(in_slots + stats.large_bytes, stats.live_bytes);
    /// ```
    pub fn classes(&self) -> impl Iterator<Item = &ClassStats> {
        self.classes.0.iter().flatten()
    }

    /// The sixteen of the `pools` that have the most resident memory, largest first.
    pub fn largest_pools(&self) -> impl Iterator<Item = &PoolStats> {
        self.largest_pools.iter().flatten()
    }

    /// Writes one line of JSON, whose names are those of the fields.
    ///
    /// ```
    /// #[global_allocator]
    /// static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();
    ///
    /// let mut json = String::new();
    /// ALLOCATOR.stats().write_json(&mut json).unwrap();
    /// assert!(json.contains(r#""faults":0"#));
    /// ```
    pub fn write_json(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        out.write_str("{")?;
        self.each_figure(&mut |name, value| write!(out, "\"{name}\":{value},"))?;
        out.write_str("\"largest_pools\":[")?;
        for (index, pool) in self.largest_pools().enumerate() {
            out.write_str(if index == 0 { "" } else { "," })?;
            pool.write_json(out)?;
        }
        out.write_str("],\"classes\":[")?;
        for (index, class) in self.classes().enumerate() {
            let mut lead = if index == 0 { "{" } else { ",{" };
            class.each_figure(&mut |name, value| {
                write!(
                    out,
                    "{}\"{name}\":{value}",
                    core::mem::replace(&mut lead, ",")
                )
            })?;
            out.write_str("}")?;
        }
        out.write_str("]}")
    }

    /// The table, up to its list of pools.
    pub(crate) fn write_figures(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.each_figure(&mut |name, value| writeln!(out, "  {name:<16}{value:>14}"))?;
        ClassStats::default().each_figure(&mut |name, _| write!(out, "  {name}"))?;
        for class in self.classes() {
            writeln!(out)?;
            class.each_figure(&mut |name, value| write!(out, "  {value:>0$}", name.len()))?;
        }
        writeln!(out)
    }

    fn each_figure(&self, each: Visitor) -> fmt::Result {
        visit!(each, self: live_blocks, live_bytes, large_blocks, large_bytes, resident_bytes,
            released_bytes, mapped_bytes, guards_placed, guards_skipped, entropy_bits, faults,
            sites, wrappers, pools, sweeps, held_bytes, held_back_blocks)
    }
}

impl ClassStats {
    fn each_figure(&self, each: Visitor) -> fmt::Result {
        visit!(each, self: slot_size, live_blocks, live_bytes, resident_bytes, released_bytes,
            slot_bits, address_bits)
    }
}
