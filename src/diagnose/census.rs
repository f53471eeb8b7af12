//! Counting the heap exactly, by reading its records and asking the kernel about its pages.

use core::sync::atomic::Ordering::Relaxed;

use super::{ClassStats, Stats};
use crate::heap::class::{CLASS_COUNT, SizeClass};
use crate::heap::slot::{Bag, History, Slot};
use crate::heap::{Block, Heap, Phase, Shape};
use crate::sys::memory::Residency;

const _: () = assert!(CLASS_COUNT <= Stats::MOST_CLASSES);

/// All that the core knows, but resident and released bytes. Makes no system call.
pub(crate) fn count_blocks(heap: &Heap) -> Stats {
    let mut stats = Stats {
        mapped_bytes: heap.mapped_bytes(),
        guards_placed: heap.guards.placed.load(Relaxed),
        guards_skipped: heap.guards.skipped.load(Relaxed),
        entropy_bits: heap.options.entropy.into(),
        ..Stats::default()
    };
    for record in heap
        .large_records()
        .iter()
        .filter(|it| it.phase().is_in_use())
    {
        let block = record.block();
        stats.large_blocks += 1;
        stats.large_bytes += block.size;
        if !heap.is_in_region(block.start) {
            stats.mapped_bytes += block.pages(heap.page).len;
        }
    }
    (stats.live_blocks, stats.live_bytes) = (stats.large_blocks, stats.large_bytes);
    for bag in all_bags(heap) {
        let class = bag.key.class;
        let class = stats.classes.0[class.index()].get_or_insert_with(|| empty_class(heap, class));
        stats.entropy_bits = stats.entropy_bits.min(class.address_bits);
        count_blocks_of(bag, class);
    }
    for class in stats.classes.0.iter().flatten() {
        stats.live_blocks += class.live_blocks;
        stats.live_bytes += class.live_bytes;
    }
    stats
}

fn all_bags(heap: &Heap) -> impl Iterator<Item = &'static Bag> {
    heap.all_bags().iter().copied()
}

pub(super) fn count_blocks_of(bag: &'static Bag, class: &mut ClassStats) {
    let slots = bag.slots().map(|slot| (slot, slot.state().load()));
    for (slot, state) in slots.filter(|(_, state)| state.is_in_use()) {
        class.live_blocks += 1;
        class.live_bytes += slot.block(state).size;
    }
}

/// Fills in resident and released bytes.
pub(crate) fn count_pages(heap: &Heap, stats: &mut Stats) {
    let residency = Residency::new(heap.page);
    for record in heap.large_records().iter() {
        let (phase, block) = (record.phase(), record.block());
        if phase.is_in_use() {
            stats.resident_bytes += resident_bytes_of(heap, &residency, block);
        } else if phase == Phase::Freed {
            stats.released_bytes += block.pages(heap.page).len;
        }
    }
    for bag in all_bags(heap).filter(|bag| bag.has_bytes()) {
        if let Some(class) = &mut stats.classes.0[bag.key.class.index()] {
            count_pages_of(heap, &residency, bag, class);
        }
    }
    for class in stats.classes.0.iter().flatten() {
        stats.resident_bytes += class.resident_bytes;
        stats.released_bytes += class.released_bytes;
    }
}

pub(super) fn resident_bytes_of(heap: &Heap, residency: &Residency, block: Block) -> usize {
    let mut bytes = 0;
    residency.survey(block.pages(heap.page), |page, is_resident| {
        bytes += if is_resident { page.len } else { 0 };
    });
    bytes
}

pub(super) fn count_pages_of(
    heap: &Heap,
    residency: &Residency,
    bag: &'static Bag,
    class: &mut ClassStats,
) {
    let was_released = |slot: Slot| slot.state().load().history() == Some(History::Released);
    let mut count = |page, is_resident| {
        if bag.has_guard_in(page, heap.page) {
            // The kernel may call a guard marker resident.
        } else if is_resident {
            class.resident_bytes += heap.page;
        } else if bag.slots_in(page).any(was_released) {
            class.released_bytes += heap.page;
        }
    };
    match bag.is_mapped() {
        true => residency.survey(bag.span(), count),
        false => bag
            .span()
            .pages(heap.page)
            .for_each(|page| count(page, false)),
    }
}

fn empty_class(heap: &Heap, class: SizeClass) -> ClassStats {
    let slots = Shape::new(heap, class, false).candidates;
    let offsets = if heap.seams.rules.fixed_offsets {
        1
    } else {
        heap.classes.offsets(class)
    };
    ClassStats {
        slot_size: if class == SizeClass::EMPTY {
            0
        } else {
            class.slot_size()
        },
        slot_bits: slots.ilog2() as usize,
        address_bits: (slots * offsets).ilog2() as usize,
        ..ClassStats::default()
    }
}
