//! Allocate, free and resize: the story that calls everything below.
//!
//! A call tries `fast`, then `routine`, then `calls`, which serves any. Nothing here dies:
//! a fault is left in the caller's cache, and the call carries on safely. The exception is a broken
//! seal or a lost server, after which nothing is safe.

#![allow(unsafe_code)]

#[cfg(any(test, fuzzing))]
mod audit;
mod bags;
mod bounds;
mod caches;
mod calls;
mod census;
mod explain;
mod fast;
mod fork;
mod held;
mod history;
mod inspect;
mod large;
mod ledgers;
mod loans;
mod owner;
mod pool_census;
mod pools;
mod release;
mod request;
mod routine;
mod small;
#[cfg(test)]
mod tampering;

use crossbeam_utils::CachePadded;

pub use self::request::{Claim, Request};
use self::{caches::Caches, inspect::Patrol, large::LargeBlocks, pools::Pools};
use crate::crypto::{MacKey, Random};
use crate::diagnose::{self, Journal};
use crate::ledger::Classes;
use crate::server::{Link, SealedGuard, SealedLock, Seals};
use crate::settings::{Metadata, Options, Sites};
use crate::site::Classifier;
use crate::slot::Checks;
use crate::space::{AddressMap, Arena, Guards, Regions};
use crate::sys::pages::{self, Span, round_up};
use crate::sys::pkey::{Key, Unlocked};
use crate::sys::{Errno, Lock};

/// The keys and settings. They lie on a page of their own, which is read-only.
#[repr(C)]
pub(crate) struct Heap {
    /// First, so that the fast path finds it at no cost.
    key: MacKey,
    checks: Checks,
    classes: Classes,
    map: AddressMap,
    page: usize,
    /// Under `metadata=pkey`, the key of everything but this page.
    pkey: Key,
    /// Under `metadata=server`, the way to the server.
    link: Option<Link>,
    arena: &'static Arena,
    shared: &'static Shared,
    pub options: Options,
    /// `None` under `sites=off`.
    pub sites: Option<Classifier>,
}

/// What changes, and any thread may reach. `fork` lists the locks in the order they are taken.
struct Shared {
    pools: Pools,
    large: LargeBlocks,
    /// Held by the one inspector, and by whoever unmaps a bag.
    inspection: CachePadded<Lock<Patrol>>,
    regions: SealedLock<Regions>,
    caches: Lock<Caches>,
    guards: Guards,
    journal: Journal,
}

impl Heap {
    pub fn create(options: &Options, seed: [u8; 32]) -> Option<&'static Self> {
        let mut random = Random::new(seed);
        let page = pages::page_size();
        let pkey = match options.metadata {
            Metadata::Pkey => Key::allocate().unwrap_or_else(|Errno(error)| {
                diagnose::stop(format_args!(
                    "metadata=pkey: this machine has no memory protection key to give (errno {error})"
                ))
            }),
            _ => Key::NONE,
        };
        let _unlocked = pkey.unlock();
        let arena = Arena::new(random.split(), pkey);
        let heap = arena.and_then(|arena| Self::build(options, page, pkey, arena, random));
        if heap.is_none() {
            // SAFETY: nothing refers to the arena, and only its pages had the key.
            unsafe {
                arena.inspect(|&arena| Arena::destroy(arena));
                pkey.free();
            }
        }
        // SAFETY: no other thread knows of the heap.
        heap.inspect(|heap| unsafe { heap.start_server() })
    }

    /// Lets this thread reach the metadata, which a cache and a lock are part of.
    #[inline(always)]
    pub fn unlock(&self) -> Unlocked {
        self.pkey.unlock()
    }

    fn regions(&self) -> SealedGuard<'_, Regions> {
        self.shared.regions.lock(self.seals())
    }

    fn build(
        options: &Options,
        page: usize,
        pkey: Key,
        arena: &'static Arena,
        mut random: Random,
    ) -> Option<&'static Self> {
        let key = MacKey::new(random.bytes());
        let sites = match options.sites {
            Sites::Off => None,
            sites => Some(Classifier::new(
                sites,
                [random.word(), random.word()],
                arena,
            )?),
        };
        let link = match options.metadata {
            Metadata::Server => Some(Link::new(arena, page)?),
            _ => None,
        };
        let seals = link.as_ref().map(|_| Seals(key.mac()));
        let regions = Regions::new(arena, random.split());
        let shared = arena.keep(Shared {
            pools: Pools::new(arena)?,
            large: LargeBlocks::new(seals),
            inspection: CachePadded::default(),
            regions: SealedLock::new(regions, seals),
            caches: Lock::new(Caches::new(random)),
            guards: Guards::new(options.guard_markers),
            journal: Journal::default(),
        })?;
        let len = round_up(size_of::<Self>(), page);
        let home = arena.allocate_aligned(len, page)?.cast::<Self>().as_ptr();
        let start = home as usize;
        // SAFETY: `home` is fresh, and has its pages to itself. A `Heap` is never written again.
        unsafe {
            (&raw mut (*home).key).write(key);
            let checks = Checks::new((*home).key.mac(), options);
            home.write(Self {
                key: (&raw const (*home).key).read(),
                checks,
                classes: Classes::new(options.offset_reserve),
                map: AddressMap::new(arena)?,
                page,
                pkey,
                link,
                arena,
                shared,
                options: *options,
                sites,
            });
            pkey.publish(Span { start, len }).ok()?;
            Some(&*home)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keys_and_settings_are_read_only() {
        let heap = Heap::create(&Options::new(), [0; 32]).unwrap();
        // The kernel refuses to fill a buffer that cannot be written.
        let is_writable = |address: *const u8| {
            // SAFETY: if this succeeds the test fails, and the heap is not used again.
            unsafe { libc::getrandom(address.cast_mut().cast(), 1, 0) == 1 }
        };
        assert!(!is_writable((&raw const heap.key).cast()));
        assert!(!is_writable((&raw const heap.options).cast()));
        assert!(is_writable(heap.arena.allocate(1).unwrap().as_ptr()));
    }
}
