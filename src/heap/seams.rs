//! Where a mode attaches. Each part has a default, which is the core's own answer.

use core::hash::{Hash, Hasher};
use core::ops::{Deref, DerefMut};

use super::class::SizeClass;
use super::slot::{Bag, PoolKey, Slot, Tenancy, Vacant, Witness};
use super::space::Stack;
use super::{Heap, Large};
use crate::sys::pages::Span;
use crate::sys::{Guard, Lock, RawLock};

#[derive(Clone, Copy, Default)]
pub(crate) struct Seams {
    pub auditor: Option<&'static dyn Auditor>,
    pub gate: Option<&'static dyn Gate>,
    pub rules: Rules,
}

/// How pools and batches are shaped.
#[derive(Clone, Copy)]
pub(crate) struct Rules {
    /// Whether every block of one slot or extent starts at the same address.
    pub fixed_offsets: bool,
    /// The most candidates of a pool that has seen little use, and of any.
    pub most_candidates: [usize; 2],
    pub longest_batch: usize,
    /// Whether a batch has a random length, so that any call may be the first of one.
    pub uneven_batches: bool,
    /// Bytes to set aside for each slot, in its bag's record.
    pub spare_per_slot: usize,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            fixed_offsets: false,
            most_candidates: [usize::MAX; 2],
            longest_batch: 64,
            uneven_batches: false,
            spare_per_slot: 0,
        }
    }
}

/// Which way slots or large blocks pass between the heap and a thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Passage {
    Out,
    Back,
}

/// Vouches for the heap's records, which may have been tampered with.
pub(crate) trait Auditor: Witness + Sync {
    /// Learns of a new bag.
    fn enrol(&self, bag: &'static Bag);
    /// Returns only if `slot` really is as vacant as its state says.
    fn vouch_for(&self, slot: Slot);
    /// Learns of a batch. A large block counts as the largest class, and goes by its record's address.
    fn audit(&self, heap: &Heap, class: SizeClass, passage: Passage, addresses: &[usize]);
    /// A seal on what `feed` writes.
    fn digest(&self, feed: &dyn Fn(&mut dyn Hasher)) -> u64;
    /// The records that concern `address` do not match their seal.
    fn object(&self, address: usize) -> !;
}

/// Holds freed memory back until it passes it to `readmit` or `readmit_large`.
pub(crate) trait Gate: Sync {
    /// Takes all of `freed`, which are of one class.
    fn hold_slots(&self, heap: &Heap, freed: &mut Stack<Vacant>);
    fn hold_large(&self, record: &'static Large, extent: Span);
}

impl Seams {
    /// Zero if there is no auditor.
    #[inline]
    pub(super) fn seal(&self, value: &impl Hash) -> u64 {
        let digest = |auditor: &dyn Auditor| auditor.digest(&|mut hasher| value.hash(&mut hasher));
        self.auditor.map_or(0, digest)
    }

    #[inline]
    pub(super) fn verify(&self, value: &impl Hash, seal: u64, address: usize) {
        if let Some(auditor) = self.auditor.filter(|_| self.seal(value) != seal) {
            auditor.object(address);
        }
    }
}

impl Witness for Seams {
    #[inline(always)]
    fn observe(&self, slot: Slot, key: PoolKey, from: Tenancy, to: Tenancy) {
        if let Some(auditor) = self.auditor {
            auditor.observe(slot, key, from, to);
        }
    }
}

/// A lock under which an auditor notices if what the value hashes has changed while it was open.
pub(super) struct Sealed<T>(Lock<(T, u64)>);

pub(super) struct Unsealed<'a, T: Hash> {
    guard: Guard<'a, (T, u64)>,
    seams: &'a Seams,
}

impl<T: Hash> Sealed<T> {
    pub fn new(value: T, seams: &Seams) -> Self {
        let seal = seams.seal(&value);
        Self(Lock::new((value, seal)))
    }

    pub fn lock<'a>(&'a self, seams: &'a Seams) -> Unsealed<'a, T> {
        let guard = self.0.lock();
        seams.verify(&guard.0, guard.1, &raw const guard.0 as usize);
        Unsealed { guard, seams }
    }

    pub fn raw(&self) -> &RawLock {
        self.0.raw()
    }
}

impl<T: Hash> Deref for Unsealed<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard.0
    }
}

impl<T: Hash> DerefMut for Unsealed<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard.0
    }
}

impl<T: Hash> Drop for Unsealed<'_, T> {
    fn drop(&mut self) {
        self.guard.1 = self.seams.seal(&self.guard.0);
    }
}
