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
use crate::heap::ledger::Loan;
use crate::heap::slot::{Slot, Word};
use crate::heap::{Cache, Claim, Heap, Owner, Purpose, Request};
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
                true => self.runtime.free(self.cache, block, Claim::MALLOC),
                false => self.heap.free(self.cache, block, Claim::MALLOC),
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
        self.overwrite(self.spy(|_| slot.word()), 0_u32);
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
        self.overwrite(place, self.spy(|it| unsafe { it.heap.forge_ready(slot) }));
    }

    /// Tells the ledger that `slot` is back, and says whether it objected at once. The book itself
    /// is out of a program's reach with a server, so there the message is forged.
    fn give_back(&self, slot: Slot) -> bool {
        let (bag, class) = self.spy(|_| (slot.bag().enrolment().bag, slot.bag().key.class));
        let loan = Loan {
            bag,
            index: slot.index() as u32,
        };
        let mut objected = false;
        self.tamper(|| {
            let mut ledger = self.heap.spy_on_ledger(class);
            match self.runtime.server {
                Some(server) => server.forge_return(&mut ledger, loan),
                None => objected = ledger.book().give(&[loan]).is_err(),
            }
        });
        objected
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
fn a_freed_word_that_hides_a_write_after_free() {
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
fn a_live_word_with_another_size() {
    let attack: Attack = |victim| {
        let block = victim.allocate_many(SMALL, 1000)[0];
        let slot = victim.slot_of(block);
        let (cell, word) = victim.spy(|_| (slot.word(), slot.word().load()));
        victim.overwrite(cell, Word::new(word.state(), word.offset(), 90));
        victim.free(block);
    };
    check(attack, 0);
}

#[test]
fn a_bag_header_that_points_at_another_bag() {
    let attack: Attack = |victim| {
        let full = victim.allocate_many(Request::new(200), 3000)[0];
        let block = victim.allocate_many(SMALL, 1000)[999];
        victim.overwrite(
            victim.slot_of(block).bag(),
            victim.spy(|it| it.slot_of(full).bag().span().start),
        );
        victim.allocate_many(SMALL, 1000);
    };
    check(attack, OVERLAP);
}

#[test]
fn a_ledger_that_is_told_a_live_slot_is_free() {
    let attack: Attack = |victim| {
        // A bag lends again only when enough of its slots are back.
        for &block in &victim.allocate_many(SMALL, 1000)[..200] {
            let slot = victim.slot_of(block);
            assert!(!victim.give_back(slot));
            victim.erase(slot);
        }
        victim.allocate_many(SMALL, 20_000);
    };
    check(attack, OVERLAP);
}

#[test]
fn a_ledger_that_is_given_a_slot_it_never_lent() {
    let attack: Attack = |victim| {
        let block = victim.allocate(SMALL);
        // The first slot of a bag is never used.
        let first = victim.spy(|victim| victim.slot_of(block).bag().slot(0).unwrap());
        let is_told_here = victim.attacked && victim.runtime.server.is_none();
        assert_eq!(victim.give_back(first), is_told_here);
        victim.allocate_many(SMALL, 5000);
    };
    check(attack, 0);
}

#[test]
fn an_address_map_that_leads_to_a_forged_header() {
    let attack: Attack = |victim| {
        let block = victim.allocate_many(SMALL, 1000)[0];
        let (heap, bag) = (victim.heap, victim.slot_of(block).bag());
        let words = victim.spy(|_| bag.words());
        // A copy of the header and its words, in which the block is freed while it stays live.
        let forged = victim.allocate(Request::new(100_000).aligned(64).zeroed());
        let (header, forged) = (ptr::from_ref(bag).cast::<u8>(), forged as *mut u8);
        // SAFETY: the block is longer than any header with its words.
        victim.spy(|_| unsafe { forged.copy_from(header, words.end() - header as usize) });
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
