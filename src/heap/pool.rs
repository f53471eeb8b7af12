//! The vacant slots of one class and partition in one shard: candidates, and a queue behind them.

#![allow(unsafe_code)]

use core::mem;

use super::Heap;
use super::bins::{Bins, Supply};
use super::cache::Local;
use super::class::SizeClass;
use super::slot::{Bag, PoolKey, Vacant};
use super::space::{Ring, Stack};
use crate::settings::Quarantine;

const FEWEST_CANDIDATES: usize = 8;
/// A quarantine given in frees holds for blocks up to this size, and shrinks in proportion above.
const FULL_QUARANTINE_SIZE: usize = 128;
/// The most that passes to or from the bags at once.
const BULK_BYTES: usize = 16 << 10;
const BULK_SLOTS: usize = 64;
/// A pool that has drawn fewer slots than this has seen little use.
const LITTLE_USE: usize = 256;

#[derive(Clone, Copy, Default)]
pub(crate) struct Shape {
    /// How many slots a draw chooses among.
    pub candidates: usize,
    /// How many later frees a freed slot waits for.
    wait: usize,
    /// How many slots pass to or from the bags at once.
    bulk: usize,
}

impl Shape {
    /// For a pool of `class` that is `busy`, or has seen little use.
    pub fn new(heap: &Heap, class: SizeClass, busy: bool) -> Self {
        let (options, slot_size) = (&heap.options, class.slot_size());
        let addresses = 1_usize << options.entropy;
        let candidates = (options.pool_bytes / slot_size)
            .max(FEWEST_CANDIDATES)
            .min(addresses)
            .max(addresses.div_ceil(heap.classes.offsets(class)))
            .min(heap.seams.rules.most_candidates[usize::from(busy)]);
        let quarter = candidates.div_ceil(4);
        let wait = match options.quarantine {
            Quarantine::Off => 0,
            Quarantine::Auto => quarter,
            Quarantine::Frees(frees) => {
                let full = heap.classes.small(FULL_QUARANTINE_SIZE);
                let full = full.map_or(slot_size, |class| class.slot_size().min(slot_size));
                (frees as usize * full / slot_size).max(quarter.min(frees as usize))
            }
        };
        let most = if busy { BULK_SLOTS } else { FEWEST_CANDIDATES };
        let bulk = (BULK_BYTES / slot_size).clamp(1, most);
        Self {
            candidates,
            wait,
            bulk,
        }
    }
}

#[derive(Default)]
#[repr(align(64))]
pub(super) struct Pool {
    key: PoolKey,
    shape: Shape,
    candidates: Stack<Vacant>,
    /// Oldest first. Slots from the bags join at the front.
    queue: Ring<Vacant>,
    /// How many at the back of the queue have yet to finish their wait.
    waiting: usize,
    /// The bags that it last borrowed from, and last took a fresh slot from.
    bag: Option<&'static Bag>,
    fresh_bag: Option<&'static Bag>,
    drawn: usize,
    /// Slots that it has borrowed since it was last drained, less those given back.
    borrowed: isize,
    /// The slots that it had when the process was forked. They are only ever given back.
    inherited: (Stack<Vacant>, Ring<Vacant>),
}

impl Pool {
    /// Comes before any other use.
    #[inline(always)]
    pub fn prepare(&mut self, key: PoolKey, heap: &Heap) -> &mut Self {
        if self.shape.bulk == 0 {
            (self.key, self.shape) = (key, Shape::new(heap, key.class, false));
        }
        self
    }

    /// How many slots of the queue may become candidates.
    fn spare(&self) -> usize {
        self.queue.len() - self.waiting
    }

    /// Whether it has borrowed a bag more than its candidates need, and so will use a new one whole.
    pub fn is_growing(&self) -> bool {
        self.borrowed >= (self.shape.candidates + self.key.class.slots_in_bag()) as isize
    }

    /// Queues freed slots, and returns to their bags those that the pool has no use for.
    ///
    /// # Safety
    /// They are of its class and partition.
    #[inline(always)]
    pub unsafe fn admit(
        &mut self,
        heap: &Heap,
        local: &mut Local,
        freed: impl ExactSizeIterator<Item = Vacant>,
    ) {
        let count = freed.len();
        if let Err(freed) = self.queue.extend(freed, heap.arena) {
            return Bins::lock(heap, self.key.class).give(local, freed);
        }
        self.waiting = self.shape.wait.min(self.waiting + count);
        // The thread may be about to draw a whole batch.
        if self.spare() > 2 * self.shape.bulk + local.longest_list(self.key.class).max(1) {
            self.give_back(heap, local, self.spare() - self.shape.bulk);
        }
    }

    #[inline(never)]
    fn give_back(&mut self, heap: &Heap, local: &mut Local, count: usize) {
        self.borrowed -= count as isize;
        Bins::lock(heap, self.key.class).give(local, self.queue.take_front(count));
    }

    /// Moves up to `count` slots to `drawn`, which is empty and has room for them. Each is chosen from
    /// a full set of candidates.
    #[inline(always)]
    pub fn draw(
        &mut self,
        heap: &Heap,
        local: &mut Local,
        drawn: &mut Stack<Vacant>,
        count: usize,
        supply: Supply,
    ) {
        if self.drawn < LITTLE_USE && self.drawn + count >= LITTLE_USE {
            self.shape = Shape::new(heap, self.key.class, true);
        }
        self.drawn += count;
        if self.spare() < count || self.candidates.len() < self.shape.candidates {
            self.borrow(heap, local, count, supply);
            if self.spare() == 0 || self.candidates.len() < self.shape.candidates {
                if supply == Supply::Whatever {
                    drawn.extend(self.draw_any(local).into_iter());
                }
                return;
            }
        }
        let (count, candidates) = (count.min(self.spare()), &mut *self.candidates);
        while drawn.len() < count.min(drawn.capacity()) {
            let places = local
                .random
                .many_below(candidates.len(), count - drawn.len());
            let pairs = self.queue.take_front(places.len()).zip(places);
            drawn.extend(pairs.map(|(next, place)| mem::replace(&mut candidates[place], next)));
        }
    }

    /// Swaps one in so many of the slots that were `drawn` for one whose memory is fresh.
    #[inline(never)]
    pub fn freshen(&mut self, heap: &Heap, local: &mut Local, drawn: &mut [Vacant]) -> Option<()> {
        for vacant in drawn {
            if local
                .random
                .below_wide(heap.options.fresh_interval as usize)
                == 0
            {
                let mut bins = Bins::lock(heap, self.key.class);
                let fresh = bins.take_fresh(local, (self.key, &mut self.fresh_bag))?;
                bins.give(local, [mem::replace(vacant, fresh)].into_iter());
            }
        }
        Some(())
    }

    /// Draws from whatever is left.
    #[cold]
    fn draw_any(&mut self, local: &mut Local) -> Option<Vacant> {
        let Some(last) = self.candidates.len().checked_sub(1) else {
            self.waiting = self.waiting.saturating_sub(1);
            return self.queue.pop_front();
        };
        self.candidates.swap(local.random.below(last + 1), last);
        self.candidates.pop()
    }

    /// Fills up the candidates, and gets `count` slots to replace them, as far as memory allows.
    #[inline(never)]
    fn borrow(
        &mut self,
        heap: &Heap,
        local: &mut Local,
        count: usize,
        supply: Supply,
    ) -> Option<()> {
        let _ = self.candidates.grow_to(self.shape.candidates, heap.arena);
        let room = self.shape.candidates.min(self.candidates.capacity());
        let mut bins = Bins::lock(heap, self.key.class);
        loop {
            let moved = self.spare().min(room.saturating_sub(self.candidates.len()));
            self.candidates.extend(self.queue.take_front(moved));
            let missing = room.saturating_sub(self.candidates.len());
            let Some(short) = (missing + count).checked_sub(self.spare() + 1) else {
                return Some(());
            };
            let (most, before) = (
                (short + self.shape.bulk).min(2 * BULK_SLOTS),
                self.queue.len(),
            );
            self.queue.reserve(most, heap.arena)?;
            self.queue
                .extend_front(bins.take(local, (self.key, &mut self.bag), most, supply)?);
            self.borrowed += (self.queue.len() - before) as isize;
        }
    }

    /// For a forked child. The slots lie scattered, and using one would copy its whole page.
    pub fn set_slots_aside(&mut self) {
        if self.inherited.0.len() + self.inherited.1.len() == 0 {
            self.inherited = (mem::take(&mut self.candidates), mem::take(&mut self.queue));
            (self.waiting, self.borrowed) = (0, 0);
        }
    }

    /// Returns its slots to their bags. Those that have yet to finish their wait go only if `all`.
    pub fn drain(&mut self, heap: &Heap, local: &mut Local, all: bool) {
        self.waiting *= usize::from(!all);
        let (spare, (candidates, queue)) = (self.spare(), &mut self.inherited);
        let waited = queue
            .len()
            .saturating_sub(usize::from(!all) * self.shape.wait);
        if self.candidates.len() + spare + candidates.len() + waited > 0 {
            let inherited = candidates.drain().chain(queue.take_front(waited));
            let own = self.candidates.drain().chain(self.queue.take_front(spare));
            Bins::lock(heap, self.key.class).give(local, inherited.chain(own));
        }
        (self.borrowed, self.bag) = (0, None);
    }
}
