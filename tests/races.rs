//! A slot's state, the lock and its loans during `fork`, as they are in `src/`, under every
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
#[path = "../src/heap/slot/state.rs"]
mod state;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU32;
use loom::thread;

use self::lock::Lock;
use self::stand_ins::{atomic, futex, pages, tls};
use self::state::{Family, History, State, StateCell};

mod sys {
    pub(crate) use crate::atomic;
}

const LIVE: State = State::live(Family::Malloc, 8);

/// One slot, whose bytes are a number: a live block's canary is its size, and a free slot is zero.
struct Slot {
    state: StateCell,
    bytes: AtomicU32,
    bin: Lock<()>,
}

impl Slot {
    fn new(first: State, bytes: u32) -> Arc<Self> {
        let (state, bin, bytes) = (StateCell::default(), Lock::new(()), bytes.into());
        // SAFETY: no slot lies behind this state.
        unsafe { state.publish(first) };
        drop(bin.lock());
        Arc::new(Self { state, bytes, bin })
    }

    fn publish(&self, state: State) {
        // SAFETY: as in `new`.
        unsafe { self.state.publish(state) };
    }

    /// Makes the slot busy if it is `wanted`, as every call does.
    fn acquire(&self, wanted: fn(State) -> bool) -> Option<State> {
        loop {
            let state = Some(self.state.load()).filter(|&state| wanted(state))?;
            if state.is_pinned() {
                drop(self.bin.lock());
            } else if self.state.acquire(state) {
                return Some(state);
            }
            thread::yield_now();
        }
    }

    fn free(&self) -> bool {
        self.acquire(State::is_in_use).is_some_and(|state| {
            self.bytes.store(0, Relaxed);
            self.publish(state.pooled(History::Freed));
            true
        })
    }

    fn arm(&self, size: u32) {
        self.bytes.store(size, Relaxed);
        self.publish(State::live(Family::Malloc, size as usize));
    }

    fn allocate(&self, size: u32) {
        self.acquire(|state| state.history().is_some()).unwrap();
        self.arm(size);
    }

    fn resize(&self, size: u32) -> bool {
        (self.acquire(State::is_in_use).map(|_| self.arm(size))).is_some()
    }

    fn looks_damaged(&self, state: State) -> bool {
        self.bytes.load(Relaxed) as usize != usize::from(state.is_in_use()) * state.size_bits()
    }

    /// Runs `work` while the slot is pinned, if it is `wanted`, and publishes what that returns.
    fn pinned(&self, wanted: fn(State) -> bool, work: impl FnOnce(State) -> State) {
        let (_bin, state) = (self.bin.lock(), self.state.load());
        // SAFETY: the lock is held.
        if wanted(state) && unsafe { self.state.pin(state) } {
            self.publish(work(state));
        }
    }

    /// Whether an inspection reports damage.
    fn inspect(&self) -> bool {
        let mut is_reported = false;
        self.pinned(
            |state| !state.is_busy() && !state.is_damaged(),
            |state| {
                is_reported = self.looks_damaged(state);
                match (is_reported, state.is_in_use()) {
                    (false, _) => state,
                    (true, true) => state.damaged(),
                    (true, false) => state.busy(),
                }
            },
        );
        is_reported
    }

    /// What a trim does to a slot that is in another thread's list.
    fn discard(&self) {
        self.pinned(State::is_pooled, |state| {
            self.bytes.store(0, Relaxed);
            state.released()
        });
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
const VACANT: (State, u32) = (LIVE.pooled(History::Freed), 0);

fn nothing_is_reported(reported: bool, _: (), slot: &Slot) {
    assert!(!reported, "false report");
    assert!(!slot.state.load().is_pinned() && !slot.inspect());
}

/// Ends with the state as it began.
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
            assert_eq!(slot.state.load().is_in_use(), !freed);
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
fn an_unchanged_state_alone_would_prove_nothing() {
    let without_a_pin = |slot: &Slot| {
        let state = slot.state.load();
        state == LIVE && slot.looks_damaged(state) && slot.state.load() == state
    };
    race(IN_USE, without_a_pin, free_and_reuse, nothing_is_reported);
}

#[test]
fn real_damage_is_reported_exactly_once() {
    for damaged in [(LIVE, 1), (VACANT.0, 1)] {
        race(damaged, Slot::inspect, Slot::inspect, |first, second, _| {
            assert_ne!(first, second)
        });
    }
}

#[test]
fn a_slot_that_is_handed_out_is_never_read_as_vacant() {
    const PROTECTED: u32 = 15;
    let read = |slot: &Slot| {
        slot.pinned(State::is_pooled, |state| {
            assert_ne!(slot.bytes.load(Relaxed), PROTECTED);
            state
        });
    };
    race(VACANT, read, |slot| slot.allocate(PROTECTED), |_, _, _| ());
}

#[test]
fn a_trim_never_discards_a_block() {
    race(
        VACANT,
        Slot::discard,
        |slot| slot.allocate(8),
        |_, _, slot| {
            assert_eq!((slot.state.load(), slot.bytes.load(Relaxed)), IN_USE);
        },
    );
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
