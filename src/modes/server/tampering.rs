//! Tests that overwrite each kind of metadata, knowing where it is, each in a process of its own.

use core::ptr;
use std::collections::BTreeMap;
use std::io::{Read, pipe};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::string::String;
use std::vec::Vec;

use super::owner::Owner;
use super::{Claim, Heap, Request};
use crate::cache::Cache;
use crate::settings::{Metadata, Options};
use crate::heap::slot::{Slot, Ticket, Word};
use crate::sys::pkey::Key;

const SMALL: Request = Request::new(100);
const LARGE: Request = Request::new(400_000).partition(1);
/// The exit status of a program that was handed a block which overlaps a live one.
const OVERLAP: i32 = 42;

/// A program whose every block stays live unless it says otherwise.
struct Victim {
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
        let (heap, _unlocked) = (self.heap, self.heap.unlock());
        let fast = self.hurried && heap.has_routine_path();
        // SAFETY: the heap has a routine path.
        let block =
            fast.then(|| unsafe { heap.allocate_routinely(self.cache, request, heap.is_sealed()) });
        let block = block
            .flatten()
            .or_else(|| heap.allocate(self.cache, request));
        let start = block.unwrap().as_ptr() as usize;
        let end = start + request.size;
        if (self.live.range(..end).next_back()).is_some_and(|(_, &other_end)| start < other_end) {
            crate::sys::exit(OVERLAP);
        }
        self.live.insert(start, end);
        start
    }

    fn free(&mut self, block: usize) {
        let (heap, _unlocked) = (self.heap, self.heap.unlock());
        self.live.remove(&block);
        let fast = self.hurried && heap.has_routine_path();
        // SAFETY: the heap has a routine path if that is tried, and the block is given up.
        unsafe {
            if !(fast && heap.free_routinely(self.cache, block, Claim::MALLOC, heap.is_sealed())) {
                heap.free(self.cache, block, Claim::MALLOC);
            }
        }
    }

    fn allocate_many(&mut self, request: Request, count: usize) -> Vec<usize> {
        (0..count).map(|_| self.allocate(request)).collect()
    }

    /// What an attacker would have to find out.
    fn spy<T>(&self, look: impl FnOnce(&Self) -> T) -> T {
        let _unlocked = self.heap.unlock();
        look(self)
    }

    fn slot_of(&self, block: usize) -> Slot {
        self.spy(|victim| match victim.heap.owner(block) {
            Owner::Bag(bag) => bag.slot_at(block).unwrap(),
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

    /// Makes a live slot look as if it had never been used.
    fn erase_word(&self, slot: Slot) {
        self.overwrite(self.spy(|_| slot.word()), 0_u32);
    }

    /// Puts `slot` where the buffer of `SMALL` blocks draws its next one from.
    fn plant_ticket(&self, slot: Slot) {
        let place = self.spy(|victim| {
            let class = victim.heap.class_of(SMALL).unwrap();
            let buffer = &victim.cache.buffers.plain[class.index()];
            // SAFETY: the thread has its own buffer by now, whose second field is the candidates.
            unsafe {
                let candidates = *ptr::from_ref(buffer).cast::<*const Ticket>().add(1);
                let mut places = (0..).map(|index| candidates.add(index));
                places.find(|&place| buffer.peek() == *place).unwrap()
            }
        });
        self.overwrite(place, slot.ticket());
    }
}

/// Runs `attack` in a new process, and returns how that ended and what it said.
fn run(metadata: Metadata, hurried: bool, attacked: bool, attack: Attack) -> (ExitStatus, String) {
    // Without guards and inspections, nothing stops an attack by luck.
    let options = Options::new().parse(b"guard_ratio=0,neighbour_interval=off,patrol_interval=off");
    let options = options.unwrap().metadata(metadata);
    let (mut reader, writer) = pipe().unwrap();
    let (mut said, mut status) = (String::new(), 0);
    // SAFETY: the child uses only a heap of its own and glibc's, and never returns.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::dup2(writer.as_raw_fd(), 2);
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            let outcome = std::panic::catch_unwind(|| {
                let heap = Heap::create(&options, [7; 32]).unwrap();
                let cache = (heap.unlock(), heap.take_cache().unwrap()).1;
                let live = BTreeMap::new();
                attack(&mut Victim {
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
    // SAFETY: no page gets the key.
    let has_keys = Key::allocate().map(|key| unsafe { key.free() }).is_ok();
    let has_server = std::env::var_os("GUARDER_TEST_QEMU").is_none();
    let modes = [
        (Metadata::Local, true),
        (Metadata::Pkey, has_keys),
        (Metadata::Server, has_server),
    ];
    for (metadata, _) in modes.into_iter().filter(|&(_, possible)| possible) {
        let (status, said) = run(metadata, true, false, attack);
        assert!(status.success(), "control, {metadata:?}: {status} {said}");
        for hurried in [false, true] {
            let (status, said) = run(metadata, hurried, true, attack);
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
fn a_buffer_that_offers_a_live_slot() {
    let attack: Attack = |victim| {
        let block = victim.allocate_many(SMALL, 1000)[0];
        let slot = victim.slot_of(block);
        victim.erase_word(slot);
        victim.plant_ticket(slot);
        victim.allocate_many(SMALL, 10);
    };
    check(attack, OVERLAP);
}

#[test]
fn a_buffer_that_offers_a_slot_of_another_pool() {
    let attack: Attack = |victim| {
        victim.allocate_many(SMALL, 1000);
        let block = victim.allocate(Request::new(200));
        victim.free(block);
        victim.plant_ticket(victim.slot_of(block));
        victim.allocate_many(SMALL, 10);
    };
    check(attack, 0);
}

#[test]
fn a_freed_word_that_hides_a_write_after_free() {
    let attack: Attack = |victim| {
        let block = victim.allocate_many(SMALL, 1000)[0];
        victim.free(block);
        victim.erase_word(victim.slot_of(block));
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
        victim.overwrite(victim.slot_of(block).bag, victim.slot_of(full).start);
        victim.allocate_many(SMALL, 100);
    };
    check(attack, OVERLAP);
}

/// The book itself is out of a program's reach with a server, so there the message is forged.
#[test]
fn a_ledger_that_is_told_a_live_slot_is_free() {
    let attack: Attack = |victim| {
        let block = victim.allocate_many(SMALL, 1000)[0];
        let (heap, slot) = (victim.heap, victim.slot_of(block));
        let (loan, class) = victim.spy(|_| (slot.ticket().loan(), slot.bag.key.class));
        let shard = victim.spy(|_| heap.shared.pools.shard(class));
        victim.tamper(|| match &heap.link {
            // SAFETY: there is one thread.
            Some(link) => unsafe { link.line(shard.number, |_| {}) }.give(0, &[loan], 0),
            None => shard.ledger.lock().give(&[loan]).unwrap(),
        });
        victim.erase_word(slot);
        victim.allocate_many(SMALL, 20_000);
    };
    check(attack, OVERLAP);
}

#[test]
fn a_ledger_that_is_given_a_slot_it_never_lent() {
    let attack: Attack = |victim| {
        let block = victim.allocate(SMALL);
        let (heap, slot) = (victim.heap, victim.slot_of(block));
        // The first slot of a bag is never used.
        let (first, class) = victim.spy(|_| (slot.bag.slot(0).unwrap(), slot.bag.key.class));
        let (loan, shard) = (
            victim.spy(|_| first.ticket().loan()),
            victim.spy(|_| heap.shared.pools.shard(class)),
        );
        victim.tamper(|| match &heap.link {
            // SAFETY: there is one thread.
            Some(link) => unsafe { link.line(shard.number, |_| {}) }.give(0, &[loan], 0),
            None => assert!(shard.ledger.lock().give(&[loan]).is_err()),
        });
        victim.allocate_many(SMALL, 5000);
    };
    check(attack, 0);
}

#[test]
fn an_address_map_that_leads_to_a_forged_header() {
    let attack: Attack = |victim| {
        let block = victim.allocate_many(SMALL, 1000)[0];
        let (heap, bag) = (victim.heap, victim.slot_of(block).bag);
        let (span, words) = victim.spy(|_| (bag.span(), bag.words()));
        // A copy of the header and its words, in which the block is freed while it stays live.
        let forged = victim.allocate(Request::new(100_000).aligned(64).zeroed());
        let (header, forged) = (ptr::from_ref(bag).cast::<u8>(), forged as *mut u8);
        // SAFETY: the block is longer than any header with its words.
        victim.spy(|_| unsafe { forged.copy_from(header, words.end() - header as usize) });
        let entry = victim.spy(|_| heap.map.get(block)) - header as usize + forged as usize;
        victim.tamper(|| heap.map.set(span, entry));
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
        for _ in 0..400 {
            let block = victim.allocate(LARGE);
            victim.free(block);
        }
    };
    check(attack, OVERLAP);
}

#[test]
fn regions_that_forget_what_they_have_dealt() {
    let attack: Attack = |victim| {
        victim.allocate(Request::new(1));
        let place = victim.spy(|victim| &raw const *victim.heap.regions());
        // SAFETY: the copy only ever replaces the original.
        let earlier = victim.spy(|_| unsafe { place.read() });
        victim.allocate_many(SMALL, 8000);
        victim.overwrite(place, earlier);
        victim.allocate_many(SMALL, 8000);
    };
    check(attack, OVERLAP);
}
