//! The vacant slots of one class and partition in one shard: candidates, and a queue behind them.

use core::mem;

use super::Heap;
use super::cache::{Local, MOST_IN_BULK};
use super::class::SizeClass;
use super::ledger::BagId;
use super::slot::{PoolKey, Vacant};
use super::space::{Ring, Stack};
use crate::settings::Quarantine;

const FEWEST_CANDIDATES: usize = 8;
/// A quarantine given in frees holds for blocks up to this size, and shrinks in proportion above.
const FULL_QUARANTINE_SIZE: usize = 128;
const BULK_BYTES: usize = 16 << 10;
/// A pool that has drawn fewer slots than this has seen little use.
const LITTLE_USE: usize = 256;
const TICKS_BETWEEN_TRIMS: usize = 256;

#[derive(Clone, Copy, Default)]
pub(crate) struct Shape {
    /// How many slots a draw chooses among.
    pub candidates: usize,
    /// How many later frees a freed slot waits for.
    wait: usize,
    /// How many slots pass to or from the ledger at once.
    bulk: usize,
}

/// What a draw may settle for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Supply {
    /// Only a full set of candidates.
    Full,
    /// Any slot that needs no more address space, even one that has not waited.
    Whatever,
}

#[derive(Default)]
#[repr(align(64))]
pub(super) struct Pool {
    pub key: PoolKey,
    shape: Shape,
    candidates: Stack<Vacant>,
    /// Oldest first. Slots from the ledger join at the front.
    pub queue: Ring<Vacant>,
    /// How many at the back of the queue have yet to finish their wait.
    waiting: usize,
    /// The slots that it had when the process was forked. They are only ever given back.
    inherited: Option<(Stack<Vacant>, Ring<Vacant>)>,
    /// The bag that the ledger last lent from.
    claim: Option<BagId>,
    drawn: usize,
    /// Until it has drawn this many, a slot may well lie on a page that is not resident.
    cold_until: usize,
    /// Slots that it has taken from the ledger since it was last drained, less those given back.
    borrowed: isize,
    most_borrowed: isize,
    /// When it was last drained by a trim, on the heap's clock.
    trimmed_at: Option<usize>,
}

impl Heap {
    /// The shape of a pool of `class` that is `busy`, or has seen little use.
    pub fn shape(&self, class: SizeClass, busy: bool) -> Shape {
        let (options, slot_size) = (&self.options, class.slot_size());
        let addresses = 1_usize << options.entropy;
        let candidates = (options.pool_bytes / slot_size)
            .max(FEWEST_CANDIDATES)
            .min(addresses)
            .max(addresses.div_ceil(self.classes.offsets(class)))
            .min(self.seams.rules.most_candidates[usize::from(busy)]);
        let quarter = candidates.div_ceil(4);
        let wait = match options.quarantine {
            Quarantine::Off => 0,
            Quarantine::Auto => quarter,
            Quarantine::Frees(frees) => {
                let full = self.classes.small(FULL_QUARANTINE_SIZE);
                let full = full.map_or(slot_size, |class| class.slot_size().min(slot_size));
                (frees as usize * full / slot_size).max(quarter.min(frees as usize))
            }
        };
        let most = if busy {
            MOST_IN_BULK
        } else {
            FEWEST_CANDIDATES
        };
        let bulk = (BULK_BYTES / slot_size).clamp(1, most);
        Shape {
            candidates,
            wait,
            bulk,
        }
    }
}

impl Pool {
    /// Comes before any other use.
    #[inline(always)]
    pub fn prepare(&mut self, key: PoolKey, heap: &Heap) -> &mut Self {
        if self.shape.bulk == 0 {
            (self.key, self.shape) = (key, heap.shape(key.class, false));
        }
        self
    }

    /// How many slots of the queue may become candidates.
    #[inline(always)]
    fn spare(&self) -> usize {
        self.queue.len() - self.waiting
    }

    pub fn is_cold(&self) -> bool {
        self.drawn <= self.cold_until
    }

    /// Whether it has taken more than its candidates need, and so will use a new bag whole.
    pub fn is_growing(&self) -> bool {
        self.borrowed >= self.usual_stock()
    }

    /// Its candidates, and a bag more.
    fn usual_stock(&self) -> isize {
        (self.shape.candidates + self.key.class.slots_in_bag()) as isize
    }

    /// Queues freed slots, and returns to the ledger those that the pool has no use for.
    #[inline(always)]
    pub fn admit(
        &mut self,
        heap: &Heap,
        local: &mut Local,
        freed: impl ExactSizeIterator<Item = Vacant>,
    ) {
        let count = freed.len();
        if let Err(freed) = self.queue.extend(freed, heap.arena) {
            return heap.ledger(self.key.class).give(local, freed);
        }
        self.waiting = self.shape.wait.min(self.waiting + count);
        // The thread may be about to draw a whole batch.
        if self.spare() > 2 * self.shape.bulk + Heap::longest_list(local, self.key.class).max(1) {
            self.give_back(heap, local);
        }
    }

    /// Takes slots that were drawn and never used, which need not wait.
    pub fn take_back_unused(
        &mut self,
        heap: &Heap,
        local: &mut Local,
        slots: impl ExactSizeIterator<Item = Vacant>,
    ) {
        if self.spare() > 2 * self.shape.bulk
            || self.queue.reserve(slots.len(), heap.arena).is_none()
        {
            self.borrowed -= slots.len() as isize;
            return heap.ledger(self.key.class).give(local, slots);
        }
        slots.for_each(|slot| _ = self.queue.push_front(slot, heap.arena));
    }

    #[inline(never)]
    fn give_back(&mut self, heap: &Heap, local: &mut Local) {
        let (count, class) = (self.spare() - self.shape.bulk, self.key.class);
        self.borrowed -= count as isize;
        heap.ledger(class).give(local, self.queue.take_front(count));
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
        let comes_of_age = self.drawn < LITTLE_USE && self.drawn + count >= LITTLE_USE;
        if comes_of_age {
            self.shape = heap.shape(self.key.class, true);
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
        let places = local.random.many_below(candidates.len(), count);
        let pairs = places.zip(self.queue.take_front(count));
        drawn.extend(pairs.map(|(place, next)| mem::replace(&mut candidates[place], next)));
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
    fn borrow(&mut self, heap: &Heap, local: &mut Local, count: usize, supply: Supply) {
        let (wanted, key) = (self.shape.candidates, self.key);
        let _ = self.candidates.grow_to(wanted, heap.arena);
        let room = wanted.min(self.candidates.capacity());
        let waited = self.spare().min(room.saturating_sub(self.candidates.len()));
        self.candidates.extend(self.queue.take_front(waited));
        let mut ledger = heap.ledger(key.class);
        while self.candidates.len() < room || self.spare() < count {
            let for_candidates = room.saturating_sub(self.candidates.len());
            let for_queue = (count + self.shape.bulk - 1).saturating_sub(self.spare());
            if self.queue.reserve(for_queue, heap.arena).is_none() {
                return;
            }
            let most = for_candidates + for_queue;
            let Some((bag, lot)) = ledger.take(local, key, &mut self.claim, most, supply) else {
                return;
            };
            self.borrowed += lot.len() as isize;
            self.most_borrowed = self.most_borrowed.max(self.borrowed);
            if !bag.is_all_populated() {
                self.cold_until = self.drawn + 4 * wanted;
            }
            // Now they lie in order. They will be drawn in none that the processor could foresee.
            let slot_of = Vacant::slots_of(key.class);
            let mut lot = lot.inspect(|slot| slot_of(slot).prefetch());
            self.candidates.extend(lot.by_ref().take(for_candidates));
            lot.for_each(|slot| _ = self.queue.push_front(slot, heap.arena));
        }
    }

    /// Whether a trim is to leave it alone: it was trimmed a moment ago, and has not shrunk since.
    /// Emptying it again would only make the program fault the same pages in.
    pub fn outlasts_trim(&mut self, now: usize) -> bool {
        let is_recent = self
            .trimmed_at
            .is_some_and(|then| now < then + TICKS_BETWEEN_TRIMS);
        let has_shrunk = self.most_borrowed - self.borrowed > self.usual_stock();
        if has_shrunk || !is_recent {
            self.trimmed_at = Some(now);
        }
        is_recent && !has_shrunk
    }

    /// For a forked child. The slots lie scattered, and using one would copy its whole page.
    pub fn set_slots_aside(&mut self) {
        if self.inherited.is_none() {
            self.inherited = Some((mem::take(&mut self.candidates), mem::take(&mut self.queue)));
            (self.waiting, self.borrowed) = (0, 0);
        }
    }

    /// Returns its slots to the ledger. Those that have yet to finish their wait go only if `all`,
    /// and otherwise give up the pages that they have to themselves.
    pub fn drain(&mut self, heap: &Heap, local: &mut Local, all: bool) {
        if let Some((mut candidates, mut queue)) = self.inherited.take() {
            let mut ledger = heap.ledger(self.key.class);
            ledger.give(local, candidates.drain());
            ledger.give(local, queue.take_front(usize::MAX));
        }
        if all {
            self.waiting = 0;
        }
        if self.candidates.len() + self.spare() > 0 {
            let (mut ledger, spare) = (heap.ledger(self.key.class), self.spare());
            ledger.give(local, self.candidates.drain());
            ledger.give(local, self.queue.take_front(spare));
        }
        if self.key.class.is_big() {
            self.queue
                .newest_first()
                .for_each(|slot| heap.release_own_pages(local, slot));
        }
        (self.borrowed, self.most_borrowed, self.claim) = (0, 0, None);
    }
}
