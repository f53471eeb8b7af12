//! The exchange between a thread and a pool. Once a batch, it does all that does not need a block.

use core::sync::atomic::Ordering::Relaxed;

use super::Heap;
use super::cache::{Cache, Local};
use super::class::{ALIGN, SizeClass, margins};
use super::pool::Supply;
use super::shard::{CALLS_IN_A_TICK, Shard};
use super::slot::{Depth, PoolKey, Ready, Slot, Vacant};
use super::space::Stack;
use crate::settings::Wipe;

/// A list holds about this much, so a big slot travels alone.
const BATCH_BYTES: usize = 4 << 10;
/// A thread adds its count of bytes to the heap's when it has come this far.
const UNTOLD_BYTES: usize = 16 << 10;

impl Heap {
    /// The most slots of `class` that a list of this thread may hold. It may be zero.
    #[inline]
    fn longest_list(local: &Local, class: SizeClass) -> usize {
        (class.slots_in(BATCH_BYTES).max(1)).min(local.longest)
    }

    /// How long a list becomes that has run out again. It starts at one, and doubles.
    #[inline]
    pub(super) fn next_capacity(local: &Local, class: SizeClass, now: usize) -> usize {
        (2 * now).max(1).min(Self::longest_list(local, class))
    }

    /// Hands in the freed slots of the class, and fills the empty ready list of `key`.
    #[inline(never)]
    pub(super) fn refill(&self, cache: &mut Cache, key: PoolKey, supply: Supply) -> Option<()> {
        let (class, local) = (key.class, &mut cache.local);
        let ready = match key.partition {
            0 => &mut cache.ready[class.index()],
            _ => cache.partitioned.entry(key.packed(), self.arena)?,
        };
        let mut count = Self::next_capacity(local, class, ready.capacity()).max(1);
        ready.grow_to(count, self.arena)?;
        if self.seams.rules.uneven_batches {
            count = 1 + local.random.below(count);
        }
        let freed = &mut cache.freed[class.index()];
        let calls = freed.len() + count;
        self.receive(local, freed);

        let mut shard = self.shards.lock(local, class);
        self.queue(&mut shard, local, freed);
        let pool = shard.pool(key, self)?;
        self.with_checks(
            class,
            #[inline(always)]
            |checks| {
                let (first, offsets) = (margins(class.slot_size()).0, self.classes.offsets(class));
                let is_fixed = self.seams.rules.fixed_offsets;
                pool.draw(
                    self,
                    local,
                    (count, supply),
                    #[inline(always)]
                    |slot, local| {
                        let slot = slot.make_ready(class, checks, |span| match offsets {
                            1 => first,
                            _ if is_fixed => {
                                first + checks.fixed_choice(span.start, offsets) * ALIGN
                            }
                            _ => first + local.random.below(offsets) * ALIGN,
                        });
                        if let Some(room) = ready.room() {
                            room.put(slot);
                        }
                    },
                );
            },
        );
        let (is_cold, is_growing) = (pool.is_cold(), pool.is_growing());
        drop(shard);

        let slots = ready.iter().map(|ready| ready.vacant().slot());
        if class.is_big() {
            slots.for_each(|slot| self.place_guards(slot.bag(), &mut local.random));
        } else if is_cold && class.is_small() {
            slots.for_each(|slot| self.fault_in(slot, is_growing));
        }
        self.count_out(local, (ready.len() * class.slot_size()) as isize);
        self.visit_neighbours(local, ready.len(), |index| ready[index].vacant().slot());
        let has_any = !ready.is_empty();
        self.count_calls(cache, calls);
        has_any.then_some(())
    }

    /// Adds a slot that has just been freed to its list, and hands in a list that is full.
    #[inline]
    pub(super) fn list_freed(&self, cache: &mut Cache, slot: Vacant) {
        let (class, local) = (slot.bag().key.class, &mut cache.local);
        let freed = &mut cache.freed[class.index()];
        let mut calls = 0;
        if class.is_small() && freed.room().is_none() {
            calls = freed.len();
            self.hand_in(local, freed);
            let _ = freed.grow_to(
                Self::next_capacity(local, class, freed.capacity()),
                self.arena,
            );
        }
        if let Some(room) = freed.room() {
            room.put(slot);
        } else if let Some(room) = cache.passing.room() {
            room.put(slot);
            (local.chores.last_alone, local.chores.alone_is_new) = (class, true);
            self.hand_in(local, &mut cache.passing);
            calls += 1;
        }
        self.count_calls(cache, calls);
    }

    /// Passes a list of freed slots, all of one class, to their pools.
    #[inline(never)]
    pub(super) fn hand_in(&self, local: &mut Local, freed: &mut Stack<Vacant>) {
        self.receive(local, freed);
        self.readmit_slots(local, freed);
    }

    /// Queues freed slots of one class, without asking the gate.
    pub fn readmit_slots(&self, local: &mut Local, freed: &mut Stack<Vacant>) {
        if let Some(class) = freed.first().map(|slot| slot.bag().key.class) {
            let mut shard = self.shards.lock(local, class);
            self.queue(&mut shard, local, freed);
        }
    }

    /// Checks freed slots while they are still in cache, since most writes after free come soon.
    /// Then a gate may take them.
    #[inline(always)]
    fn receive(&self, local: &mut Local, freed: &mut Stack<Vacant>) {
        let Some(key) = freed.first().map(|slot| slot.bag().key) else {
            return;
        };
        if key.class.is_small() && (self.options.wipe == Wipe::All || key.partition != 0) {
            self.verify_freed(local, key.class, freed);
        }
        self.visit_neighbours(local, freed.len(), |index| freed[index].slot());
        self.count_out(local, -((freed.len() * key.class.slot_size()) as isize));
        if let Some(gate) = self.seams.gate {
            gate.hold_slots(freed);
        }
    }

    #[inline(always)]
    fn queue(&self, shard: &mut Shard, local: &mut Local, freed: &mut Stack<Vacant>) {
        let Some(key) = freed.first().map(|slot| slot.bag().key) else {
            return;
        };
        if self.shared.has_partitions.load(Relaxed) {
            return self.queue_each(shard, local, freed);
        }
        match shard.pool(key, self) {
            Some(pool) => pool.admit(self, local, freed.drain()),
            None => self.ledger(key.class).give(local, freed.drain()),
        }
    }

    /// Queues slots that may be of several partitions.
    #[inline(never)]
    fn queue_each(&self, shard: &mut Shard, local: &mut Local, freed: &mut Stack<Vacant>) {
        for mut slot in freed.drain() {
            let key = slot.bag().key;
            if key.class.is_big() && key.partition != 0 {
                if shard.latest.is_none() {
                    shard.latest = self.arena.keep_array(|_| None);
                }
                if let Some(latest) = &mut shard.latest {
                    let Some(before) = latest[key.class.index()].replace(slot) else {
                        continue;
                    };
                    self.inspect(local, before.slot(), Depth::Whole);
                    slot = before;
                }
            }
            match shard.pool(slot.bag().key, self) {
                Some(pool) => pool.admit(self, local, [slot].into_iter()),
                None => self.ledger(key.class).give(local, [slot].into_iter()),
            }
        }
    }

    /// Hands in every freed slot of `cache`, and returns every ready one to the ledger.
    pub fn empty_lists(&self, cache: &mut Cache) {
        for freed in &mut cache.freed {
            self.hand_in(&mut cache.local, freed);
        }
        self.return_ready_slots(cache);
        self.tell_count(&mut cache.local);
    }

    pub(super) fn return_ready_slots(&self, cache: &mut Cache) {
        for ready in cache.ready.iter_mut().chain(cache.partitioned.iter_mut()) {
            if let Some(class) = ready.first().map(|ready| ready.vacant().bag().key.class) {
                self.count_out(
                    &mut cache.local,
                    -((ready.len() * class.slot_size()) as isize),
                );
                let slots = ready.drain().map(Ready::into_vacant);
                self.ledger(class).give(&mut cache.local, slots);
            }
        }
    }

    #[inline(always)]
    pub(super) fn count_out(&self, local: &mut Local, bytes: isize) {
        local.bytes_out += bytes;
        if local.bytes_out.unsigned_abs() >= UNTOLD_BYTES || local.longest == 0 {
            self.tell_count(local);
        }
    }

    fn tell_count(&self, local: &mut Local) {
        let bytes = core::mem::take(&mut local.bytes_out);
        self.shared.bytes_out.fetch_add(bytes, Relaxed);
        local.has_news = true;
    }

    /// Inspects the neighbours of as many of `count` slots as have earned it.
    #[inline(always)]
    fn visit_neighbours(&self, local: &mut Local, count: usize, slot: impl Fn(usize) -> Slot) {
        let interval = self.options.neighbour_interval as usize;
        if interval > 0 {
            while local.chores.neighbours < count {
                self.inspect_neighbours(local, slot(local.chores.neighbours));
                local.chores.neighbours += local.random.around(interval);
            }
            local.chores.neighbours -= count;
        }
    }

    /// Does the other chores that so many calls have earned.
    #[inline(always)]
    pub(super) fn count_calls(&self, cache: &mut Cache, calls: usize) {
        let interval = self.options.patrol_interval as usize;
        if interval > 0 {
            cache.local.chores.patrol += calls;
            while cache.local.chores.patrol >= interval {
                cache.local.chores.patrol -= interval;
                self.patrol(cache);
            }
        }
        cache.local.chores.clock += calls;
        if cache.local.chores.clock >= CALLS_IN_A_TICK {
            cache.local.chores.clock = 0;
            self.tick(&mut cache.local);
        }
    }
}
