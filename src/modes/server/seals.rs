//! Authenticating the metadata that stays in the program.
//!
//! Detects any write that changes what is sealed, unless it restores a seal that was read or copied
//! earlier. Misses a writer that has read the key.

use core::hash::Hasher;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use crate::diagnose;
use crate::heap::Block;
use crate::heap::crypto::{Mac, Tag};
use crate::heap::slot::{PoolKey, Slot, Tenancy};

/// Where the seal of `slot` is.
#[inline(always)]
pub(super) fn address_of(slot: Slot) -> usize {
    slot.record_end() + slot.index() * size_of::<AtomicU32>()
}

/// Makes and checks seals. A slot's message has the top bit of one half set, and a digest's depend
/// on the key.
#[derive(Clone, Copy)]
pub(super) struct Seals<'a>(pub Mac<'a>);

/// The seal of one slot, with the secret that belongs to its address, size and pool.
#[derive(Clone, Copy)]
pub(super) struct SlotSeal {
    cell: &'static AtomicU32,
    address: usize,
    secret: Tag,
}

impl Seals<'_> {
    /// The seal that `slot` has if it is of the pool `key`.
    #[inline(always)]
    pub fn of(self, slot: Slot, key: PoolKey) -> SlotSeal {
        let (address, kind) = (
            slot.span().start,
            (slot.span().len << 32) | key.packed() as usize,
        );
        SlotSeal {
            // SAFETY: every bag has that room in its record, as `Server::new` asked.
            cell: unsafe { &*core::ptr::with_exposed_provenance(address_of(slot)) },
            address,
            secret: self.0.tag(address, !kind),
        }
    }

    /// The seal of what `feed` writes, whose length is fixed.
    pub fn digest(self, feed: &dyn Fn(&mut dyn Hasher)) -> u64 {
        let state = self.0.tag(usize::MAX, 0);
        let mut chain = Chain { mac: self.0, state };
        feed(&mut chain);
        chain.finish()
    }
}

impl SlotSeal {
    /// `None` is for a slot that is skipped. Multiply-add-shift is pairwise independent: under one
    /// secret, a seal says nothing of another.
    #[inline(always)]
    fn value(self, tenancy: Option<Tenancy>) -> u32 {
        let place =
            |block: Block| (block.size << 14 | block.start.wrapping_sub(self.address)) as u64;
        let code = match tenancy {
            None => 0,
            Some(Tenancy::Vacant(None)) => 1,
            Some(Tenancy::Vacant(Some(block))) => 2 + place(block),
            Some(Tenancy::Live(block)) => 3 + place(block),
        };
        let [factor, addend] = self.secret;
        (factor.wrapping_mul(code).wrapping_add(addend) >> 32) as u32
    }

    #[inline(always)]
    pub fn shows(self, tenancy: Option<Tenancy>) -> bool {
        self.cell.load(Relaxed) == self.value(tenancy)
    }

    /// The caller has the slot.
    #[inline(always)]
    pub fn set(self, tenancy: Option<Tenancy>) {
        self.cell.store(self.value(tenancy), Relaxed);
    }
}

/// Stops the program unless the records that concern `address` are `sound`.
#[inline(always)]
pub(super) fn insist(sound: bool, address: usize) {
    if !sound {
        tampered(address);
    }
}

#[cold]
#[inline(never)]
pub(super) fn tampered(address: usize) -> ! {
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
