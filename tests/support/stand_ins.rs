//! What the files that `races.rs` takes from `src/` import, made of loom's parts.

pub mod atomic {
    use std::cell::Cell;
    use std::sync::Mutex as Plain;

    pub use loom::sync::atomic::{Ordering, fence};
    use loom::sync::{Condvar, Mutex};

    /// Loom's has no `const` constructor, so this one is made at its first use.
    #[derive(Default)]
    pub struct AtomicU32(u32, Plain<Option<&'static Parts>>);
    type Parts = (loom::sync::atomic::AtomicU32, Mutex<()>, Condvar);

    std::thread_local!(static IS_COPYING: Cell<bool> = const { Cell::new(false) });

    /// Runs `look`, whose one load sees the latest value, as the child of a `fork` would.
    pub fn in_a_copy<T>(look: impl FnOnce() -> T) -> T {
        IS_COPYING.set(true);
        look()
    }

    /// Made anew in each run, so it needs nothing of the above.
    #[derive(Default)]
    pub struct AtomicU8(loom::sync::atomic::AtomicU8);

    impl AtomicU8 {
        /// As for `AtomicU32`.
        pub fn store(&self, value: u8, ordering: Ordering) {
            self.swap(value, ordering);
        }
    }

    impl std::ops::Deref for AtomicU8 {
        type Target = loom::sync::atomic::AtomicU8;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }

    impl AtomicU32 {
        pub const fn new(value: u32) -> Self {
            Self(value, Plain::new(None))
        }

        /// A static must start each run afresh.
        pub fn renew(&self) {
            *self.1.lock().unwrap() = None;
            self.parts();
        }

        pub fn load(&self, ordering: Ordering) -> u32 {
            match IS_COPYING.take() {
                true => self.fetch_add(0, ordering),
                false => self.parts().0.load(ordering),
            }
        }

        /// Loom may order a store before a racing swap that did not see it, which the language
        /// forbids. It keeps two swaps in order.
        pub fn store(&self, value: u32, ordering: Ordering) {
            self.swap(value, ordering);
        }

        pub fn parts(&self) -> &Parts {
            let new = || &*Box::leak(Box::new((self.0.into(), Mutex::new(()), Condvar::new())));
            self.1.lock().unwrap().get_or_insert_with(new)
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

    /// Any moment may be the end of a stall.
    pub fn stays(word: &AtomicU32, expected: u32, _: u32) -> bool {
        word.fetch_add(0, Relaxed) == expected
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

pub mod pages {
    pub fn would_grant(_: usize) -> bool {
        true
    }
}

pub mod tls {
    use std::cell::Cell;

    pub struct Word(usize);
    pub const FORKING: Word = Word(0);
    pub const LOCKS: Word = Word(1);
    pub const BORROWED: Word = Word(2);

    loom::thread_local!(static WORDS: [Cell<usize>; 3] = Default::default());

    impl Word {
        pub fn get(self) -> usize {
            WORDS.with(|words| words[self.0].get())
        }

        pub fn set(self, value: usize) {
            WORDS.with(|words| words[self.0].set(value));
        }
    }
}
