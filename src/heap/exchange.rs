//! The exchange between a thread and a pool. Once a batch, it does all that does not need a block.

#![allow(unsafe_code)]

use core::sync::atomic::Ordering::Relaxed;

use super::bins::{Bins, Supply, warm_up};
use super::cache::{Cache, Local};
use super::class::{ALIGN, SizeClass, margins};
use super::shard::Shard;
use super::slot::{Depth, PoolKey, Ready, Vacant};
use super::space::Stack;
use super::{Heap, Passage, inspect};
use crate::settings::Wipe;

/// A heap with less than this in its slots stays in the processor's caches.
const FITS_THE_CACHES: usize = 1 << 20;

impl Cache {
    /// Hands in the freed slots of the class, and fills the empty ready list of `key`.
    #[inline(never)]
    pub(super) fn refill(&mut self, heap: &Heap, key: PoolKey, supply: Supply) -> Option<()> {
        let (class, local, drawn) = (key.class, &mut self.local, &mut self.passing);
        let ready = match key.partition {
            0 => &mut self.ready[class.index()],
            _ => self.partitioned.entry(key.packed(), heap.arena)?,
        };
        let mut count = local.next_capacity(class, ready.capacity()).max(1);
        ready.grow_to(count, heap.arena)?;
        if heap.seams.rules.uneven_batches {
            count = 1 + local.random.below(count);
        }
        local.chores.calls += count;
        let freed = &mut self.freed[class.index()];
        // SAFETY: each list has slots of its own class, and so has a pool.
        unsafe {
            receive(heap, local, class, freed);
            let mut shard = heap.shards.lock(local, class);
            queue(heap, local, &mut shard, class, freed);
            let pool = shard.pool(key, heap)?;
            pool.draw(heap, local, drawn, count, supply);
            // Fresh memory is bounded only by giving the old back.
            if heap.options.fresh_interval != 0 && !heap.shared.keeps_pages.load(Relaxed) {
                pool.freshen(heap, local, drawn);
            }
            let is_growing = pool.is_growing();
            drop(shard);
            audit(heap, class, Passage::Out, drawn);
            prepare(heap, local, (class, is_growing), drawn, ready);
            local.count_out(heap, (ready.len() * class.slot_size()) as isize);
            visit_neighbours(heap, local, class, ready, Ready::vacant);
        }
        (!ready.is_empty()).then_some(())
    }

    /// Adds a slot that has just been freed to its list, and hands in a list that is full.
    #[inline]
    pub(super) fn list_freed(&mut self, heap: &Heap, vacant: Vacant) {
        let class = vacant.slot(heap.map).class();
        let (local, freed) = (&mut self.local, &mut self.freed[class.index()]);
        // SAFETY: each list has slots of the class.
        unsafe {
            if heap.options.check_at_free {
                inspect::inspect_around(heap, local, &vacant);
            }
            if class.is_small() && freed.room().is_none() {
                self.fetches_around[class.index()] = are_neighbours(heap, freed);
                hand_in(heap, local, class, freed);
                let _ = freed.grow_to(local.next_capacity(class, freed.capacity()), heap.arena);
            }
            if let Some(room) = freed.room() {
                room.put(vacant);
            } else if let Some(room) = self.passing.room() {
                let address = vacant.address();
                room.put(vacant);
                hand_in(heap, local, class, &mut self.passing);
                local.chores.freed_alone = address;
            }
        }
    }

    pub(super) fn hand_in_all(&mut self, heap: &Heap) {
        for (class, freed) in SizeClass::all().zip(&mut self.freed) {
            // SAFETY: the list is that of the class.
            unsafe { hand_in(heap, &mut self.local, class, freed) };
        }
    }

    /// Hands in every freed slot, and returns every ready one to its bag.
    pub fn empty_lists(&mut self, heap: &Heap) {
        self.hand_in_all(heap);
        self.return_ready_slots(heap);
        self.local.tell_count(heap);
    }

    pub(super) fn return_ready_slots(&mut self, heap: &Heap) {
        let (local, unused) = (&mut self.local, &mut self.passing);
        for ready in self.ready.iter_mut().chain(self.partitioned.iter_mut()) {
            let Some(key) = ready.first().map(|it| it.vacant().slot(heap.map).bag().key) else {
                continue;
            };
            unused.extend(ready.drain().map(Ready::into_vacant));
            audit(heap, key.class, Passage::Back, unused);
            local.count_out(heap, -((unused.len() * key.class.slot_size()) as isize));
            Bins::lock(heap, key.class).give(local, unused.drain());
        }
    }
}

/// Blocks that were allocated in order lie shuffled, which defeats the processor's own prefetching
/// when the program frees them in order. Says whether it does so, in a heap that is too big to cache.
fn are_neighbours(heap: &Heap, freed: &[Vacant]) -> bool {
    let is_near = |pair: &&[Vacant]| pair[0].address().abs_diff(pair[1].address()) < 256 << 10;
    heap.slot_bytes() > FITS_THE_CACHES
        && freed.windows(2).step_by(4).filter(is_near).count() * 16 > freed.len()
}

#[inline(always)]
fn audit(heap: &Heap, class: SizeClass, passage: Passage, slots: &[Vacant]) {
    let addresses = Vacant::addresses(slots);
    (heap.seams.auditor).inspect(|auditor| auditor.audit(heap, class, passage, addresses));
}

/// Chooses the offsets of slots that have been drawn, and computes their canaries in one run.
///
/// # Safety
/// They are of `class`, here and below.
#[inline(never)]
unsafe fn prepare(
    heap: &Heap,
    local: &mut Local,
    (class, is_growing): (SizeClass, bool),
    drawn: &mut Stack<Vacant>,
    ready: &mut Stack<Ready>,
) {
    let (first, offsets) = (margins(class.slot_size()).0, heap.classes.offsets(class));
    let (map, is_fixed) = (heap.map, heap.seams.rules.fixed_offsets);
    heap.with_checks(
        class,
        #[inline(always)]
        // SAFETY: the caller's promise, and each slot is that of its `vacant`.
        |checks| unsafe {
            ready.extend_with(
                drawn.drain(),
                #[inline(always)]
                |vacant| {
                    let slot = vacant.slot_of(map, checks.class);
                    let offset = match checks.class.is_tiny() {
                        true => 0,
                        false if is_fixed => {
                            first + checks.fixed_choice(vacant.address(), offsets) * ALIGN
                        }
                        false => first + local.random.below(offsets) * ALIGN,
                    };
                    warm_up(heap, &mut local.random, slot, is_growing);
                    Ready::new(vacant, slot, checks, offset)
                },
            )
        },
    );
}

/// Passes freed slots to their pools.
#[inline(never)]
unsafe fn hand_in(heap: &Heap, local: &mut Local, class: SizeClass, freed: &mut Stack<Vacant>) {
    // SAFETY: the caller's promise.
    unsafe {
        receive(heap, local, class, freed);
        readmit(heap, local, class, freed);
    }
}

/// Queues freed slots, without asking the gate.
///
/// # Safety
/// They are of `class`.
#[inline]
pub(crate) unsafe fn readmit(
    heap: &Heap,
    local: &mut Local,
    class: SizeClass,
    freed: &mut Stack<Vacant>,
) {
    if !freed.is_empty() {
        let mut shard = heap.shards.lock(local, class);
        // SAFETY: the caller's promise.
        unsafe { queue(heap, local, &mut shard, class, freed) };
    }
}

/// Checks freed slots at once, since most writes after free come soon. Then a gate may take them.
#[inline(always)]
unsafe fn receive(heap: &Heap, local: &mut Local, class: SizeClass, freed: &mut Stack<Vacant>) {
    if freed.is_empty() {
        return;
    }
    audit(heap, class, Passage::Back, freed);
    // A partition may never draw again.
    let has_partitions = heap.shared.has_partitions.load(Relaxed);
    if has_partitions {
        inspect::inspect_freed_alone(heap, local, Depth::Glance);
    }
    // SAFETY: the caller's promise.
    unsafe {
        if class.is_small() && (heap.options.wipe == Wipe::All || has_partitions) {
            inspect::verify_freed(heap, local, class, freed);
        }
        if !heap.options.check_at_free {
            visit_neighbours(heap, local, class, freed, |vacant| vacant);
        }
    }
    local.chores.calls += freed.len();
    local.count_out(heap, -((freed.len() * class.slot_size()) as isize));
    heap.seams.gate.inspect(|gate| gate.hold_slots(heap, freed));
}

#[inline(always)]
unsafe fn queue(
    heap: &Heap,
    local: &mut Local,
    shard: &mut Shard,
    class: SizeClass,
    freed: &mut Stack<Vacant>,
) {
    let has_partitions = heap.shared.has_partitions.load(Relaxed);
    let partition_of = |it: &Vacant| it.slot(heap.map).bag().key.partition;
    while let Some(last) = freed.last() {
        let (mut partition, mut first) = (0, 0);
        if has_partitions {
            partition = partition_of(last);
            let run = freed
                .iter()
                .rev()
                .take_while(|it| partition_of(it) == partition);
            first = freed.len() - run.count();
        }
        match shard.pool(PoolKey { class, partition }, heap) {
            // SAFETY: the caller's promise, and the run is of that partition.
            Some(pool) => unsafe { pool.admit(heap, local, freed.drain_from(first)) },
            None => Bins::lock(heap, class).give(local, freed.drain_from(first)),
        }
    }
}

/// Inspects the neighbours of as many of `slots` as have earned it.
#[inline(never)]
unsafe fn visit_neighbours<T>(
    heap: &Heap,
    local: &mut Local,
    class: SizeClass,
    slots: &[T],
    vacant: impl Fn(&T) -> &Vacant,
) {
    let interval = heap.options.neighbour_interval as usize;
    if interval == 0 {
        return;
    }
    for slot in slots.iter().take_while(|_| interval == 1) {
        inspect::prefetch_neighbours(vacant(slot).address(), class.slot_size());
    }
    heap.with_checks(
        class,
        #[inline(always)]
        |checks| {
            while let Some(due) = slots.get(local.chores.neighbours) {
                // SAFETY: the caller's promise.
                unsafe { inspect::inspect_neighbours(heap, local, checks, vacant(due)) };
                local.chores.neighbours += local.random.around(interval);
            }
        },
    );
    local.chores.neighbours -= slots.len();
}
