//! Counting the heap by pool, for call sites and named partitions.

#![allow(unsafe_code)]

use core::cmp::Reverse;

use super::{ClassStats, Partition, PoolStats, Stats, census};
use crate::heap::Heap;
use crate::heap::class::SizeClass;
use crate::heap::crypto::Random;
use crate::heap::slot::PoolKey;
use crate::heap::space::{Arena, Directory};
use crate::sys::memory::Residency;

/// Fills in the number of pools and the largest, unless there is no memory to add them up in.
pub(crate) fn count(heap: &Heap, stats: &mut Stats, describe: impl Fn(u32) -> Option<Partition>) {
    let (mut scratch, mut totals) = (None, Directory::<(u32, ClassStats)>::default());
    each_part(heap, |key, count| {
        if scratch.is_none() {
            scratch = Arena::new(Random::new(heap.draw_seed()), None);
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
    stats.largest_pools = largest.map(|pool| {
        let (partition, total) = pool?;
        Some(PoolStats {
            partition: describe(partition)?,
            slot_size: total.slot_size,
            live_blocks: total.live_blocks,
            live_bytes: total.live_bytes,
            resident_bytes: total.resident_bytes,
        })
    });
    // SAFETY: the totals are not used again.
    scratch.inspect(|&arena| unsafe { Arena::destroy(arena) });
}

/// Gives `visit` each bag and large block that has a partition, as a function that adds it to a
/// total. Large blocks take the place of the class that has no memory.
fn each_part(heap: &Heap, mut visit: impl FnMut(PoolKey, &dyn Fn(&mut ClassStats))) {
    let residency = Residency::new(heap.page);
    for bag in heap
        .bags()
        .filter(|bag| bag.key.partition != 0 && bag.has_bytes())
    {
        visit(bag.key, &|total| {
            total.slot_size = bag.key.class.slot_size();
            census::count_blocks_of(bag, total);
            census::count_pages_of(heap, &residency, bag, total);
        });
    }
    for record in heap.large_records().iter() {
        let (class, partition, block) = (SizeClass::EMPTY, record.partition(), record.block());
        if partition != 0 && record.phase().is_in_use() {
            visit(PoolKey { class, partition }, &|total| {
                total.live_blocks += 1;
                total.live_bytes += block.size;
                total.resident_bytes += census::resident_bytes_of(heap, &residency, block);
            });
        }
    }
}
