//! Cases that need a look inside the heap. Each has a heap of its own.

#![allow(unsafe_code)]

use std::boxed::Box;
use std::collections::BTreeSet;
use std::vec::Vec;

use super::class::{ALIGN, MAX_SMALL, margins};
use super::slot::state::{Filter, IN_BAG, USED};
use super::slot::{History, Slot, State};
use super::*;
use crate::settings::Ratio;

struct Program {
    heap: &'static Heap,
    cache: &'static mut Cache,
}

impl Program {
    /// No chore runs unless `options` ask for it, so nothing is found by luck.
    fn start(options: &str, seed: u8) -> Self {
        let quiet = Options::new().neighbour_interval(0).patrol_interval(0);
        let options = quiet.parse(options.as_bytes()).unwrap();
        let mut random = Random::new([seed; 32]);
        let arena = Arena::new(random.split(), None).unwrap();
        let heap = Heap::new(&options, arena, Seams::default(), random).unwrap();
        let heap = Box::leak(Box::new(heap));
        let cache = heap.take_cache().unwrap();
        Self { heap, cache }
    }

    fn ask(&mut self, request: Request) -> Option<usize> {
        let block = self.heap.allocate(self.cache, request, Purpose::Ordinary);
        block.map(|block| block.addr().get())
    }

    fn allocate(&mut self, size: usize, count: usize) -> Vec<usize> {
        (0..count)
            .map(|_| self.ask(Request::new(size)).unwrap())
            .collect()
    }

    fn free(&mut self, blocks: &[usize]) {
        for &block in blocks {
            // SAFETY: a test uses a freed block only to commit the bug that it is about.
            unsafe { self.heap.free(self.cache, block, Expected::MALLOC) };
        }
    }

    fn faults(&mut self) -> Vec<(FaultKind, usize)> {
        let mut all = Vec::new();
        (self.cache.local.faults).for_each(|fault| all.push((fault.kind, fault.address)));
        all
    }

    fn slot(&self, address: usize) -> Slot {
        match self.heap.owner(address) {
            Owner::Slot(slot) => slot,
            _ => panic!("not in a bag"),
        }
    }

    /// Commits a stray write.
    fn spoil(&self, address: usize) {
        assert!(self.heap.is_in_region(address) && pages::is_readable(address));
        // SAFETY: the byte is accessible, and only this test's heap uses it.
        unsafe { *(address as *mut u8) ^= 1 };
    }
}

#[test]
fn freeing_a_damaged_block_does_not_hide_an_underflow_of_the_next() {
    let mut program = Program::start("", 0);
    let blocks = program.allocate(7, 200);
    let has_next = |block: &&usize| blocks.contains(&(**block + ALIGN));
    let first = *blocks.iter().find(has_next).unwrap();
    (first..first + 8).for_each(|address| program.spoil(address));
    assert_eq!(program.heap.faults().count(), 1);
    program.spoil(first + ALIGN - 1);
    program.free(&[first]);
    // SAFETY: a lost slot stays mapped.
    assert_eq!(unsafe { *(first as *const [u8; 7]) }, [0; 7]);
    program.free(&[first + ALIGN]);
    assert_eq!(
        program.faults(),
        [(FaultKind::Underflow, first + ALIGN - 1)]
    );
}

/// The fast path hands a slot out without a look at its bag.
#[test]
fn a_ready_list_holds_only_slots_of_guarded_bags() {
    for (seed, size) in (0..8).zip([24, 3000].into_iter().cycle()) {
        let (mut program, mut seen) = (Program::start("preset=strict", seed), 0);
        for call in 0..300 {
            let block = program.allocate(size, 1);
            program.free(&block[..usize::from(call < 4 * u32::from(seed))]);
            let ready = program.cache.ready.iter().flat_map(|list| list.iter());
            for bag in ready
                .map(|it| it.vacant().slot(program.heap.map).bag())
                .chain([program.slot(block[0]).bag()])
            {
                assert!(bag.is_guarded.load(core::sync::atomic::Ordering::Relaxed));
                seen += 1;
            }
        }
        assert!(size > 24 || seen > 600, "the lists stayed empty");
    }
}

/// With 65,536 candidates, a draw that chose the offset too would tie it to the slot's number.
#[test]
fn the_most_entropy_still_leaves_random_offsets() {
    let mut program = Program::start("entropy=16,pool_bytes=unlimited", 0);
    let blocks = program.allocate(300, 400);
    let class = program.slot(blocks[0]).bag().key.class;
    let offset = |&block: &usize| block - program.slot(block).span().start;
    let offsets: BTreeSet<_> = blocks.iter().map(offset).collect();
    assert_eq!(Shape::new(program.heap, class, false).candidates, 1 << 16);
    assert_eq!(offsets.len(), program.heap.classes.offsets(class));
    assert!(offsets.len() > 1);
}

#[test]
fn one_call_keeps_every_fault_that_it_finds() {
    for damaged in [0, 20] {
        let mut program = Program::start("on_error=log,quarantine=off", 0);
        let blocks = program.allocate(100, 200);
        program.free(&blocks);
        program.cache.empty_lists(program.heap);
        let mut expected: Vec<_> = blocks[..damaged].to_vec();
        expected.iter().for_each(|&block| program.spoil(block));
        program.heap.trim(program.cache);
        let (kinds, mut found): (Vec<_>, Vec<_>) = program.faults().into_iter().unzip();
        expected.sort();
        found.sort();
        assert_eq!(found, expected);
        assert!(kinds.iter().all(|&kind| kind == FaultKind::WriteAfterFree));
    }
}

#[test]
fn a_write_to_a_released_slot_is_reported_before_its_bag_is_unmapped() {
    for (size, is_buggy) in [(100, false), (100, true), (20_000, false), (20_000, true)] {
        let mut program = Program::start("on_error=log,quarantine=off", 0);
        let blocks = program.allocate(size, 200);
        // One live block keeps the bag mapped while the other's pages are released.
        let is_beside = |&(a, b): &(usize, usize)| {
            a != b
                && core::ptr::eq(program.slot(a).bag(), program.slot(b).bag())
                && a.abs_diff(b) > 8192
        };
        let mut pairs = blocks
            .iter()
            .flat_map(|&a| blocks.iter().map(move |&b| (a, b)));
        let (victim, keeper) = pairs.find(is_beside).unwrap();
        program.free(&Vec::from_iter(
            blocks.iter().copied().filter(|&it| it != keeper),
        ));
        program.cache.empty_lists(program.heap);
        program.heap.trim(program.cache);
        assert_eq!(
            program.slot(victim).state().load().history(),
            Some(History::Released)
        );
        is_buggy.then(|| program.spoil(victim));
        program.free(&[keeper]);
        program.heap.reclaim(program.cache);
        let expected = Vec::from_iter(is_buggy.then_some((FaultKind::WriteAfterFree, victim)));
        assert_eq!(program.faults(), expected);
        assert!(!program.heap.is_in_region(victim));
    }
}

#[test]
fn calloc_zeroes_or_reports_a_slot_that_was_written_before_its_first_use() {
    for options in ["", "preset=fast", "wipe=off", "poison=on"] {
        for size in [100, 20_000] {
            let mut program = Program::start(&std::format!("{options},on_error=log"), 0);
            let first = program.allocate(size, 1)[0];
            let bags = program
                .heap
                .bags()
                .filter(|bag| bag.key == program.slot(first).bag().key);
            let is_unused = |slot: &Slot| {
                slot.is_accessible(program.heap.page) && !slot.state().load().has_block()
            };
            let middle = |slot: Slot| slot.span().start + slot.span().len / 2;
            let spoilt: Vec<_> = bags
                .flat_map(|bag| bag.slots())
                .filter(is_unused)
                .map(middle)
                .collect();
            spoilt.iter().for_each(|&address| program.spoil(address));
            let mut met = 0;
            for _ in 0..100 {
                let block = program.ask(Request::new(size).zeroed()).unwrap();
                // SAFETY: the block is live, and that long.
                let bytes = unsafe { core::slice::from_raw_parts(block as *const u8, size) };
                assert!(bytes.iter().all(|&byte| byte == 0), "{options} {size}");
                met += spoilt
                    .iter()
                    .filter(|it| (block..block + size).contains(it))
                    .count();
            }
            let faults = program.faults();
            assert!(faults.iter().all(|(_, address)| spoilt.contains(address)));
            assert!(met + faults.len() > 0, "no such slot was drawn");
        }
    }
}

/// If the program is to stop, the damage is left for its core dump. Otherwise it must not cost memory.
#[test]
fn a_damaged_slot_returns_to_use_clean_and_only_if_the_program_carries_on() {
    for (size, is_live) in [(100, false), (100, true), (20_000, false), (20_000, true)] {
        for on_error in ["abort", "log"] {
            let options = std::format!("on_error={on_error},entropy=2,overprovision=0");
            let mut program = Program::start(&options, 0);
            let block = program.allocate(size, 1);
            is_live.then(|| program.spoil(block[0] + size));
            program.free(&block);
            (!is_live).then(|| program.spoil(block[0]));
            let (slot, mut is_reused) = (program.slot(block[0]).span(), false);
            for round in 1..5 {
                let blocks = program.allocate(size, 500 * round);
                is_reused |= blocks.iter().any(|&block| slot.contains(block));
                // SAFETY: the blocks are live, and begin with that many bytes.
                let is_clean = |&it: &usize| unsafe { *(it as *const [u8; 100]) } == [0; 100];
                assert!(blocks.iter().all(is_clean));
                program.free(&blocks);
                program.heap.reclaim(program.cache);
            }
            assert_eq!((program.faults().len(), is_reused), (1, on_error == "log"));
        }
    }
}

#[test]
fn fresh_slots_are_drawn_at_random_and_never_pile_up() {
    let mut program = Program::start("fresh_interval=1", 0);
    let blocks = program.allocate(40, 2000);
    let neighbours = blocks.windows(2).filter(|it| it[0].abs_diff(it[1]) == 48);
    assert!(neighbours.count() < 200);
    program.heap.keep_pages();
    let before = program.heap.mapped_bytes();
    for _ in 0..100_000 {
        let block = program.allocate(40, 1);
        program.free(&block);
    }
    assert_eq!(program.heap.mapped_bytes(), before);
}

#[test]
fn an_empty_block_is_inaccessible_when_mappings_have_run_out() {
    let mut program = Program::start("guard_markers=off", 0);
    program.heap.guards.count_mappings(40_000);
    assert!(!pages::is_readable(program.allocate(0, 1)[0]));
}

/// Each once walked the address map for minutes, and left it gigabytes longer.
#[test]
fn a_request_that_no_machine_could_serve_costs_nothing() {
    let mut program = Program::start("", 0);
    for size in [(1 << 47) - (1 << 30), (1 << 47) - 1, usize::MAX] {
        assert_eq!(program.ask(Request::new(size)), None);
    }
    assert!(program.ask(Request::new(1 << 20)).is_some());
}

#[test]
fn an_alignment_of_zero_is_refused() {
    assert_eq!(
        Program::start("", 0).ask(Request::new(100).aligned(0)),
        None
    );
}

/// The page after such a block is checked in the guard's place, and the canary reaches into it.
#[test]
fn a_snug_block_that_could_get_no_guard_has_its_whole_canary() {
    for is_buggy in [false, true] {
        let mut program = Program::start("guard_markers=off,guard_side=after", 0);
        program.heap.guards.count_mappings(1 << 20);
        let block = (program.heap).allocate(program.cache, Request::new(4090), Purpose::Snug);
        let block = block.unwrap().addr().get();
        assert!(pages::is_readable(block + 4096));
        is_buggy.then(|| program.spoil(block + 4096));
        program.free(&[block]);
        let expected = Vec::from_iter(is_buggy.then_some((FaultKind::Overflow, block + 4096)));
        assert_eq!(program.faults(), expected);
    }
}

#[test]
fn no_bag_is_left_with_only_guards_and_unused_slots() {
    let mut program = Program::start("guard_ratio=1/2,overprovision=1/2", 0);
    let blocks = program.allocate(100_000, 100);
    program.free(&blocks);
    program.heap.reclaim(program.cache);
    assert_eq!(program.heap.mapped_bytes(), 0);
}

#[test]
fn filters_agree_with_single_states_whatever_lies_beside_them() {
    for (byte, beside) in (0..=255).flat_map(|byte| [(byte, 0), (byte, 255)]) {
        let states = u64::from_le_bytes([beside, byte, beside, 0, 0, 0, 0, 0]);
        let passes = |filter: Filter| filter(states) & 0x8000 != 0;
        // SAFETY: any byte is a state.
        let state = unsafe { core::mem::transmute::<u8, State>(byte) };
        assert_eq!(passes(IN_BAG), state.is_in_bag());
        assert_eq!(passes(USED), state.history().is_some() && state.has_block());
    }
}

#[test]
fn a_write_after_free_is_reported_though_its_bag_was_unmapped_and_mapped_again() {
    for (size, is_buggy) in [(100, false), (100, true), (20_000, false), (20_000, true)] {
        let mut program = Program::start("on_error=log,guard_ratio=0", 0);
        let stale = program.allocate(size, 1)[0];
        program.free(&[stale]);
        program.heap.reclaim(program.cache);
        assert!(!pages::is_readable(stale));
        let mut blocks = Vec::new();
        while !pages::is_readable(stale) {
            blocks.extend(program.allocate(size, 1));
        }
        let slot = program.slot(stale).span();
        assert!(!blocks.iter().any(|&block| slot.contains(block)));
        is_buggy.then(|| program.spoil(stale));
        while !slot.contains(program.allocate(size, 1)[0]) {}
        let expected = Vec::from_iter(is_buggy.then_some((FaultKind::WriteAfterFree, stale)));
        assert_eq!(program.faults(), expected);
    }
}

#[test]
fn a_trim_takes_the_pages_of_slots_in_another_threads_lists() {
    let mut waiting = Program::start("", 0);
    let blocks = waiting.allocate(2000, 3);
    waiting.free(&blocks);
    let trimmer = waiting.heap.take_cache().unwrap();
    assert!(waiting.heap.trim(trimmer));
    let history = |&block: &usize| waiting.slot(block).state().load().history();
    assert!(
        blocks
            .iter()
            .all(|it| history(it) == Some(History::Released))
    );
    let blocks = waiting.allocate(2000, 100);
    waiting.free(&blocks);
    assert_eq!(waiting.faults(), []);
}

#[test]
fn every_size_fits_its_class_at_every_offset() {
    for reserve in [0, 1, 2, 4].map(|eighths| Ratio::new(eighths, 8)) {
        let classes = Classes::new(reserve);
        for size in (1..5000).chain((5000..=MAX_SMALL).rev().step_by(7)) {
            let class = classes.holding(size).unwrap();
            let (before, after) = margins(class.slot_size());
            let last_offset = before + (classes.offsets(class) - 1) * ALIGN;
            assert!(last_offset + size + after <= class.slot_size(), "{size}");
            assert!(size < 1024 || before.min(after) >= 32, "{size}");
            assert!(reserve.of(4) == 0 || classes.offsets(class) > 1, "{size}");
        }
        assert!(classes.small(0).is_none());
    }
}

#[test]
fn every_address_of_a_bag_lies_in_the_slot_that_it_gives() {
    for class in SizeClass::all() {
        for address in (7 << 20..).take(class.bag_len()).step_by(5) {
            let (index, offset) = class.locate(address);
            assert_eq!(class.slot_start(7 << 20, index) + offset, address);
            assert!(offset < class.slot_size());
            assert!(index < class.slots_in_bag());
            let whole = (offset == 0).then_some(index);
            assert!(!class.is_tiny() || class.tiny_slot_at(address) == whole);
        }
    }
}
