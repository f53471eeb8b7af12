//! The slot word, the lock and its loans during `fork`, as they are in `src/`, under every
//! interleaving that loom can find.

#![allow(unsafe_code)]

#[path = "../src/sys/loan.rs"]
mod loan;
#[allow(dead_code)]
#[path = "../src/sys/lock.rs"]
mod lock;
#[path = "support/stand_ins.rs"]
mod stand_ins;
#[allow(dead_code)]
#[path = "../src/heap/slot/word.rs"]
mod word;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU32;
use loom::thread;

use self::lock::Lock;
use self::stand_ins::{atomic, futex, pages, tls};
use self::word::{Family, State, Word, WordCell};

mod sys {
    pub(crate) use crate::atomic;
}

const LIVE: State = State::Live(Family::Malloc);

/// One slot, whose bytes are a number: a live block's canary is its size, and a free slot is zero.
struct Slot {
    word: WordCell,
    bytes: AtomicU32,
    inspection: Lock<()>,
}

impl Slot {
    fn new(state: State, bytes: u32) -> Arc<Self> {
        let (word, inspection) = (WordCell::default(), Lock::new(()));
        word.publish(Word::new(state, 0, 8));
        drop(inspection.lock());
        Arc::new(Self {
            word,
            bytes: bytes.into(),
            inspection,
        })
    }

    /// Makes the slot `Busy` if it is `wanted`, as a free does, and the drawing of a big slot.
    fn hold(&self, wanted: fn(Word) -> bool) -> Option<Word> {
        loop {
            let word = Some(self.word.load()).filter(|&word| wanted(word))?;
            if word.is_pinned() {
                drop(self.inspection.lock());
            } else if self.word.claim(word) {
                return Some(word);
            }
            thread::yield_now();
        }
    }

    fn free(&self) -> bool {
        self.hold(Word::is_in_use).is_some_and(|word| {
            self.bytes.store(0, Relaxed);
            self.word.publish(word.with(State::Free));
            true
        })
    }

    fn arm(&self, size: u32) {
        self.bytes.store(size, Relaxed);
        self.word.publish(Word::new(LIVE, 0, size as usize));
    }

    fn allocate(&self, size: u32) {
        self.word.seize();
        self.arm(size);
    }

    fn resize(&self, size: u32) -> bool {
        self.hold(Word::is_in_use).map(|_| self.arm(size)).is_some()
    }

    fn looks_damaged(&self, word: Word) -> bool {
        let expected = if word.is_vacant() { 0 } else { word.size() };
        self.bytes.load(Relaxed) as usize != expected
    }

    /// Whether an inspection reports damage.
    fn inspect(&self) -> bool {
        let _inspector = self.inspection.lock();
        let word = self.word.load();
        let find = || self.looks_damaged(word).then_some(());
        matches!(word.state(), State::Free | State::Live(_))
            && self.word.examine(word, find).is_some()
    }
}

/// Runs `first` and `second` at once on a new slot, in every way, and shows `judge` their results.
fn race<A: 'static, B: 'static>(
    (state, bytes): (State, u32),
    first: fn(&Slot) -> A,
    second: fn(&Slot) -> B,
    judge: fn(A, B, &Slot),
) {
    loom::model(move || {
        let slot = Slot::new(state, bytes);
        let shared = slot.clone();
        let other = thread::spawn(move || first(&shared));
        let second = second(&slot);
        judge(other.join().unwrap(), second, &slot);
    });
}

const IN_USE: (State, u32) = (LIVE, 8);
const VACANT: (State, u32) = (State::Free, 0);

fn nothing_is_reported(reported: bool, _: (), slot: &Slot) {
    assert!(!reported, "false report");
    assert!(!slot.word.load().is_pinned() && !slot.inspect());
}

/// Ends with the word as it began.
fn free_and_reuse(slot: &Slot) {
    assert!(slot.free());
    slot.allocate(8);
}

#[test]
fn of_two_racing_frees_exactly_one_succeeds() {
    race(IN_USE, Slot::free, Slot::free, |first, second, _| {
        assert_ne!(first, second)
    });
}

#[test]
fn a_resize_never_revives_a_block_that_is_being_freed() {
    race(
        IN_USE,
        Slot::free,
        |slot| slot.resize(9),
        |freed, resized, slot| {
            assert!(freed || resized);
            assert_eq!(slot.word.load().is_in_use(), !freed);
            assert!(!slot.inspect());
        },
    );
}

#[test]
fn an_inspection_ignores_a_free_and_a_reuse() {
    race(IN_USE, Slot::inspect, free_and_reuse, nothing_is_reported);
}

#[test]
fn an_inspection_ignores_a_whole_life_of_a_free_slot() {
    let life = |slot: &Slot| {
        slot.allocate(8);
        assert!(slot.free());
    };
    race(VACANT, Slot::inspect, life, nothing_is_reported);
}

#[test]
fn an_inspection_ignores_a_resize_there_and_back() {
    let there_and_back = |slot: &Slot| assert!(slot.resize(9) && slot.resize(8));
    race(IN_USE, Slot::inspect, there_and_back, nothing_is_reported);
}

/// The control: loom does find the interleaving that the pin is there for.
#[test]
#[should_panic = "false report"]
fn an_unchanged_word_alone_would_prove_nothing() {
    let without_a_pin = |slot: &Slot| {
        let word = slot.word.load();
        word.is(LIVE) && slot.looks_damaged(word) && slot.word.load() == word
    };
    race(IN_USE, without_a_pin, free_and_reuse, nothing_is_reported);
}

#[test]
fn real_damage_is_reported_exactly_once() {
    for damaged in [(LIVE, 1), (State::Free, 1)] {
        race(damaged, Slot::inspect, Slot::inspect, |first, second, _| {
            assert_ne!(first, second)
        });
    }
}

#[test]
fn a_claimed_slot_is_never_read_by_the_inspector() {
    const PROTECTED: u32 = u32::MAX;
    let read = |slot: &Slot| {
        let _inspector = slot.inspection.lock();
        let word = Some(slot.word.load()).filter(|word| word.is_vacant())?;
        slot.word.examine(word, || {
            assert_ne!(slot.bytes.load(Relaxed), PROTECTED);
            None::<()>
        })
    };
    let protect = |slot: &Slot| slot.hold(Word::is_vacant).map(|_| slot.arm(PROTECTED));
    race(VACANT, read, protect, |_, protected, _| {
        assert!(protected.is_some())
    });
}

/// Loom fails a run in which the cell is reached by two at once, or a thread sleeps for ever.
#[test]
fn the_lock_excludes_and_wakes_every_sleeper() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(|| {
        let lock = Arc::new(Lock::new(loom::cell::Cell::new(0)));
        let count = |lock: &Lock<loom::cell::Cell<u32>>| {
            let cell = lock.lock();
            cell.set(cell.get() + 1);
            cell.get()
        };
        count(&lock);
        let others = [lock.clone(), lock.clone()].map(|lock| thread::spawn(move || count(&lock)));
        count(&lock);
        others
            .into_iter()
            .for_each(|other| _ = other.join().unwrap());
        assert_eq!(count(&lock), 5);
    });
}

/// What `process::fork` does with two locks, and one of libc's that `fork` takes after the handlers.
#[derive(Default)]
struct Process {
    locks: [Lock<loom::cell::Cell<u32>>; 2],
    libc: loom::sync::Mutex<()>,
    /// Hidden from loom, so that a copy sees it at the same instant as the loan.
    calls_under_way: std::sync::atomic::AtomicU32,
}

impl Process {
    /// Runs `threads` at once, in every way that needs at most `preemptions`.
    fn explore<const N: usize>(preemptions: usize, threads: [fn(&Self); N]) {
        static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _has_the_loan_state = ONE_AT_A_TIME.lock();
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(preemptions);
        model.check(move || {
            loan::STATE.renew();
            let process = Arc::new(Self::default());
            process.call();
            let start = |work: &fn(&Self)| {
                let (process, work) = (process.clone(), *work);
                thread::spawn(move || work(&process))
            };
            let others: Vec<_> = threads[1..].iter().map(start).collect();
            threads[0](&process);
            others.into_iter().for_each(|other| other.join().unwrap());
            assert!(process.locks.iter().all(|lock| lock.try_lock().is_some()));
            assert!(!lock::is_locking());
        });
    }

    fn call(&self) {
        let outer = self.locks[0].lock();
        assert_eq!(self.calls_under_way.fetch_add(1, Relaxed), 0);
        outer.set(outer.get() + 1);
        self.locks[1].lock().set(outer.get());
        self.calls_under_way.fetch_sub(1, Relaxed);
    }

    fn call_under_libcs_lock(&self) {
        let _libc = self.libc.lock().unwrap();
        self.call();
    }

    /// Returns whether the child may allocate.
    fn fork(&self, handler: fn(&Self)) -> bool {
        let locks = self.locks.each_ref().map(Lock::raw);
        locks.iter().for_each(|lock| lock.acquire());
        tls::FORKING.set(1);
        loan::offer();
        handler(self);
        let libc = self.libc.lock().unwrap();
        let is_whole = !atomic::in_a_copy(loan::is_out);
        let is_torn = self.calls_under_way.load(Relaxed) > 0;
        assert!(!(is_whole && is_torn), "a child uses a half-changed heap");
        drop(libc);
        tls::FORKING.set(0);
        // SAFETY: this thread froze them, and no loan is out.
        loan::withdraw(|| locks.iter().rev().for_each(|it| unsafe { it.release() }));
        is_whole
    }
}

#[test]
fn a_thread_that_stalls_a_fork_gets_a_loan_and_leaves_the_child_whole() {
    let fork = |process: &Process| assert!(process.fork(Process::call));
    Process::explore(2, [fork, Process::call_under_libcs_lock]);
}

#[test]
fn a_loan_excludes_and_no_child_overlooks_one() {
    Process::explore(2, [|it| _ = it.fork(Process::call), Process::call]);
    Process::explore(
        1,
        [
            |it| _ = it.fork(|_| {}),
            Process::call,
            Process::call_under_libcs_lock,
        ],
    );
}

#[test]
fn two_forks_take_turns() {
    let fork = |process: &Process| _ = process.fork(|_| {});
    Process::explore(1, [fork, fork, Process::call]);
}

/// The control, and the limit of loans: a `fork` that was only slow may go on in the middle of one.
#[test]
#[should_panic = "copied during a loan"]
fn a_bystander_can_have_the_loan_as_the_child_is_copied() {
    let fork = |process: &Process| assert!(process.fork(|_| {}), "copied during a loan");
    Process::explore(2, [fork, Process::call]);
}
