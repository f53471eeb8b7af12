//! Which buffer a call draws from, or frees to.
//!
//! Each pool has a common buffer, behind a lock. A thread that keeps coming back takes it for its
//! own, so that a thread pays for buffers only where it is busy.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::Heap;
use crate::cache::{Age, Buffer, Cache, FREES_WHILE_YOUNG, Local, Shape};
use crate::ledger::{Book, CLASS_COUNT, Loan, SizeClass};
use crate::server::LINES;
use crate::slot::{Bag, PoolKey, Slot};
use crate::space::{Arena, Directory, Table};
use crate::sys::Lock;

/// Classes are dealt among this many ledgers, so that threads seldom wait for each other.
const SHARDS: usize = LINES;
const VISITS_BEFORE_OWNING: u8 = 255;
/// Above this, a lock is nothing beside the cost of the block, and a buffer each is dear.
const LARGEST_OWNED_SLOT: usize = 16 << 10;
/// So few bags are likely to be in the processor's caches.
const CACHED_BAGS: usize = 16;

pub(super) struct Pools {
    pub common: &'static [Lock<Common>; CLASS_COUNT],
    pub shards: &'static [CachePadded<Shard>; SHARDS],
}

/// The common buffers of one class.
#[derive(Default)]
pub(super) struct Common {
    plain: Buffer,
    partitioned: Directory<Buffer>,
}

pub(super) struct Shard {
    /// Reached through `Heap::ledger`.
    pub ledger: Lock<Book>,
    pub number: usize,
    /// By their number in the ledger. Added to under its lock.
    pub bags: Table<&'static Bag>,
    /// Bags that were unmapped, and whose records can be used again.
    pub vacant_bags: AtomicU32,
    pools: AtomicU32,
}

/// What a draw settles for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Supply {
    Full,
    /// Any free slot, since the alternative is to fail.
    Whatever,
}

/// Who a buffer serves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    Common,
    Own,
}

impl Pools {
    pub fn new(arena: &'static Arena) -> Option<Self> {
        Some(Self {
            common: arena.keep_array(|_| Lock::default())?,
            shards: arena.keep_array(|number| {
                CachePadded::new(Shard {
                    number,
                    ledger: Lock::new(Book::new(arena)),
                    bags: Table::new(),
                    vacant_bags: AtomicU32::new(0),
                    pools: AtomicU32::new(0),
                })
            })?,
        })
    }

    #[inline]
    pub fn shard(&self, class: SizeClass) -> &Shard {
        &self.shards[class.index() % SHARDS]
    }

    /// Every bag that has address space.
    pub fn bags(&self) -> impl Iterator<Item = &'static Bag> {
        let all = self.shards.iter().flat_map(|shard| shard.bags.iter());
        all.copied().filter(|bag| bag.is_mapped())
    }
}

impl Shard {
    #[inline]
    pub fn slot(&self, loan: Loan) -> Option<Slot> {
        self.bags.get(loan.bag as usize)?.slot(loan.index as usize)
    }
}

impl Common {
    pub fn buffers(&mut self) -> impl Iterator<Item = &mut Buffer> {
        [&mut self.plain]
            .into_iter()
            .chain(self.partitioned.iter_mut())
    }
}

impl Heap {
    /// A random free slot of a pool.
    #[inline]
    pub(super) fn draw(&self, cache: &mut Cache, key: PoolKey, supply: Supply) -> Option<Slot> {
        self.with_buffer(cache, key, |buffer, local, usage| {
            let ticket = if buffer.can_draw() || self.refill(buffer, local, key, usage).is_some() {
                if usage == Use::Common {
                    // Choosing late leaves nothing in a common buffer for a forked child to repeat.
                    buffer.choose_next(&mut local.random);
                }
                // SAFETY: the buffer can be drawn from.
                unsafe {
                    let ticket = buffer.peek();
                    buffer.advance(&mut local.random.draw()).slot().prefetch();
                    ticket
                }
            } else {
                (supply == Supply::Whatever).then(|| buffer.pop_any())??
            };
            self.place_guards(ticket.slot().bag, &mut local.random);
            Some(ticket.slot())
        })?
    }

    /// Starts the wait of a slot that has been freed.
    #[inline]
    pub(super) fn queue(&self, cache: &mut Cache, slot: Slot) {
        if slot.is_big() {
            self.release_if_unlimited(&mut cache.local, slot);
        }
        let queued = self.with_buffer(cache, slot.bag.key, |buffer, local, usage| {
            if usage == Use::Common {
                self.count_free(buffer, slot.bag.key);
            }
            if !buffer.has_room() {
                let class = slot.bag.key.class;
                let outgrows_caches = self.shared.pools.shard(class).bags.len() > CACHED_BAGS;
                local.draining[class.index()] = outgrows_caches && buffer.is_draining_a_bag();
                self.give_batch(local, buffer.pop_batch());
            }
            // SAFETY: an open buffer that is full has a batch of rested slots, which just left.
            unsafe { buffer.push_back(slot.ticket()) };
        });
        if queued.is_none() {
            self.give(
                &mut cache.local,
                slot.bag.key.class,
                &[slot.ticket().loan()],
            );
        }
    }

    /// Lengthens a young buffer's wait before any freed slot could leave it.
    fn count_free(&self, common: &mut Buffer, key: PoolKey) {
        let grow = |common: &mut Buffer| common.grow(self.shape(key, Age::Grown), self.arena);
        if common.uses != FREES_WHILE_YOUNG || grow(common).is_some() {
            common.uses = common.uses.saturating_add(1);
        }
    }

    pub(super) fn shape(&self, key: PoolKey, age: Age) -> Shape {
        Shape::new(key, age, &self.options, &self.classes)
    }

    /// Runs `work` on an open buffer of a pool. `None` if there is no memory for one.
    #[inline(always)]
    fn with_buffer<T>(
        &self,
        cache: &mut Cache,
        key: PoolKey,
        work: impl FnOnce(&mut Buffer, &mut Local, Use) -> T,
    ) -> Option<T> {
        let Cache { local, buffers, .. } = cache;
        let mut lock;
        let (buffer, usage) = match buffers.of(key, self.arena) {
            Some(own) if own.is_open() => (own, Use::Own),
            own => {
                lock = self.shared.pools.common[key.class.index()].lock();
                self.visit(&mut lock, own, key, local)?
            }
        };
        Some(work(buffer, local, usage))
    }

    /// The open buffer for a thread whose `own` is closed. It may become the thread's own.
    #[inline(never)]
    fn visit<'a>(
        &self,
        common: &'a mut Common,
        own: Option<&'a mut Buffer>,
        key: PoolKey,
        local: &mut Local,
    ) -> Option<(&'a mut Buffer, Use)> {
        let common = match key.partition {
            0 => &mut common.plain,
            partition => common.partitioned.entry(partition, self.arena)?,
        };
        if !common.is_open() {
            let pools = &self.shared.pools.shard(key.class).pools;
            let (pool, shape) = (pools.fetch_add(1, Relaxed), self.shape(key, Age::Young));
            *common = Buffer::open(pool, shape, self.arena)?;
        }
        let Some(own) = own.filter(|_| key.class.slot_size() <= LARGEST_OWNED_SLOT) else {
            return Some((common, Use::Common));
        };
        own.uses = own.uses.saturating_add(1);
        let grow = |common: &mut Buffer| common.grow(self.shape(key, Age::Busy), self.arena);
        if own.uses < VISITS_BEFORE_OWNING || grow(common).is_none() {
            return Some((common, Use::Common));
        }
        // The thread takes the whole pool, so that it shares no cache line with other threads.
        *own = core::mem::take(common);
        for ticket in own.tickets() {
            self.place_guards(ticket.slot().bag, &mut local.random);
        }
        own.choose_next(&mut local.random);
        Some((own, Use::Own))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::heap::{Claim, Request};
    use crate::settings::Options;

    /// The fast path draws without a look at the bag.
    #[test]
    fn a_threads_own_buffer_holds_only_slots_of_guarded_bags() {
        for seed in 0..32 {
            let heap = Heap::create(&Options::strict(), [seed; 32]).unwrap();
            let cache = heap.take_cache().unwrap();
            for call in 0..300 {
                let block = heap.allocate(cache, Request::new(24)).unwrap();
                if call < usize::from(seed) {
                    // SAFETY: the block is not used again.
                    unsafe { heap.free(cache, block.addr().get(), Claim::MALLOC) };
                }
                let mut own = cache.buffers.iter_mut().flat_map(|buffer| buffer.tickets());
                assert!(own.all(|ticket| ticket.slot().bag.guarded.load(Relaxed)));
            }
            assert!(cache.buffers.iter_mut().any(|buffer| buffer.is_open()));
        }
    }
}
