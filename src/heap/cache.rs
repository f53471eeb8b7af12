//! All that a thread holds: two short lists for each class, and what it needs for an exchange.

#![allow(unsafe_code)]

use core::mem;
use core::sync::atomic::Ordering::Relaxed;

use super::chores::Chores;
use super::class::{CLASS_COUNT, SizeClass};
use super::crypto::Random;
use super::slot::{PoolKey, Ready, Vacant};
use super::space::{Arena, Directory, Stack};
use super::{Fault, Heap};

/// A list holds about this much, so a big slot travels alone.
const BATCH_BYTES: usize = 8 << 10;
/// A thread adds its count of bytes to the heap's when it has come this far.
const UNTOLD_BYTES: usize = 16 << 10;
/// When this many threads have ended and none has begun, what was kept for them goes back.
const MANY_EXITS: usize = 64;

#[repr(C)]
pub(crate) struct Cache {
    /// Slots that have just been freed, of any partition. Big and empty ones never wait here.
    pub(super) freed: [Stack<Vacant>; CLASS_COUNT],
    /// Slots that have been drawn, for the ordinary partition.
    pub(super) ready: [Stack<Ready>; CLASS_COUNT],
    /// Whether freeing a block of the class is to prefetch the blocks around it.
    pub(super) fetches_around: [bool; CLASS_COUNT],
    /// The ready lists of the other partitions.
    pub(super) partitioned: Directory<Stack<Ready>>,
    /// Slots on their way to or from a pool. Empty between calls.
    pub(super) passing: Stack<Vacant>,
    pub local: Local,
}

pub(crate) struct Local {
    pub random: Random,
    pub faults: Faults,
    /// Whether the heap's totals have changed since this was last cleared.
    pub has_news: bool,
    /// The longest list to keep. Zero for a cache that keeps nothing between calls.
    longest: usize,
    /// For small slots, and for big ones.
    pub(super) shards: [usize; 2],
    /// Above zero if it found its shard locked in one of its last few exchanges.
    pub(super) contention: u8,
    /// Bytes of slots that left their pools, and are not yet in the heap's total.
    pub(super) bytes_out: isize,
    pub(super) chores: Chores,
}

/// What a call has found, oldest first. The first needs no memory.
#[derive(Default)]
pub(crate) struct Faults {
    pub first: Option<Fault>,
    later: Stack<Fault>,
}

impl Faults {
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    #[cold]
    #[inline(never)]
    pub(super) fn add(&mut self, fault: Fault, arena: &Arena) {
        if self.is_empty() {
            self.first = Some(fault);
        } else if let Some(room) = self.later.make_room(arena) {
            room.put(fault);
        }
    }

    /// Leaves it empty.
    pub fn for_each(&mut self, each: impl FnMut(Fault)) {
        let later = self.later.drain();
        self.first.take().into_iter().chain(later).for_each(each);
    }
}

impl Local {
    /// The most slots of `class` that a list of this thread may hold. It may be zero.
    pub(super) fn longest_list(&self, class: SizeClass) -> usize {
        (class.slots_in(BATCH_BYTES).max(1)).min(self.longest)
    }

    /// How long a list becomes that has run out again. It starts at one, and doubles.
    pub(super) fn next_capacity(&self, class: SizeClass, now: usize) -> usize {
        (2 * now).max(1).min(self.longest_list(class))
    }

    #[inline(always)]
    pub(super) fn count_out(&mut self, heap: &Heap, bytes: isize) {
        self.bytes_out += bytes;
        if self.bytes_out.unsigned_abs() >= UNTOLD_BYTES || self.longest == 0 {
            self.tell_count(heap);
        }
    }

    pub(super) fn tell_count(&mut self, heap: &Heap) {
        (heap.shared.bytes_out).fetch_add(mem::take(&mut self.bytes_out), Relaxed);
        self.has_news = true;
    }
}

impl Cache {
    /// Built in place, since it is longer than some stacks.
    pub(super) fn new(
        arena: &Arena,
        seed: [u8; 32],
        longest: usize,
        shard: usize,
    ) -> Option<&'static mut Self> {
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
        // Threads that share small slots share cache lines, even if they never meet at the lock.
        // Pools of big ones cost much memory, so only meeting there spreads threads over them.
        (cache.local.longest, cache.local.shards) = (longest, [shard, 0]);
        cache.passing.grow_to(longest.max(1), arena)?;
        Some(cache)
    }

    /// The ready list of a pool, if it has been made.
    #[inline(always)]
    pub(super) fn ready_list(
        &mut self,
        class: SizeClass,
        partition: u32,
    ) -> Option<&mut Stack<Ready>> {
        match partition {
            0 => Some(&mut self.ready[class.index()]),
            _ => self
                .partitioned
                .get_mut(PoolKey { class, partition }.packed()),
        }
    }

    /// The bytes of the slots in its lists.
    pub(super) fn bytes_held(&mut self, heap: &Heap) -> usize {
        let size = |first: Option<&Vacant>| first.map_or(0, |it| it.slot(heap.map).span().len);
        let ready = self.ready.iter_mut().chain(self.partitioned.iter_mut());
        let ready = ready.map(|list| list.len() * size(list.first().map(Ready::vacant)));
        let freed = self.freed.iter().map(|it| it.len() * size(it.first()));
        ready.chain(freed).sum()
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
        let (idle, made) = (Stack::default(), 0);
        Self { idle, made, seeder }
    }
}

impl Heap {
    /// A cache for a thread to keep.
    #[inline(never)]
    pub fn take_cache(&self) -> Option<&'static mut Cache> {
        let freed_alone = mem::take(&mut self.common.lock().local.chores.freed_alone);
        self.shared.exits.store(0, Relaxed);
        let mut caches = self.shared.caches.lock();
        let (seed, idle, number) = (caches.seeder.bytes(), caches.idle.pop(), caches.made);
        caches.made += usize::from(idle.is_none());
        drop(caches);
        let longest = self.seams.rules.longest_batch;
        let cache =
            idle.or_else(|| Cache::new(self.arena, seed, longest, number % self.shards.all.len()))?;
        let local = &mut cache.local;
        local.random.reseed(seed);
        local.chores.walk.bag = local.random.below_wide(self.shared.bags.len());
        local.chores.freed_alone = freed_alone;
        Some(cache)
    }

    /// Takes back the cache of a thread that is ending, and returns what was found in its lists.
    pub fn retire_cache(&self, cache: &'static mut Cache) -> Faults {
        cache.empty_lists(self);
        cache.do_chores(self);
        let exits = self.shared.exits.fetch_add(1, Relaxed) + 1;
        if exits.is_multiple_of(MANY_EXITS) && !self.shared.keeps_pages.load(Relaxed) {
            self.empty_pools(&mut cache.local);
        }
        let faults = mem::take(&mut cache.local.faults);
        if let Some(room) = self.shared.caches.lock().idle.make_room(self.arena) {
            room.put(cache);
        }
        faults
    }

    pub fn record(&self, local: &mut Local, fault: Fault) {
        local.faults.add(fault, self.arena);
    }
}
