//! Counting the heap by pool, for call sites and named partitions.

use core::cmp::Reverse;

use super::{Heap, Request};
use crate::crypto::Random;
use crate::diagnose::{ClassStats, PoolStats, Stats};
use crate::ledger::SizeClass;
use crate::slot::PoolKey;
use crate::space::{Arena, Directory};
use crate::sys::pkey::Key;

impl Heap {
    /// Fills in the number of pools and the largest, unless there is no memory to add them up in.
    pub fn count_pools(&self, stats: &mut Stats) {
        let _unlocked = self.unlock();
        let (mut scratch, mut totals) = (None, Directory::<(u32, ClassStats)>::default());
        self.each_part(|key, count| {
            if scratch.is_none() {
                scratch = Arena::new(Random::new(self.draw_seed()), Key::NONE);
            }
            let total = scratch.and_then(|arena| totals.entry(key.packed(), arena));
            if let Some((partition, total)) = total {
                *partition = key.partition;
                count(total);
            }
        });
        let mut largest = [None; Stats::LARGEST_POOLS];
        for &mut total in totals.iter_mut() {
            stats.pools += 1;
            let rank =
                |(_, total): (u32, ClassStats)| Reverse((total.resident_bytes, total.live_bytes));
            let place =
                largest.partition_point(|other| other.is_some_and(|it| rank(it) <= rank(total)));
            if place < largest.len() {
                largest[place..].rotate_right(1);
                largest[place] = Some(total);
            }
        }
        stats.largest_pools = largest
            .map(|total| total.and_then(|(partition, total)| self.describe(partition, total)));
        // SAFETY: the totals are not used again.
        scratch.inspect(|&arena| unsafe { Arena::destroy(arena) });
    }

    /// Gives `visit` each bag and large block that has a partition, as a function that adds it to a
    /// total. Large blocks take the place of the class that has no memory.
    fn each_part(&self, mut visit: impl FnMut(PoolKey, &dyn Fn(&mut ClassStats))) {
        let bags = self.shared.pools.bags();
        for bag in bags.filter(|bag| bag.key.partition != 0 && bag.has_bytes()) {
            visit(bag.key, &|total| {
                total.slot_size = bag.slot_size();
                Self::count_blocks_of(bag, total);
                self.count_pages_of(bag, total);
            });
        }
        for large in self.shared.large.records.iter() {
            let (class, partition, block) = (SizeClass::EMPTY, large.partition(), large.block());
            if partition != 0 && large.word.load().is_in_use() {
                visit(PoolKey { class, partition }, &|total| {
                    total.live_blocks += 1;
                    total.live_bytes += block.size;
                    total.resident_bytes += self.resident_bytes_of(block);
                });
            }
        }
    }

    fn describe(&self, partition: u32, total: ClassStats) -> Option<PoolStats> {
        Some(PoolStats {
            partition: Request::decode(partition, |site| self.sites.as_ref()?.describe(site))?,
            slot_size: total.slot_size,
            live_blocks: total.live_blocks,
            live_bytes: total.live_bytes,
            resident_bytes: total.resident_bytes,
        })
    }
}
