//! What `fork` needs of the heap: all its locks, and new random choices for the child.

use core::sync::atomic::Ordering::Relaxed;

use super::crypto::Random;
use super::pool::Pool;
use super::{Cache, Heap};
use crate::sys::RawLock;

impl Heap {
    /// Every lock but that of the common cache, which comes first, and a gate's, which come next.
    /// A thread that holds one takes only those after it.
    pub fn locks(&self) -> impl Iterator<Item = &RawLock> {
        let shards = self.shards.all.iter().map(|shard| shard.raw());
        let stripes = self.stripes.iter().map(|stripe| stripe.raw());
        shards.chain(stripes).chain([
            self.shared.large.idle.raw(),
            self.shared.regions.raw(),
            self.shared.caches.raw(),
            self.arena.raw_lock(),
        ])
    }

    /// Moves the heap's generator on, and returns bytes that it will not use itself.
    pub fn draw_seed(&self) -> [u8; 32] {
        self.shared.caches.lock().seeder.bytes()
    }

    /// Replaces every generator that no thread has for its own.
    pub fn reseed(&self, seed: [u8; 32]) {
        self.shared.large.forks.fetch_add(1, Relaxed);
        self.shared.caches.lock().seeder.reseed(seed);
        let [common, regions, arena] = [(); 3].map(|()| self.draw_seed());
        self.common.lock().local.random.reseed(common);
        self.regions().reseed(Random::new(regions));
        self.arena.reseed(Random::new(arena));
    }

    /// Gives a child's cache a new generator, and forgets the slots that its parent has drawn too.
    pub fn redraw(&self, cache: &mut Cache) {
        cache.local.random.reseed(self.draw_seed());
        cache.return_ready_slots(self);
        for shard in self.shards.all {
            shard
                .lock()
                .pools
                .iter_mut()
                .for_each(Pool::set_slots_aside);
        }
    }
}
