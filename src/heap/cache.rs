//! All that a thread holds: two short lists for each class, and what it needs for an exchange.

#![allow(unsafe_code)]

use core::mem;

use super::class::{CLASS_COUNT, SizeClass};
use super::crypto::Random;
use super::ledger::{Loan, SlotSet};
use super::slot::{PoolKey, Ready, Vacant};
use super::space::{Arena, Directory, Stack};
use super::{Fault, Heap};

/// The most slots that pass to or from the ledger at once.
pub(super) const MOST_IN_BULK: usize = 64;

#[repr(C)]
pub(crate) struct Cache {
    /// Slots that have been drawn, for the ordinary partition.
    pub(super) ready: [Stack<Ready>; CLASS_COUNT],
    /// Slots that have just been freed, of any partition. Big and empty ones never wait here.
    pub(super) freed: [Stack<Vacant>; CLASS_COUNT],
    /// The ready lists of the other partitions.
    pub(super) partitioned: Directory<Stack<Ready>>,
    /// Slots on their way to or from a pool. Empty between calls.
    pub(super) passing: Stack<Vacant>,
    pub local: Local,
}

pub(crate) struct Local {
    pub random: Random,
    pub faults: Faults,
    /// Whether there is a fault, or the heap's totals have changed, since this was last cleared.
    pub has_news: bool,
    /// The longest list to keep. Zero for a cache that keeps nothing between calls.
    pub(super) longest: usize,
    pub(super) shard: usize,
    /// Above zero if it found its shard locked in one of its last few exchanges.
    pub(super) contention: u8,
    /// Bytes of slots that left their pools, and are not yet in the heap's total.
    pub(super) bytes_out: isize,
    pub(super) chores: Chores,
    /// These would not fit a small stack.
    pub(super) slots: SlotSet,
    pub(super) loans: [Loan; MOST_IN_BULK],
    pub(super) indices: [u16; MOST_IN_BULK],
}

#[derive(Default)]
pub(super) struct Chores {
    /// How many slots remain before the next whose neighbours are inspected.
    pub neighbours: usize,
    /// Calls since chores were last done, since the last patrol, and since the last tick.
    pub calls: usize,
    pub patrol: usize,
    pub clock: usize,
    /// A bit for each book that was seen to have more idle pages than are worth keeping.
    pub surplus_books: u32,
    /// The class whose freed slots the patrol visits next.
    pub class: usize,
    /// The class of the last slot that was handed in alone. It is verified whole, however long.
    pub last_alone: SizeClass,
    /// Whether the patrol has yet to visit that slot.
    pub alone_is_new: bool,
}

/// What a call has found, oldest first. The first needs no memory.
#[derive(Default)]
pub(crate) struct Faults {
    first: Option<Fault>,
    later: Stack<Fault>,
}

impl Faults {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    pub fn for_each(mut self, each: impl FnMut(Fault)) {
        self.first
            .into_iter()
            .chain(self.later.drain())
            .for_each(each);
    }
}

impl Cache {
    /// Built in place, since it is longer than some stacks.
    pub(super) fn new(arena: &Arena, seed: [u8; 32], longest: usize) -> Option<&'static mut Self> {
        let home = arena.allocate(size_of::<Self>())?.cast::<Self>().as_ptr();
        // SAFETY: `home` is fresh and aligned. Zeroes suit the fields that are not written.
        let cache = unsafe {
            for class in 0..CLASS_COUNT {
                (&raw mut (*home).ready[class]).write(Stack::default());
                (&raw mut (*home).freed[class]).write(Stack::default());
            }
            (&raw mut (*home).partitioned).write(Directory::default());
            (&raw mut (*home).passing).write(Stack::default());
            (&raw mut (*home).local.random).write(Random::new(seed));
            (&raw mut (*home).local.faults).write(Faults::default());
            &mut *home
        };
        cache.local.longest = longest;
        cache.passing.grow_to(longest.max(1), arena)?;
        Some(cache)
    }

    /// The ready list of `key`, if it has been made.
    #[inline(always)]
    pub(super) fn ready_list(&mut self, key: PoolKey) -> Option<&mut Stack<Ready>> {
        match key.partition {
            0 => Some(&mut self.ready[key.class.index()]),
            _ => self.partitioned.get_mut(key.packed()),
        }
    }

    /// The bytes of the slots in its lists.
    pub(super) fn bytes_held(&mut self) -> usize {
        let bytes = |list: &Stack<Ready>| {
            let first = list.first().map(|ready| ready.vacant().bag().key.class);
            first.map_or(0, |class| list.len() * class.slot_size())
        };
        let listed = |class: SizeClass| {
            (self.ready[class.index()].len() + self.freed[class.index()].len()) * class.slot_size()
        };
        let ordinary: usize = SizeClass::all().map(listed).sum();
        ordinary
            + self
                .partitioned
                .iter_mut()
                .map(|list| bytes(list))
                .sum::<usize>()
    }
}

/// The caches that no thread has, and the source of every seed.
pub(super) struct Caches {
    idle: Stack<&'static mut Cache>,
    made: usize,
    pub seeder: Random,
}

impl Caches {
    pub fn new(seeder: Random) -> Self {
        let idle = Stack::default();
        Self {
            idle,
            made: 0,
            seeder,
        }
    }
}

impl Heap {
    /// A cache for a thread to keep.
    #[inline(never)]
    pub fn take_cache(&self) -> Option<&'static mut Cache> {
        let mut caches = self.shared.caches.lock();
        let (seed, idle) = (caches.seeder.bytes(), caches.idle.pop());
        let number = caches.made;
        caches.made += usize::from(idle.is_none());
        drop(caches);
        let Some(cache) = idle else {
            let cache = Cache::new(self.arena, seed, self.seams.rules.longest_batch)?;
            // Threads that share a shard share pages, even if they never meet at its lock.
            cache.local.shard = number % (self.shards.all.len() - 1);
            return Some(cache);
        };
        cache.local.random.reseed(seed);
        Some(cache)
    }

    /// Takes back the cache of a thread that is ending, and returns what was found in its lists.
    pub fn retire_cache(&self, cache: &'static mut Cache) -> Faults {
        self.empty_lists(cache);
        self.do_chores(cache);
        let faults = mem::take(&mut cache.local.faults);
        if let Some(room) = self.shared.caches.lock().idle.make_room(self.arena) {
            room.put(cache);
        }
        faults
    }

    #[cold]
    #[inline(never)]
    pub(super) fn record(&self, local: &mut Local, fault: Fault) {
        local.has_news = true;
        if local.faults.is_empty() {
            local.faults.first = Some(fault);
        } else if let Some(room) = local.faults.later.make_room(self.arena) {
            room.put(fault);
        }
    }
}
