//! The sampled blocks that have not been freed, in a hash table by address.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::record::Counters;
use super::sampler::Weight;

/// Blocks within this many bytes share a bucket, so `free` reads few lines of the table.
const GRANULE: usize = 1 << 10;
/// Ends a chain. The entry of this number is never used.
const END: u32 = 0;

#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub(super) counters: Counters,
    pub(super) weight: Weight,
}

pub(super) struct Entry {
    /// Inverted, so that no scan for pointers takes it for one.
    address: usize,
    counters: Counters,
    next: u32,
    weight: Weight,
}

/// The first entry of each chain. Nearly all are empty, which `free` sees without a lock.
pub(super) struct Buckets([AtomicU32; 1 << 19]);

impl Buckets {
    #[inline(always)]
    fn of(&self, address: usize) -> &AtomicU32 {
        &self.0[address / GRANULE % self.0.len()]
    }

    #[inline(always)]
    pub fn may_hold(&self, address: usize) -> bool {
        self.of(address).load(Relaxed) != END
    }
}

pub(super) struct Live {
    buckets: &'static Buckets,
    entries: &'static mut [Entry],
    /// The last entry that was ever used, and the chain of those that are vacant again.
    last: u32,
    vacant: u32,
}

impl Live {
    pub fn new(buckets: &'static Buckets, entries: &'static mut [Entry]) -> Self {
        Self {
            buckets,
            entries,
            last: END,
            vacant: END,
        }
    }

    /// `None` if the table is full.
    pub fn insert(&mut self, address: usize, Sample { counters, weight }: Sample) -> Option<()> {
        let number = match self.vacant {
            END => self.last + 1,
            vacant => vacant,
        };
        let entry = self.entries.get_mut(number as usize)?;
        (self.last, self.vacant) = (self.last.max(number), entry.next);
        *entry = Entry {
            address: !address,
            counters,
            next: self.buckets.of(address).swap(number, Relaxed),
            weight,
        };
        Some(())
    }

    pub fn remove(&mut self, address: usize) -> Option<Sample> {
        let bucket = self.buckets.of(address);
        let (mut before, mut number) = (END, bucket.load(Relaxed));
        while number != END && self.entries[number as usize].address != !address {
            (before, number) = (number, self.entries[number as usize].next);
        }
        let entry = (number != END).then(|| &mut self.entries[number as usize])?;
        let (counters, weight, next) = (entry.counters, entry.weight, entry.next);
        (entry.next, self.vacant) = (self.vacant, number);
        match before {
            END => bucket.store(next, Relaxed),
            _ => self.entries[before as usize].next = next,
        }
        Some(Sample { counters, weight })
    }
}
