//! Counting the heap, by reading its words. Nothing is counted as calls are made.

use core::sync::atomic::Ordering::Relaxed;

use super::Heap;
use crate::cache::Age;
use crate::diagnose::{Block, ClassStats, Stats};
use crate::ledger::{ALIGN, CLASS_COUNT, SizeClass};
use crate::settings::Sites;
use crate::slot::{Bag, PoolKey, Slot, State, Word};
use crate::sys::pages;

const _: () = assert!(CLASS_COUNT <= Stats::MOST_CLASSES);

impl Heap {
    /// All but resident and released bytes. Makes no system call.
    pub fn stats(&self) -> Stats {
        let _unlocked = self.unlock();
        let shared = self.shared;
        let mut stats = Stats {
            mapped_bytes: self.regions().mapped(),
            guards_placed: shared.guards.placed.load(Relaxed),
            guards_skipped: shared.guards.skipped.load(Relaxed),
            entropy_bits: self.options.entropy.into(),
            faults: shared.journal.faults.load(Relaxed),
            ..Stats::default()
        };
        for large in shared.large.records.iter() {
            if large.word.load().is_in_use() {
                stats.large_blocks += 1;
                stats.large_bytes += large.block().size;
            }
        }
        (stats.live_blocks, stats.live_bytes) = (stats.large_blocks, stats.large_bytes);
        for bag in shared.pools.bags() {
            let class = stats.classes.0[bag.key.class.index()]
                .get_or_insert_with(|| self.empty_class(bag.key));
            stats.entropy_bits = stats.entropy_bits.min(class.address_bits);
            Self::count_blocks_of(bag, class);
        }
        for class in stats.classes.0.iter().flatten() {
            stats.live_blocks += class.live_blocks;
            stats.live_bytes += class.live_bytes;
        }
        if let Some(sites) = &self.sites {
            (stats.sites, stats.wrappers) = (sites.site_count(), sites.wrapper_count());
        }
        stats
    }

    pub(super) fn count_blocks_of(bag: &'static Bag, class: &mut ClassStats) {
        let words = bag.all_slots().map(|slot| slot.word().load());
        for word in words.filter(|word| word.is_in_use()) {
            class.live_blocks += 1;
            class.live_bytes += word.size();
        }
    }

    /// Fills in resident and released bytes, by asking the kernel.
    pub fn count_pages(&self, stats: &mut Stats) {
        let _unlocked = self.unlock();
        for large in self.shared.large.records.iter() {
            let (word, block) = (large.word.load(), large.block());
            if word.is_in_use() {
                stats.resident_bytes += self.resident_bytes_of(block);
            } else if word.state() == State::Free {
                stats.released_bytes += block.pages(self.page).len;
            }
        }
        for bag in self.shared.pools.bags().filter(|bag| bag.has_bytes()) {
            if let Some(class) = &mut stats.classes.0[bag.key.class.index()] {
                self.count_pages_of(bag, class);
            }
        }
        for class in stats.classes.0.iter().flatten() {
            stats.resident_bytes += class.resident_bytes;
            stats.released_bytes += class.released_bytes;
        }
    }

    pub(super) fn resident_bytes_of(&self, block: Block) -> usize {
        let mut bytes = 0;
        pages::survey(block.pages(self.page), self.page, |page, is_resident| {
            bytes += if is_resident { page.len } else { 0 };
        });
        bytes
    }

    pub(super) fn count_pages_of(&self, bag: &'static Bag, class: &mut ClassStats) {
        // Keeps the bag where it is.
        let _inspector = self.shared.inspection.lock();
        let was_released = |slot: Slot| {
            let word = slot.recall(slot.word().load());
            word.state() == State::Fresh && word != Word::FRESH
        };
        pages::survey(bag.span(), self.page, |page, is_resident| {
            let mut slots = bag.slots_in(page).filter_map(|index| bag.slot(index));
            if bag.has_guard_in(page, self.page) {
                // The kernel calls a guard marker resident.
            } else if is_resident {
                class.resident_bytes += page.len;
            } else if slots.any(was_released) {
                class.released_bytes += page.len;
            }
        });
    }

    fn empty_class(&self, key: PoolKey) -> ClassStats {
        let slots = self.shape(key, Age::Grown).candidates;
        let offsets = match self.options.sites {
            Sites::Exact => 1,
            _ => self.classes.common_room(key.class) / ALIGN + 1,
        };
        ClassStats {
            slot_size: match key.class {
                SizeClass::EMPTY => 0,
                class => class.slot_size(),
            },
            slot_bits: slots.ilog2() as usize,
            address_bits: (slots * offsets).ilog2() as usize,
            ..ClassStats::default()
        }
    }
}
