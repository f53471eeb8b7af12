//! Authenticating the metadata that stays in the program.
//!
//! Detects any write that changes what is sealed, unless it restores a seal that was read or copied
//! earlier. Misses a writer that has read the key.

use core::hash::{Hash, Hasher};
use core::ops::{Deref, DerefMut};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use crate::crypto::{Mac, Tag};
use crate::diagnose;
use crate::slot::{PoolKey, Slot, Word};
use crate::sys::{Guard, Lock, RawLock};

/// Who has a slot.
#[derive(Clone, Copy)]
pub(crate) enum Custody {
    /// It touches a guard, is never to be used, or its bag has no address.
    Nobody,
    Ledger,
    /// It is lent and vacant.
    Buffer(Word),
    Program(Word),
}

impl Custody {
    #[inline(always)]
    fn code(self) -> u64 {
        match self {
            Self::Nobody => 0,
            Self::Ledger => 1,
            Self::Buffer(word) => 2 + u64::from(word.place()),
            Self::Program(word) => 3 + u64::from(word.place()),
        }
    }
}

/// Makes and checks seals. It shares the canaries' key, whose messages are an address and a
/// size: a slot's message has the top bit of one half set, and a digest's depend on the key.
#[derive(Clone, Copy)]
pub(crate) struct Seals<'a>(pub Mac<'a>);

/// The seal of one slot, with the secret that belongs to its address, size and pool.
#[derive(Clone, Copy)]
pub(crate) struct SlotSeal {
    cell: &'static AtomicU32,
    address: usize,
    secret: Tag,
}

impl Seals<'_> {
    #[inline(always)]
    pub fn of(self, slot: Slot) -> SlotSeal {
        let kind = (slot.span().len << 32) | slot.bag.key.packed() as usize;
        let secret = self.0.tag(slot.start, !kind);
        SlotSeal {
            cell: slot.seal(),
            address: slot.start,
            secret,
        }
    }

    /// Stops the program unless `slot` is lent, vacant, and of the pool that it was drawn for.
    #[inline(always)]
    pub fn of_drawn(self, slot: Slot, word: Word, key: PoolKey) -> SlotSeal {
        let seal = self.of(slot);
        let vacant = seal.shows(Custody::Buffer(word)) && !word.is_in_use();
        insist(vacant && slot.bag.key == key, slot.start);
        seal
    }

    /// Stops the program unless `slot`, which the caller holds, has the block that `word` describes.
    #[inline(always)]
    pub fn of_live(self, slot: Slot, word: Word) -> SlotSeal {
        let seal = self.of(slot);
        insist(seal.shows(Custody::Program(word)), slot.start);
        seal
    }

    /// The seal of a value whose type fixes its length.
    pub fn digest(self, value: impl Hash) -> u64 {
        let state = self.0.tag(usize::MAX, 0);
        let mut chain = Chain { mac: self.0, state };
        value.hash(&mut chain);
        chain.finish()
    }
}

impl SlotSeal {
    /// Multiply-add-shift is pairwise independent: under one secret, a seal says nothing of another.
    #[inline(always)]
    fn value(self, custody: Custody) -> u32 {
        let [factor, addend] = self.secret;
        (factor.wrapping_mul(custody.code()).wrapping_add(addend) >> 32) as u32
    }

    #[inline(always)]
    pub fn shows(self, custody: Custody) -> bool {
        self.cell.load(Relaxed) == self.value(custody)
    }

    /// The caller has the slot.
    #[inline(always)]
    pub fn set(self, custody: Custody) {
        self.cell.store(self.value(custody), Relaxed);
    }

    /// Stops the program unless the slot is in the custody of `from`.
    #[inline(always)]
    pub fn pass(self, from: Custody, to: Custody) {
        insist(self.shows(from), self.address);
        self.set(to);
    }
}

/// Stops the program unless the records that concern `address` are `sound`.
#[inline(always)]
pub(crate) fn insist(sound: bool, address: usize) {
    if !sound {
        tampered(address);
    }
}

#[cold]
#[inline(never)]
pub(crate) fn tampered(address: usize) -> ! {
    diagnose::stop(format_args!(
        "metadata corruption at {address:#x}: the allocator's records were altered"
    ))
}

/// CBC-MAC, a word at a time.
struct Chain<'a> {
    mac: Mac<'a>,
    state: Tag,
}

impl Hasher for Chain<'_> {
    fn write(&mut self, bytes: &[u8]) {
        for piece in bytes.chunks(8) {
            let word = (piece.iter()).fold(0, |word, &byte| (word << 8) | u64::from(byte));
            let [low, high] = self.state;
            self.state = self.mac.tag((low ^ word) as usize, high as usize);
        }
    }

    fn finish(&self) -> u64 {
        self.state[0]
    }
}

/// A lock that, given `Seals`, notices if what its value hashes has changed while it was open.
pub(crate) struct SealedLock<T>(Lock<(T, u64)>);

pub(crate) struct SealedGuard<'a, T: Hash> {
    guard: Guard<'a, (T, u64)>,
    seals: Option<Seals<'a>>,
}

impl<T: Hash> SealedLock<T> {
    pub fn new(value: T, seals: Option<Seals>) -> Self {
        let seal = seals.map_or(0, |seals| seals.digest(&value));
        Self(Lock::new((value, seal)))
    }

    #[inline]
    pub fn lock<'a>(&'a self, seals: Option<Seals<'a>>) -> SealedGuard<'a, T> {
        let guard = self.0.lock();
        if let Some(seals) = seals {
            let (value, seal) = &*guard;
            insist(seals.digest(value) == *seal, &raw const *value as usize);
        }
        SealedGuard { guard, seals }
    }

    pub fn raw(&self) -> &RawLock {
        self.0.raw()
    }
}

impl<T: Hash> Deref for SealedGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard.0
    }
}

impl<T: Hash> DerefMut for SealedGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard.0
    }
}

impl<T: Hash> Drop for SealedGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(seals) = self.seals {
            self.guard.1 = seals.digest(&self.guard.0);
        }
    }
}
