//! Tests that overwrite each kind of metadata, knowing where it is, each in a process of its own.

use core::ptr;
use std::boxed::Box;
use std::collections::BTreeMap;
use std::io::{Read, pipe};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::string::String;
use std::vec::Vec;

use super::script::is_available;
use crate::heap::slot::{Family, History, Slot, State};
use crate::heap::{Cache, Expected, Heap, Owner, Purpose, Request};
use crate::process::runtime::Runtime;
use crate::settings::{Metadata, Options};

const SMALL: Request = Request::new(100);
/// Too long to be recycled, so that its own extent comes round again.
const LARGE: Request = Request::new(40 << 20).partition(1);
/// The exit status of a program that was handed a block which overlaps a live one.
const OVERLAP: i32 = 42;

/// A program whose every block stays live unless it says otherwise.
struct Victim {
    runtime: &'static Runtime,
    heap: &'static Heap,
    cache: &'static mut Cache,
    /// The end of each block, by its start.
    live: BTreeMap<usize, usize>,
    /// Whether calls try the fast path first.
    hurried: bool,
    /// False in the control, which goes through every step but the writes.
    attacked: bool,
}

impl Victim {
    fn allocate(&mut self, request: Request) -> usize {
        let _unlocked = self.runtime.unlock();
        let block = match self.hurried {
            true => self.runtime.allocate(self.cache, request),
            false => self.heap.allocate(self.cache, request, Purpose::Ordinary),
        };
        let start = block.unwrap().as_ptr() as usize;
        let end = start + request.size;
        if (self.live.range(..end).next_back()).is_some_and(|(_, &other_end)| start < other_end) {
            crate::sys::exit(OVERLAP);
        }
        self.live.insert(start, end);
        start
    }

    fn free(&mut self, block: usize) {
        let _unlocked = self.runtime.unlock();
        self.live.remove(&block);
        // SAFETY: the block is given up.
        unsafe {
            match self.hurried {
                true => self.runtime.free(self.cache, block, Expected::MALLOC),
                false => self.heap.free(self.cache, block, Expected::MALLOC),
            }
        }
    }

    fn allocate_many(&mut self, request: Request, count: usize) -> Vec<usize> {
        (0..count).map(|_| self.allocate(request)).collect()
    }

    /// What an attacker would have to find out.
    fn spy<T>(&self, look: impl FnOnce(&Self) -> T) -> T {
        let _unlocked = self.runtime.unlock();
        look(self)
    }

    fn slot_of(&self, block: usize) -> Slot {
        self.spy(|victim| match victim.heap.owner(block) {
            Owner::Slot(slot) => slot,
            _ => panic!("not a small block"),
        })
    }

    /// Does to the metadata what stray writes would.
    fn tamper(&self, writes: impl FnOnce()) {
        self.attacked.then(writes);
    }

    fn overwrite<T>(&self, place: *const impl Sized, value: T) {
        // SAFETY: none. The process is there to be damaged.
        self.tamper(|| unsafe { place.cast_mut().cast::<T>().write_volatile(value) });
    }

    /// Makes a slot look as if it had never been used.
    fn erase(&self, slot: Slot) {
        self.overwrite(slot.state(), State::SKIPPED.pooled(History::Unused));
        (slot.span().start..slot.span().end()).for_each(|at| self.overwrite(at as *const u8, 0_u8));
    }

    /// Puts `slot` where the next `SMALL` block comes from.
    fn plant(&mut self, slot: Slot) {
        let place = loop {
            match self.spy(|victim| victim.heap.spy_on_ready(victim.cache, SMALL.size)) {
                Some(place) => break place,
                None => self.allocate(SMALL),
            };
        };
        // SAFETY: none, as above.
        self.overwrite(
            place,
            self.spy(|it| unsafe { it.heap.forge_ready(slot, 0) }),
        );
    }

    /// Makes a slot look unused, and its bag count it as vacant.
    fn give_back(&mut self, slot: Slot) {
        self.erase(slot);
        if self.attacked {
            // SAFETY: none, as above.
            unsafe { self.heap.forge_return_to_bag(self.cache, slot) };
        }
    }
}

/// Runs `attack` in a new process, and returns how that ended and what it said.
fn run(options: Options, hurried: bool, attacked: bool, attack: Attack) -> (ExitStatus, String) {
    let (mut reader, writer) = pipe().unwrap();
    let (mut said, mut status) = (String::new(), 0);
    // SAFETY: the child uses only a heap of its own and glibc's, and never returns.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::dup2(writer.as_raw_fd(), 2);
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            let outcome = std::panic::catch_unwind(|| {
                let runtime: &Runtime =
                    Box::leak(Box::new(Runtime::new(&options, [7; 32]).unwrap()));
                runtime.start_server();
                let heap = &runtime.heap;
                let cache = (runtime.unlock(), heap.take_cache().unwrap()).1;
                let live = BTreeMap::new();
                attack(&mut Victim {
                    runtime,
                    heap,
                    cache,
                    live,
                    hurried,
                    attacked,
                });
            });
            crate::sys::exit(outcome.is_err().into());
        }
        drop(writer);
        reader.read_to_string(&mut said).unwrap();
        libc::waitpid(child, &mut status, 0);
    }
    (ExitStatus::from_raw(status), said)
}

type Attack = fn(&mut Victim);

/// `attack` must end `unguarded` under `local`, be stopped in the other modes, and do no harm
/// without its writes.
fn check(attack: Attack, unguarded: i32) {
    check_under(Options::new(), attack, unguarded);
}

fn check_under(options: Options, attack: Attack, unguarded: i32) {
    // Without guards and inspections, nothing stops an attack by luck.
    let options = options
        .guard_ratio(0, 1)
        .neighbour_interval(0)
        .patrol_interval(0);
    let modes = [Metadata::Local, Metadata::Pkey, Metadata::Server];
    for metadata in modes.into_iter().filter(|&mode| is_available(mode)) {
        let options = options.metadata(metadata);
        let (status, said) = run(options, true, false, attack);
        assert!(status.success(), "control, {metadata:?}: {status} {said}");
        for hurried in [false, true] {
            let (status, said) = run(options, hurried, true, attack);
            let as_expected = match metadata {
                Metadata::Local => status.code() == Some(unguarded),
                Metadata::Pkey => status.signal() == Some(libc::SIGSEGV),
                Metadata::Server => {
                    status.signal() == Some(libc::SIGABRT) && said.contains("metadata corruption")
                }
            };
            assert!(
                as_expected,
                "{metadata:?}, fast path {hurried}: {status} {said}"
            );
        }
    }
}

#[test]
fn a_ready_list_that_offers_a_live_slot() {
    let attack: Attack = |victim| {
        let block = victim.allocate_many(SMALL, 1000)[0];
        let slot = victim.slot_of(block);
        victim.erase(slot);
        victim.plant(slot);
        victim.allocate_many(SMALL, 10);
    };
    check(attack, OVERLAP);
}

#[test]
fn a_ready_list_that_offers_a_slot_of_another_pool() {
    let attack: Attack = |victim| {
        victim.allocate_many(SMALL, 1000);
        let block = victim.allocate(Request::new(200));
        victim.free(block);
        victim.plant(victim.slot_of(block));
        victim.allocate_many(SMALL, 10);
    };
    check(attack, 0);
}

#[test]
fn a_ready_list_whose_offset_leaves_the_slot() {
    let attack: Attack = |victim| {
        let request = Request::new(200);
        victim.allocate_many(request, 3000);
        for _ in 0..200 {
            let forged = victim.spy(|Victim { heap, cache, .. }| {
                let slot = heap.spy_on_next_slot(cache, request.size)?;
                slot.beside(1)?.state().load().is_in_use().then_some(())?;
                // SAFETY: none, as above.
                let ready = unsafe { heap.forge_ready(slot, slot.span().len) };
                Some((heap.spy_on_ready(cache, request.size)?, ready))
            });
            if let Some((place, ready)) = forged {
                victim.overwrite(place, ready);
            }
            victim.allocate(request);
        }
    };
    check(attack, OVERLAP);
}

#[test]
fn a_freed_state_that_hides_a_write_after_free() {
    let attack: Attack = |victim| {
        let block = victim.allocate_many(SMALL, 1000)[0];
        victim.free(block);
        victim.erase(victim.slot_of(block));
        for _ in 0..10_000 {
            let block = victim.allocate(SMALL);
            victim.free(block);
        }
    };
    check(attack, 0);
}

#[test]
fn a_live_state_with_another_size() {
    let attack: Attack = |victim| {
        let block = victim.allocate_many(SMALL, 1000)[0];
        let slot = victim.slot_of(block);
        victim.overwrite(slot.state(), State::live(Family::Malloc, 1));
        victim.free(block);
    };
    check(attack, 0);
}

#[test]
fn a_bag_header_that_points_at_another_bag() {
    let attack: Attack = |victim| {
        let full = victim.allocate_many(Request::new(200), 3000)[0];
        // Its bag gets slots back, and so will lend again.
        let blocks = victim.allocate_many(SMALL, 5000);
        blocks[1..]
            .iter()
            .step_by(2)
            .for_each(|&it| victim.free(it));
        victim.overwrite(
            victim.slot_of(blocks[0]).bag(),
            victim.spy(|it| it.slot_of(full).bag().span().start),
        );
        victim.allocate_many(SMALL, 20_000);
    };
    // The slots' own states give this one away.
    check(attack, 0);
}

#[test]
fn a_bag_that_is_told_a_live_slot_is_free() {
    let attack: Attack = |victim| {
        // A bag lends again only when enough of its slots are back.
        for &block in &victim.allocate_many(SMALL, 1000)[..200] {
            victim.give_back(victim.slot_of(block));
        }
        victim.allocate_many(SMALL, 20_000);
    };
    check(attack, OVERLAP);
}

#[test]
fn a_bag_that_is_given_a_slot_it_was_to_skip() {
    let attack: Attack = |victim| {
        let block = victim.allocate_many(SMALL, 1000)[0];
        let slots = victim.spy(|it| Vec::from_iter(it.slot_of(block).bag().slots()));
        for &slot in &slots[1..slots.len() - 1] {
            if victim.spy(|_| slot.state().load() == State::SKIPPED) {
                victim.give_back(slot);
            }
        }
        victim.allocate_many(SMALL, 20_000);
    };
    check(attack, 0);
}

#[test]
fn a_state_that_would_have_a_live_block_discarded() {
    let attack: Attack = |victim| {
        let block = victim.allocate(SMALL);
        victim.overwrite(victim.slot_of(block).state(), State::SKIPPED);
        let _unlocked = victim.runtime.unlock();
        victim.heap.trim(victim.cache);
    };
    check(attack, 0);
}

/// An attacker who can read too puts back a record with its old seal, which only the server notices.
#[test]
fn the_server_checks_every_free_against_its_own_bitmap() {
    let attack: Attack = |victim| {
        let block = victim.allocate_many(SMALL, 1000)[0];
        let bag = victim.slot_of(block).bag();
        let (first, seals) = (bag.slot(0).unwrap(), 4 * bag.slot_count());
        let start = ptr::from_ref(first.state()).cast::<u8>().cast_mut();
        let record = ptr::slice_from_raw_parts_mut(start, bag.record_end() + seals - start.addr());
        let bytes = ptr::with_exposed_provenance_mut::<[u8; 112]>(block);
        // SAFETY: both are accessible, and the process is there to be damaged.
        unsafe {
            let earlier = ((*record).to_vec(), *bytes);
            victim.free(block);
            victim.cache.empty_lists(victim.heap);
            if victim.attacked {
                (*record).copy_from_slice(&earlier.0);
                *bytes = earlier.1;
                victim.free(block);
                victim.cache.empty_lists(victim.heap);
            }
        }
        // More messages than a ring holds, so the server must have read the first. The slot waits.
        victim.allocate_many(SMALL, 20_000);
    };
    if is_available(Metadata::Server) {
        let options = Options::new()
            .metadata(Metadata::Server)
            .patrol_interval(0)
            .neighbour_interval(0);
        assert!(run(options, true, false, attack).0.success());
        let (status, said) = run(options, true, true, attack);
        assert_eq!(status.signal(), Some(libc::SIGABRT));
        assert!(said.contains("a block freed that was not in use"), "{said}");
    }
}

#[test]
fn the_server_checks_the_free_of_a_large_block_too() {
    let attack: Attack = |victim| {
        let block = victim.allocate(LARGE);
        let Owner::Large(record) = victim.heap.owner(block) else {
            panic!("not a large block");
        };
        // SAFETY: the copy only ever replaces the original.
        let earlier = unsafe { ptr::read(record) };
        victim.free(block);
        victim.overwrite(record, earlier);
        if victim.attacked {
            victim.free(block);
        }
        victim.allocate_many(SMALL, 40_000);
    };
    if is_available(Metadata::Server) {
        // Looking for the canary a second time would fault.
        let options = Options::new().metadata(Metadata::Server).canary(false);
        assert!(run(options, true, false, attack).0.success());
        let (status, said) = run(options, true, true, attack);
        assert_eq!(status.signal(), Some(libc::SIGABRT));
        assert!(said.contains("a block freed that was not in use"), "{said}");
    }
}

#[test]
fn an_address_map_that_leads_to_a_forged_header() {
    let attack: Attack = |victim| {
        let block = victim.allocate_many(SMALL, 1000)[0];
        let (heap, bag) = (victim.heap, victim.slot_of(block).bag());
        let end = victim.spy(|_| bag.record_end());
        // A copy of the header and its states, in which the block is freed while it stays live.
        let forged = victim.allocate(Request::new(100_000).aligned(64).zeroed());
        let (header, forged) = (ptr::from_ref(bag).cast::<u8>(), forged as *mut u8);
        // SAFETY: the block is longer than any header with its states.
        victim.spy(|_| unsafe { forged.copy_from(header, end - header as usize) });
        let cell = victim.spy(|_| heap.spy_on_map(block).unwrap());
        let tags = victim.spy(|_| cell.load(core::sync::atomic::Ordering::Relaxed)) & 0xffff;
        victim.overwrite(cell, ((forged as usize) << 16) | tags);
        victim.free(block);
    };
    check(attack, 0);
}

#[test]
fn a_large_record_that_claims_the_extent_of_another() {
    let attack: Attack = |victim| {
        let blocks = victim.allocate_many(LARGE, 2);
        let words_of = |block| match victim.spy(|victim| victim.heap.owner(block)) {
            Owner::Large(record) => (
                ptr::from_ref(record).cast::<usize>(),
                size_of_val(record) / 8,
            ),
            _ => panic!("not a large block"),
        };
        let ((first, len), (second, _)) = (words_of(blocks[0]), words_of(blocks[1]));
        for index in 0..len {
            // SAFETY: both are inside their records.
            let [own, other] = victim.spy(|_| unsafe { [*first.add(index), *second.add(index)] });
            if own % 4096 == 0 && blocks[0].wrapping_sub(own) < 1 << 20 {
                victim.overwrite(first.wrapping_add(index), other);
            }
        }
        victim.free(blocks[0]);
        for _ in 0..3000 {
            let block = victim.allocate(LARGE);
            victim.free(block);
        }
    };
    // Looking for the canary in the other extent would fault.
    check_under(Options::new().canary(false), attack, OVERLAP);
}

#[test]
fn regions_that_forget_what_they_have_dealt() {
    let attack: Attack = |victim| {
        victim.allocate(Request::new(1));
        let place = victim.spy(|victim| victim.heap.spy_on_regions());
        // SAFETY: the copy only ever replaces the original.
        let earlier = victim.spy(|_| unsafe { place.read() });
        victim.allocate_many(Request::new(1000), 2000);
        victim.overwrite(place, earlier);
        victim.allocate_many(SMALL, 8000);
    };
    check(attack, OVERLAP);
}
