//! Shards of pools. No thread owns one: a thread stays with its shard until it often finds it locked.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::Heap;
use super::cache::Local;
use super::class::SizeClass;
use super::pool::Pool;
use super::slot::PoolKey;
use super::space::{Arena, Directory};
use crate::sys::{Guard, Lock, task};

const MOST_SHARDS: usize = 64;
/// A shard that has not been used for this many ticks is drained.
const IDLE_TICKS: usize = 2048;
const TICKS_BETWEEN_LOOKS: usize = 32;

#[derive(Default)]
pub(super) struct Shard {
    pub pools: Directory<Pool>,
    /// `None` once it has been drained.
    used_at: Option<usize>,
}

pub(super) struct Shards {
    pub all: &'static [CachePadded<Lock<Shard>>],
    clock: &'static CachePadded<AtomicUsize>,
}

impl Shards {
    pub fn new(arena: &Arena) -> Option<Self> {
        let count = (2 * task::processors()).clamp(1, MOST_SHARDS);
        Some(Self {
            all: arena.keep_slice(count, |_| CachePadded::default())?,
            clock: arena.keep(CachePadded::default())?,
        })
    }

    pub fn now(&self) -> usize {
        self.clock.load(Relaxed)
    }

    /// The shard that serves this thread with slots of `class`.
    #[inline(always)]
    pub fn lock(&self, local: &mut Local, class: SizeClass) -> Guard<'_, Shard> {
        let number = &mut local.shards[usize::from(class.is_big())];
        let guard = self.all.get(*number).and_then(|shard| shard.try_lock());
        let mut guard = guard.unwrap_or_else(|| self.move_on(number, &mut local.contention));
        local.contention = local.contention.saturating_sub(1);
        guard.used_at = Some(self.now());
        guard
    }

    #[cold]
    fn move_on(&self, number: &mut usize, contention: &mut u8) -> Guard<'_, Shard> {
        let count = self.all.len();
        // A single meeting may be with a `fork` or a trim, and moving mixes threads' pages for good.
        let is_frequent = core::mem::replace(contention, 16) > 0;
        if is_frequent && !self.all[*number % count].raw().is_frozen() {
            for _ in 0..count {
                *number = (*number + 1) % count;
                if let Some(guard) = self.all[*number].try_lock() {
                    return guard;
                }
            }
        }
        self.all[*number % count].lock()
    }

    /// Moves the clock on, and drains the next shard if it has fallen idle.
    #[inline(never)]
    pub fn tick(&self, heap: &Heap, local: &mut Local) {
        let now = self.clock.fetch_add(1, Relaxed);
        let is_idle = |then: &mut usize| now.saturating_sub(*then) > IDLE_TICKS;
        if now.is_multiple_of(TICKS_BETWEEN_LOOKS)
            && !heap.shared.keeps_pages.load(Relaxed)
            && let Some(mut shard) = self.all[now / TICKS_BETWEEN_LOOKS % self.all.len()].try_lock()
            && shard.used_at.take_if(is_idle).is_some()
        {
            shard.drain(heap, local, false);
        }
    }
}

impl Shard {
    /// `None` if there is no memory for a new pool.
    #[inline(always)]
    pub fn pool(&mut self, key: PoolKey, heap: &Heap) -> Option<&mut Pool> {
        let pool = self.pools.entry(key.packed(), heap.arena)?;
        Some(pool.prepare(key, heap))
    }

    /// Only `all` cuts a freed slot's wait short.
    pub fn drain(&mut self, heap: &Heap, local: &mut Local, all: bool) {
        (self.pools.iter_mut()).for_each(|pool| pool.drain(heap, local, all));
    }
}
