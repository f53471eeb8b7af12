//! The slot word and the lock, as they are in `src/`, under every interleaving that loom can find.

#![allow(unsafe_code)]

#[allow(dead_code)]
#[path = "../src/sys/lock.rs"]
mod lock;
#[allow(dead_code)]
#[path = "../src/heap/slot/word.rs"]
mod word;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU32;
use loom::thread;

use self::lock::Lock;
use self::stand_ins::{atomic, futex, loan, tls};
use self::word::{Family, State, Word, WordCell};

mod sys {
    pub(crate) use crate::atomic;
}

/// What those two files import, made of loom's parts.
mod stand_ins {
    pub mod atomic {
        use std::sync::OnceLock;

        pub use loom::sync::atomic::{Ordering, fence};
        use loom::sync::{Condvar, Mutex};

        /// Loom's has no `const` constructor, so this one is made at its first use.
        #[derive(Default)]
        pub struct AtomicU32(u32, OnceLock<Parts>);
        type Parts = (loom::sync::atomic::AtomicU32, Mutex<()>, Condvar);

        impl AtomicU32 {
            pub const fn new(value: u32) -> Self {
                Self(value, OnceLock::new())
            }

            /// Loom may order a store before a racing swap that did not see it, which the language
            /// forbids. It keeps two swaps in order.
            pub fn store(&self, value: u32, ordering: Ordering) {
                self.swap(value, ordering);
            }

            pub fn parts(&self) -> &Parts {
                self.1
                    .get_or_init(|| (self.0.into(), Mutex::new(()), Condvar::new()))
            }
        }

        impl std::ops::Deref for AtomicU32 {
            type Target = loom::sync::atomic::AtomicU32;

            fn deref(&self) -> &Self::Target {
                &self.parts().0
            }
        }
    }

    pub mod futex {
        use super::atomic::{AtomicU32, Ordering::Relaxed};

        pub const LOOKS_BEFORE_SLEEP: u32 = 1;

        pub fn wait(word: &AtomicU32, expected: u32) {
            let (value, queue, sleepers) = word.parts();
            let queue = queue.lock().unwrap();
            if value.load(Relaxed) == expected {
                drop(sleepers.wait(queue));
            }
        }

        pub fn wake_one(word: &AtomicU32) {
            let (_, queue, sleepers) = word.parts();
            let _queue = queue.lock().unwrap();
            sleepers.notify_one();
        }

        pub fn wake_all(word: &AtomicU32) {
            let (_, queue, sleepers) = word.parts();
            let _queue = queue.lock().unwrap();
            sleepers.notify_all();
        }
    }

    pub mod tls {
        pub struct Zero;
        pub const FORKING: Zero = Zero;
        pub const LOCKS: Zero = Zero;

        impl Zero {
            pub fn get(self) -> usize {
                0
            }

            pub fn set(self, _: usize) {}
        }
    }

    /// No `fork` stalls here.
    pub mod loan {
        pub fn wait_out(is_frozen: impl Fn() -> bool) {
            while is_frozen() {
                loom::thread::yield_now();
            }
        }

        pub fn take_if_stalled(is_frozen: impl Fn() -> bool) -> bool {
            wait_out(is_frozen);
            false
        }

        pub fn take_for_fork() {
            unreachable!()
        }

        pub fn give_back() {
            unreachable!()
        }
    }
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
