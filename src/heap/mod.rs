//! The core: it allocates, frees and resizes, and names no mode.
//!
//! ```text
//! thread    malloc <- [ready]                        [freed] <- free      `cache`, no lock
//!                        ^                              |                 `exchange`
//! pool      draw at random from the candidates <- queue (FIFO)            `pool`, in a `shard`
//!                        ^                              |
//! ledger    bags, bitmaps, guards, pages                                  `books`, `bags`
//! ```
//!
//! A call tries `fast`, and then `calls`, which serves any. Nothing here dies: a fault is left in
//! the caller's cache, and the call carries on safely.

#[cfg(any(test, fuzzing))]
mod audit;
mod bags;
mod block;
mod books;
mod cache;
mod calls;
pub(crate) mod class;
pub(crate) mod crypto;
mod exchange;
mod fast;
mod fork;
mod inspect;
mod large;
pub(crate) mod ledger;
mod lookup;
mod pool;
mod release;
mod request;
mod seams;
mod shard;
pub(crate) mod slot;
mod slots;
pub(crate) mod space;
#[cfg(test)]
mod spy;
#[cfg(test)]
mod tests;

use core::sync::atomic::{AtomicBool, AtomicIsize};

use crossbeam_utils::CachePadded;

pub(crate) use self::books::{BOOKS, Ledger};
pub(crate) use self::cache::{Cache, Faults};
pub(crate) use self::large::{Large, Phase, Purpose};
pub(crate) use self::lookup::Owner;
pub use self::lookup::Totals;
pub use self::request::{Claim, Request};
pub(crate) use self::seams::{Gate, Keeper, Rules, Seams};
use self::{books::Volume, cache::Caches, inspect::Patrol, large::LargeBlocks, shard::Shards};
use self::{class::Classes, class::SizeClass, seams::Sealed, slot::Checks};
use self::{crypto::MacKey, crypto::Random, space::AddressMap, space::Arena};
use self::{space::Guards, space::Regions};
pub use crate::findings::{Access, Block, Fault, FaultKind};
use crate::settings::Options;
use crate::sys::{Lock, pages};

/// The keys and settings. It never changes, so its owner keeps it on a read-only page.
#[repr(C)]
pub(crate) struct Heap {
    /// First, so that the fast path finds it at no cost.
    key: MacKey,
    pub classes: Classes,
    map: AddressMap,
    /// Whether small slots have the checks that the entry points are compiled for.
    is_usual: bool,
    is_usual_with_poison: bool,
    pub page: usize,
    pub arena: &'static Arena,
    pub guards: &'static Guards,
    seams: Seams,
    volumes: &'static [CachePadded<Volume>; BOOKS],
    shards: Shards,
    /// For threads that have no cache of their own.
    pub common: &'static Lock<&'static mut Cache>,
    shared: &'static Shared,
    pub options: Options,
}

/// What changes, and any thread may reach. `fork` lists the locks in the order they are taken.
struct Shared {
    /// Held by the one inspector, and by whoever releases or moves a bag.
    inspection: CachePadded<Lock<Patrol>>,
    large: LargeBlocks,
    regions: Sealed<Regions>,
    caches: Lock<Caches>,
    /// The bytes of the slots that have left their pools, as far as threads have told.
    bytes_out: CachePadded<AtomicIsize>,
    /// Whether the program has asked that no page go back to the kernel unbidden.
    keeps_pages: AtomicBool,
    /// Whether any slot has been drawn for a partition.
    has_partitions: AtomicBool,
}

impl Heap {
    pub fn new(
        options: &Options,
        arena: &'static Arena,
        seams: Seams,
        mut random: Random,
    ) -> Option<Self> {
        slot::detect_processor();
        if options.huge_pages {
            arena.prefer_huge_pages();
        }
        let (key, map) = (MacKey::new(random.bytes()), AddressMap::new(arena)?);
        let guards = arena.keep(Guards::new(options.guard_markers))?;
        let regions = Regions::new(arena, map, guards, random.split());
        let common = Cache::new(arena, random.bytes(), 0)?;
        let is_usual = Checks::new(&key, options, SizeClass::SMALLEST).are_usual_but_for_poison();
        Some(Self {
            is_usual: is_usual && !options.poison,
            is_usual_with_poison: is_usual && options.poison,
            key,
            classes: Classes::new(options.offset_reserve),
            map,
            page: pages::page_size(),
            arena,
            guards,
            seams,
            volumes: arena.keep_array(|_| CachePadded::new(Volume::new(arena)))?,
            shards: Shards::new(arena)?,
            common: arena.keep(Lock::new(common))?,
            shared: arena.keep(Shared {
                inspection: CachePadded::default(),
                large: LargeBlocks::new(&seams),
                regions: Sealed::new(regions, &seams),
                caches: Lock::new(Caches::new(random)),
                bytes_out: CachePadded::default(),
                keeps_pages: AtomicBool::new(false),
                has_partitions: AtomicBool::new(false),
            })?,
            options: *options,
        })
    }

    pub fn rules(&self) -> &Rules {
        &self.seams.rules
    }

    #[inline(always)]
    fn checks(&self, class: SizeClass) -> Checks<'_> {
        Checks::new(&self.key, &self.options, class)
    }

    fn regions(&self) -> impl core::ops::DerefMut<Target = Regions> {
        self.shared.regions.lock(&self.seams)
    }
}
