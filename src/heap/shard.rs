//! Shards of pools. No thread owns one: a thread stays with its shard until it often finds it locked.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::Heap;
use super::cache::Local;
use super::class::{CLASS_COUNT, SizeClass};
use super::pool::Pool;
use super::slot::{PoolKey, Vacant};
use super::space::{Arena, Directory};
use crate::sys::{Guard, Lock, task};

const MOST_SHARDS: usize = 64;
/// Longer slots have one shard between them: their pools hold much, and their calls are few.
const LONGEST_SHARDED_SLOT: usize = 16 << 10;
/// The heap's clock ticks once in this many calls.
pub(super) const CALLS_IN_A_TICK: usize = 1024;
/// A shard that has not been used for this many ticks is drained.
const IDLE_TICKS: usize = 2048;

#[derive(Default)]
pub(super) struct Shard {
    pub pools: Directory<Pool>,
    /// By class, the last slot of a partition that came here without waiting in a thread's list.
    /// Its pool may never be used again, so the next free of the class verifies it.
    pub latest: Option<&'static mut [Option<Vacant>; CLASS_COUNT]>,
    /// `None` once it has been drained.
    used_at: Option<usize>,
}

/// Why a shard is drained. Only a limit cuts a freed slot's wait short.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    Idleness,
    Trim,
    Limit,
}

pub(super) struct Shards {
    /// The first is that of the longest slots.
    pub all: &'static [CachePadded<Lock<Shard>>],
    clock: &'static CachePadded<AtomicUsize>,
}

impl Shards {
    pub fn new(arena: &Arena) -> Option<Self> {
        let count = 1 + (2 * task::processors()).clamp(1, MOST_SHARDS);
        Some(Self {
            all: arena.keep_slice(count, |_| CachePadded::default())?,
            clock: arena.keep(CachePadded::default())?,
        })
    }

    #[inline(always)]
    pub fn now(&self) -> usize {
        self.clock.load(Relaxed)
    }

    /// The shard that serves this thread's calls for `class`.
    #[inline(always)]
    pub fn lock(&self, local: &mut Local, class: SizeClass) -> Guard<'_, Shard> {
        let number = match class.slot_size() > LONGEST_SHARDED_SLOT {
            true => 0,
            false => 1 + local.shard,
        };
        let guard = self.all.get(number).and_then(|shard| shard.try_lock());
        let mut guard = guard.unwrap_or_else(|| self.move_on(local, number));
        local.contention = local.contention.saturating_sub(1);
        guard.used_at = Some(self.now());
        guard
    }

    #[cold]
    fn move_on(&self, local: &mut Local, mut number: usize) -> Guard<'_, Shard> {
        let count = self.all.len() - 1;
        // A single meeting may be with a `fork` or a trim, and moving mixes threads' pages for good.
        let is_frequent = number != 0 && core::mem::replace(&mut local.contention, 16) > 0;
        if is_frequent && !self.all[1 + local.shard % count].raw().is_frozen() {
            for _ in 0..count {
                local.shard = (local.shard + 1) % count;
                if let Some(guard) = self.all[1 + local.shard].try_lock() {
                    return guard;
                }
            }
            number = 1 + local.shard;
        }
        self.all[number % self.all.len()].lock()
    }
}

impl Shard {
    /// `None` if there is no memory for a new pool.
    #[inline(always)]
    pub fn pool(&mut self, key: PoolKey, heap: &Heap) -> Option<&mut Pool> {
        Some(
            self.pools
                .entry(key.packed(), heap.arena)?
                .prepare(key, heap),
        )
    }

    /// Drains the pools that `occasion` concerns.
    pub fn drain(&mut self, heap: &Heap, local: &mut Local, occasion: Occasion) {
        for class in 0..CLASS_COUNT * usize::from(self.latest.is_some()) {
            if let Some(slot) = self.latest.as_mut().and_then(|all| all[class].take())
                && let Some(pool) = self.pool(slot.bag().key, heap)
            {
                pool.admit(heap, local, [slot].into_iter());
            }
        }
        for pool in self.pools.iter_mut() {
            if occasion != Occasion::Trim || !pool.outlasts_trim(heap.shards.now()) {
                pool.drain(heap, local, occasion == Occasion::Limit);
            }
        }
    }
}

impl Heap {
    /// Moves the clock on, and drains the next shard if it has fallen idle.
    #[inline(never)]
    pub(super) fn tick(&self, local: &mut Local) {
        const TICKS_BETWEEN_LOOKS: usize = 32;
        let (now, all) = (self.shards.clock.fetch_add(1, Relaxed), self.shards.all);
        if now % TICKS_BETWEEN_LOOKS == 0
            && !self.shared.keeps_pages.load(Relaxed)
            && let Some(mut shard) = all[now / TICKS_BETWEEN_LOOKS % all.len()].try_lock()
            && shard
                .used_at
                .take_if(|then| now.saturating_sub(*then) > IDLE_TICKS)
                .is_some()
        {
            shard.drain(self, local, Occasion::Idleness);
        }
    }
}
