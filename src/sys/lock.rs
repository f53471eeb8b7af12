//! A mutex that needs no allocator, and that a forking thread can hold across `fork`.

use core::cell::UnsafeCell;
use core::hint::spin_loop;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};

use super::atomic::AtomicU32;
use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::{futex, loan, tls};

const OPEN: u32 = 0;
const HELD: u32 = 1;
const AWAITED: u32 = 2;
/// Held for a `fork`. What the lock protects is then reached only by a [`loan`].
const FROZEN: u32 = 3;

/// Whether this thread holds a lock or is about to. A signal handler asks, before it waits for one.
pub(crate) fn is_locking() -> bool {
    tls::LOCKS.get() != 0
}

#[inline(always)]
fn count_locks(change: isize) {
    tls::LOCKS.set(tls::LOCKS.get().wrapping_add_signed(change));
}

/// How a thread came by a lock.
#[derive(Clone, Copy)]
enum Hold {
    Owned,
    Borrowed,
}

/// A lock apart from what it protects.
#[derive(Default)]
pub(crate) struct RawLock(AtomicU32);

impl RawLock {
    /// Takes the lock for a `fork`, and for nothing else: it may then be lent.
    pub fn acquire(&self) {
        count_locks(1);
        while !self.try_take() && !self.take_unless_frozen() {
            loan::wait_out(|| self.is_frozen());
        }
        if self.0.swap(FROZEN, Release) == AWAITED {
            futex::wake_one(&self.0);
        }
    }

    /// Undoes [`Self::acquire`]. Leaves alone a lock that was made since.
    ///
    /// # Safety
    /// This thread is the one that forks, and no loan is out.
    pub unsafe fn release(&self) {
        if self.is_frozen() {
            self.0.store(OPEN, Release);
            count_locks(-1);
        }
    }

    pub fn is_frozen(&self) -> bool {
        self.0.load(Relaxed) == FROZEN
    }

    #[inline]
    fn try_take(&self) -> bool {
        self.change(OPEN, HELD)
    }

    #[inline]
    fn change(&self, from: u32, to: u32) -> bool {
        self.0.compare_exchange(from, to, Acquire, Relaxed).is_ok()
    }

    #[cold]
    fn wait(&self) -> Hold {
        while !self.take_unless_frozen() {
            if loan::take(|| self.is_frozen()) {
                return Hold::Borrowed;
            }
        }
        Hold::Owned
    }

    fn take_unless_frozen(&self) -> bool {
        for look in 0..futex::LOOKS_BEFORE_SLEEP {
            (0..1_u32 << look).for_each(|_| spin_loop());
            match self.0.load(Relaxed) {
                OPEN if self.try_take() => return true,
                FROZEN => break,
                _ => {}
            }
        }
        while !self.change(OPEN, AWAITED) {
            if self.is_frozen() {
                // This thread may be the one that was woken on behalf of all.
                futex::wake_all(&self.0);
                return false;
            }
            self.change(HELD, AWAITED);
            futex::wait(&self.0, AWAITED);
        }
        true
    }
}

/// A value that one thread at a time may use.
#[derive(Default)]
pub(crate) struct Lock<T> {
    raw: RawLock,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, and there is one guard at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self {
            raw: RawLock(AtomicU32::new(OPEN)),
            value: UnsafeCell::new(value),
        }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        count_locks(1);
        let hold = match self.raw.try_take() {
            true => Hold::Owned,
            false => self.raw.wait(),
        };
        Guard {
            lock: self,
            hold,
            stays_in_its_thread: PhantomData,
        }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        count_locks(1);
        if !self.raw.try_take() {
            count_locks(-1);
            return None;
        }
        Some(Guard {
            lock: self,
            hold: Hold::Owned,
            stays_in_its_thread: PhantomData,
        })
    }

    pub fn raw(&self) -> &RawLock {
        &self.raw
    }
}

pub(crate) struct Guard<'a, T> {
    lock: &'a Lock<T>,
    hold: Hold,
    stays_in_its_thread: PhantomData<*const ()>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this thread holds the lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this thread holds the lock, and the allocator never takes a lock twice.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        let word = &self.lock.raw.0;
        match self.hold {
            Hold::Owned if word.swap(OPEN, Release) == AWAITED => futex::wake_one(word),
            Hold::Owned => {}
            Hold::Borrowed => loan::give_back(),
        }
        count_locks(-1);
    }
}
