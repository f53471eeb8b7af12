//! The exchange between a thread and a pool. Once a batch, it does all that does not need a block.

use core::sync::atomic::Ordering::Relaxed;

use super::Heap;
use super::cache::{Cache, Local};
use super::class::{ALIGN, SizeClass, margins};
use super::pool::Supply;
use super::shard::{CALLS_IN_A_TICK, Shard};
use super::slot::{Depth, PoolKey, Ready, Vacant};
use super::space::Stack;
use crate::settings::Wipe;
use crate::sys::pages::round_down;
use crate::sys::prefetch;

/// A list holds about this much, so a big slot travels alone.
const BATCH_BYTES: usize = 8 << 10;
/// A thread adds its count of bytes to the heap's when it has come this far.
const UNTOLD_BYTES: usize = 16 << 10;

impl Heap {
    /// The most slots of `class` that a list of this thread may hold. It may be zero.
    #[inline]
    pub(super) fn longest_list(local: &Local, class: SizeClass) -> usize {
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
        local.chores.calls += count;
        self.receive(local, freed);

        let mut shard = self.shards.lock(local, class);
        self.queue(&mut shard, local, freed);
        let pool = shard.pool(key, self)?;
        pool.draw(self, local, &mut cache.passing, count, supply);
        let (is_cold, is_growing) = (pool.is_cold(), pool.is_growing());
        drop(shard);

        cache
            .passing
            .last()
            .inspect(|first| first.slot().prefetch());
        for slot in cache.passing.iter() {
            self.ensure_guards(slot, &mut local.random);
        }
        self.prepare(local, class, &mut cache.passing, ready);
        if is_cold && class.is_small() {
            ready
                .iter()
                .for_each(|slot| self.fault_in(slot, is_growing));
        }
        self.count_out(local, (ready.len() * class.slot_size()) as isize);
        self.visit_neighbours(local, ready.len(), |index| ready[index].vacant());
        (!ready.is_empty()).then_some(())
    }

    /// Chooses the offsets of slots that have been drawn, and computes their canaries in one run.
    #[inline(never)]
    fn prepare(
        &self,
        local: &mut Local,
        class: SizeClass,
        drawn: &mut Stack<Vacant>,
        ready: &mut Stack<Ready>,
    ) {
        let (first, offsets) = (margins(class.slot_size()).0, self.classes.offsets(class));
        self.with_checks(
            class,
            #[inline(always)]
            |checks| {
                let (slots, kind) = (drawn.drain(), (class, checks));
                if offsets == 1 {
                    Ready::prepare(ready, slots, kind, |_| first);
                } else if self.seams.rules.fixed_offsets {
                    Ready::prepare(ready, slots, kind, |span| {
                        first + checks.fixed_choice(span.start, offsets) * ALIGN
                    });
                } else {
                    let mut choices = local.random.many_below(offsets, slots.len());
                    Ready::prepare(ready, slots, kind, |_| {
                        first + choices.next().unwrap_or(0) * ALIGN
                    });
                }
            },
        );
    }

    /// Adds a slot that has just been freed to its list, and hands in a list that is full.
    #[inline]
    pub(super) fn list_freed(&self, cache: &mut Cache, slot: Vacant) {
        let (class, local) = (slot.bag().key.class, &mut cache.local);
        let freed = &mut cache.freed[class.index()];
        if class.is_small() && freed.room().is_none() {
            self.fetch_ahead(class, freed);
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
        }
    }

    /// Blocks that were allocated in order lie shuffled, which defeats the processor's own
    /// prefetching when the program frees them in order. So each free fetches for those around it.
    #[inline(never)]
    fn fetch_ahead(&self, class: SizeClass, freed: &[Vacant]) {
        const FITS_THE_CACHES: isize = 2 << 20;
        const LINES: usize = 8;
        let shares_bag = |pair: &&[Vacant]| core::ptr::eq(pair[0].bag(), pair[1].bag());
        if self.shared.bytes_out.load(Relaxed) > FITS_THE_CACHES
            && 3 * freed.windows(2).filter(shares_bag).count() > freed.len()
        {
            for slot in freed.iter().map(Vacant::slots_of(class)) {
                let first = round_down(slot.span().start, LINES * 64);
                (0..LINES).for_each(|line| prefetch(first + line * 64));
            }
        }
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
        local.chores.calls += freed.len();
        self.visit_neighbours(local, freed.len(), |index| &freed[index]);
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
        for slot in freed.drain() {
            let key = slot.bag().key;
            let came_at_once = key.partition != 0 && (key.class.is_big() || local.longest == 0);
            if came_at_once && shard.latest.is_none() {
                shard.latest = self.arena.keep_array(|_| None);
            }
            let mut slot = Some(slot);
            if let Some(latest) = shard.latest.as_mut().map(|all| &mut all[key.class.index()])
                && let Some(before) = core::mem::replace(latest, slot.take_if(|_| came_at_once))
            {
                self.inspect(local, &before, Depth::Whole);
                self.queue_one(shard, local, before);
            }
            if let Some(slot) = slot {
                self.queue_one(shard, local, slot);
            }
        }
    }

    #[inline(always)]
    fn queue_one(&self, shard: &mut Shard, local: &mut Local, slot: Vacant) {
        let key = slot.bag().key;
        match shard.pool(key, self) {
            Some(pool) => pool.admit(self, local, [slot].into_iter()),
            None => self.ledger(key.class).give(local, [slot].into_iter()),
        }
    }

    /// Hands in every freed slot of `cache`, and returns every ready one to its pool.
    pub fn empty_lists(&self, cache: &mut Cache) {
        for freed in &mut cache.freed {
            self.hand_in(&mut cache.local, freed);
        }
        self.return_ready_slots(cache);
        self.tell_count(&mut cache.local);
    }

    pub(super) fn return_ready_slots(&self, cache: &mut Cache) {
        for ready in cache.ready.iter_mut().chain(cache.partitioned.iter_mut()) {
            if let Some(key) = ready.first().map(|ready| ready.vacant().bag().key) {
                let local = &mut cache.local;
                self.count_out(local, -((ready.len() * key.class.slot_size()) as isize));
                let (slots, mut shard) = (
                    ready.drain().map(Ready::into_vacant),
                    self.shards.lock(local, key.class),
                );
                match shard.pool(key, self) {
                    Some(pool) => pool.take_back_unused(self, local, slots),
                    None => self.ledger(key.class).give(local, slots),
                }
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
    fn visit_neighbours<'a>(
        &self,
        local: &mut Local,
        count: usize,
        slot: impl Fn(usize) -> &'a Vacant,
    ) {
        let interval = self.options.neighbour_interval as usize;
        if interval == 0 {
            return;
        }
        let mut due = None;
        while local.chores.neighbours < count {
            // Those of the next slot load while those of this one are read.
            let next = slot(local.chores.neighbours);
            next.slot().prefetch_neighbours();
            if let Some(slot) = due.replace(next) {
                self.inspect_neighbours(local, slot);
            }
            local.chores.neighbours += local.random.around(interval);
        }
        local.chores.neighbours -= count;
        if let Some(slot) = due {
            self.inspect_neighbours(local, slot);
        }
    }

    /// Does the other chores that calls have earned. It comes once a call is over, when the stack is
    /// shallow.
    #[inline(always)]
    pub fn do_chores(&self, cache: &mut Cache) {
        let calls = core::mem::take(&mut cache.local.chores.calls);
        let (chores, interval) = (
            &mut cache.local.chores,
            self.options.patrol_interval as usize,
        );
        (chores.patrol, chores.clock) = (chores.patrol + calls, chores.clock + calls);
        if chores.clock >= CALLS_IN_A_TICK {
            chores.clock = 0;
            self.tick(&mut cache.local);
        }
        if cache.local.chores.surplus_books != 0 {
            self.release_surplus(&mut cache.local);
        }
        while interval > 0 && cache.local.chores.patrol >= interval {
            cache.local.chores.patrol -= interval;
            self.patrol(cache);
        }
    }
}
