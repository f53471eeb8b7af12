//! The core: it allocates, frees and resizes, and names no mode.
//!
//! ```text
//! thread    malloc <- [ready]                        [freed] <- free      `cache`, no lock
//!                        ^                              |                 `exchange`
//! pool      draw at random from the candidates <- queue (FIFO)            `pool`, in a `shard`
//!                        ^                              |
//! bags      one state for each slot, guards, pages                        `slot`, `bins`
//! ```
//!
//! A call tries `fast`, and then `calls`, which serves any. Nothing here dies: a fault is left in
//! the caller's cache, and the call carries on safely.
//!
//! A process has one heap. Tests have several, and never give one a cache, slot or record of another.

mod allowance;
#[cfg(any(test, fuzzing))]
mod audit;
mod bins;
mod block;
mod cache;
mod calls;
mod chores;
pub(crate) mod class;
pub(crate) mod crypto;
mod exchange;
pub(crate) mod fast;
mod fork;
mod inspect;
mod large;
mod lookup;
mod pool;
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
mod totals;
mod upkeep;

use core::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize};

use crossbeam_utils::CachePadded;

use self::bins::{STRIPES, Stripe};
pub(crate) use self::cache::{Cache, Faults};
pub(crate) use self::exchange::readmit;
pub(crate) use self::large::{Large, Phase, Purpose};
pub(crate) use self::lookup::Owner;
pub(crate) use self::pool::Shape;
pub use self::request::{Expected, Request};
pub(crate) use self::seams::{Auditor, Gate, Passage, Rules, Seams};
use self::slot::{Bag, Checks};
use self::space::{AddressMap, Arena, Guards, Regions, Table};
pub use self::totals::Totals;
use self::{cache::Caches, large::LargeBlocks, seams::Sealed, shard::Shards};
use self::{class::Classes, class::SizeClass, crypto::MacKey, crypto::Random};
pub use crate::findings::{Access, Block, Fault, FaultKind};
use crate::settings::Options;
use crate::sys::{Lock, pages};

/// The keys and settings. It never changes, so its owner keeps it on a read-only page.
#[repr(C)]
pub(crate) struct Heap {
    /// First, so that the fast path finds it at no cost.
    key: MacKey,
    pub classes: Classes,
    pub map: AddressMap,
    /// Whether small slots have the checks that the entry points are compiled for.
    pub has_usual_checks: bool,
    pub page: usize,
    pub arena: &'static Arena,
    pub guards: &'static Guards,
    pub seams: Seams,
    stripes: &'static [CachePadded<Lock<Stripe>>; STRIPES],
    shards: Shards,
    /// For threads that have no cache of their own.
    pub common: &'static Lock<&'static mut Cache>,
    shared: &'static Shared,
    pub options: Options,
}

/// What changes, and any thread may reach. `fork` lists the locks in the order they are taken.
struct Shared {
    large: LargeBlocks,
    regions: Sealed<Regions>,
    /// Added to under the lock of the regions.
    bags: Table<&'static Bag>,
    caches: Lock<Caches>,
    /// The bytes of the slots that have left their pools, as far as threads have told.
    bytes_out: CachePadded<AtomicIsize>,
    /// How many threads have ended since one began.
    exits: AtomicUsize,
    /// The tick from which a trim empties the pools again.
    next_trim: AtomicUsize,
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
        #[cfg(target_arch = "x86_64")]
        slot::avx2::detect();
        if options.huge_pages {
            arena.prefer_huge_pages();
        }
        let (key, map) = (MacKey::new(random.bytes()), AddressMap::new(arena)?);
        let guards = arena.keep(Guards::new(options.guard_markers))?;
        let regions = Regions::new(arena, map, guards, random.split());
        let common = Cache::new(arena, random.bytes(), 0, 0)?;
        Some(Self {
            has_usual_checks: Checks::new(&key, options, SizeClass::numbered(1)).are_usual(),
            key,
            classes: Classes::new(options.offset_reserve),
            map,
            page: pages::page_size(),
            arena,
            guards,
            seams,
            stripes: arena.keep_array(|_| CachePadded::default())?,
            shards: Shards::new(arena)?,
            common: arena.keep(Lock::new(common))?,
            shared: arena.keep(Shared {
                large: LargeBlocks::default(),
                regions: Sealed::new(regions, &seams),
                bags: Table::default(),
                caches: Lock::new(Caches::new(random)),
                bytes_out: CachePadded::default(),
                exits: AtomicUsize::new(0),
                next_trim: AtomicUsize::new(0),
                keeps_pages: AtomicBool::new(false),
                has_partitions: AtomicBool::new(false),
            })?,
            options: *options,
        })
    }

    /// Every bag, mapped or not.
    pub fn all_bags(&self) -> &Table<&'static Bag> {
        &self.shared.bags
    }

    /// Every bag that is mapped.
    pub fn bags(&self) -> impl Iterator<Item = &'static Bag> {
        self.all_bags()
            .iter()
            .copied()
            .filter(|bag| bag.is_mapped())
    }

    fn checks(&self, class: SizeClass) -> Checks<'_> {
        Checks::new(&self.key, &self.options, class)
    }

    /// The checks of a small class, as constants.
    ///
    /// # Safety
    /// The heap `has_usual_checks`.
    #[allow(unsafe_code)]
    pub unsafe fn usual_checks(&self, class: SizeClass) -> Checks<'_> {
        // SAFETY: the usual checks include the fastest MAC.
        unsafe { Checks::usual(&self.key, class) }
    }

    /// Runs a copy of `work` in which the checks of `class` are constants, if they are the usual. Tiny
    /// slots get a copy of their own.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn with_checks<T>(&self, class: SizeClass, work: impl FnOnce(Checks) -> T) -> T {
        let with_offset = class.known(false).filter(|class| class.is_small());
        // SAFETY: each of the two arms has asked.
        unsafe {
            match (class.known(true), with_offset) {
                (Some(class), _) if self.has_usual_checks => work(self.usual_checks(class)),
                (_, Some(class)) if self.has_usual_checks => work(self.usual_checks(class)),
                _ => work(self.checks(class)),
            }
        }
    }

    fn regions(&self) -> impl core::ops::DerefMut<Target = Regions> {
        self.shared.regions.lock(&self.seams)
    }
}
