//! Cases that need a look inside the heap. Each has a heap of its own.

#![allow(unsafe_code)]

use std::boxed::Box;
use std::collections::BTreeSet;
use std::thread;
use std::vec::Vec;

use super::class::ALIGN;
use super::slot::{Slot, State};
use super::*;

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
            unsafe { self.heap.free(self.cache, block, Claim::MALLOC) };
        }
    }

    fn faults(&mut self) -> Vec<(FaultKind, usize)> {
        let mut all = Vec::new();
        let faults = core::mem::take(&mut self.cache.local.faults);
        faults.for_each(|fault| all.push((fault.kind, fault.address)));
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
    // SAFETY: a retired slot stays mapped.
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
                .map(|it| it.vacant().bag())
                .chain([program.slot(block[0]).bag()])
            {
                assert!(bag.is_guarded.load(core::sync::atomic::Ordering::Relaxed));
                seen += 1;
            }
        }
        assert!(size > 24 || seen > 600, "the lists stayed empty");
    }
}

/// Otherwise the slot's next owner could protect the pages that the inspector is reading.
#[test]
fn releasing_a_big_slot_respects_the_inspector() {
    let mut program = Program::start("quarantine=off", 0);
    let block = program.allocate(100_000, 1);
    program.free(&block);
    let cell = program.slot(block[0]).word();
    let Program { heap, cache } = program;
    let (inspector, mut trimmer) = (heap.shared.inspection.lock(), None);
    cell.examine(cell.load(), || {
        let trimmer = trimmer.insert(thread::spawn(|| heap.trim(cache)));
        while !trimmer.is_finished() && !heap.shared.inspection.raw().is_awaited() {
            thread::yield_now();
        }
        assert!(cell.load().is_pinned());
        None::<Fault>
    });
    drop(inspector);
    trimmer.unwrap().join().unwrap();
    assert_eq!(cell.load().state(), State::Fresh);
}

/// With 65,536 candidates, a draw that chose the offset too would tie it to the slot's number.
#[test]
fn the_most_entropy_still_leaves_random_offsets() {
    let mut program = Program::start("entropy=16,pool_bytes=unlimited", 0);
    let blocks = program.allocate(300, 400);
    let class = program.slot(blocks[0]).bag().key.class;
    let offset = |&block: &usize| block - program.slot(block).span().start;
    let offsets: BTreeSet<_> = blocks.iter().map(offset).collect();
    assert_eq!(program.heap.shape(class, false).candidates, 1 << 16);
    assert_eq!(offsets.len(), program.heap.classes.offsets(class));
    assert!(offsets.len() > 1);
}

#[test]
fn one_call_keeps_every_fault_that_it_finds() {
    for damaged in [0, 20] {
        let mut program = Program::start("on_error=log,quarantine=off", 0);
        let blocks = program.allocate(100, 200);
        program.free(&blocks);
        program.heap.empty_lists(program.cache);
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
        program.heap.empty_lists(program.cache);
        program.heap.trim(program.cache);
        assert_eq!(program.slot(victim).word().load().state(), State::Fresh);
        is_buggy.then(|| program.spoil(victim));
        program.free(&[keeper]);
        program.heap.reclaim(program.cache);
        let expected = Vec::from_iter(is_buggy.then_some((FaultKind::WriteAfterFree, victim)));
        assert_eq!(program.faults(), expected);
        assert_eq!(program.heap.is_in_region(victim), is_buggy);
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
                slot.is_accessible(program.heap.page) && !slot.word().load().has_block()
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

#[test]
fn a_retired_slot_never_returns_to_use() {
    for (size, is_live) in [(100, false), (100, true), (20_000, false), (20_000, true)] {
        let mut program = Program::start("on_error=log,entropy=2,overprovision=0", 0);
        let block = program.allocate(size, 1);
        if is_live {
            program.spoil(block[0] + size);
        }
        program.free(&block);
        if !is_live {
            program.spoil(block[0]);
        }
        let slot = program.slot(block[0]).span();
        for _ in 0..4 {
            let blocks = program.allocate(size, 700);
            assert!(!blocks.iter().any(|&block| slot.contains(block)));
            program.free(&blocks);
            // This would unmap the bag, and the next round would make it as new.
            program.heap.reclaim(program.cache);
        }
        assert_eq!(program.faults().len(), 1);
        assert_eq!(program.slot(block[0]).word().load().state(), State::Retired);
    }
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
