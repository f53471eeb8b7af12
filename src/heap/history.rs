//! What the heap remembers for reports: its faults, and where blocks were allocated and freed.

use core::sync::atomic::Ordering::{Acquire, Release};

use super::Heap;
use super::large::Large;
use super::owner::Owner;
use crate::diagnose::{History, Journal};

impl Heap {
    /// The caller has unlocked the metadata, here and for a history.
    pub fn journal(&self) -> &Journal {
        &self.shared.journal
    }

    /// Starts the history of the new block at `address`, if it has pages of its own.
    pub fn begin_history(&self, address: usize) -> Option<&History> {
        let large = self.large_at(address)?;
        if large.history.load(Acquire).is_null() {
            let history = self.arena.keep(History::default())?;
            large.history.store(history, Release);
        }
        self.history(address).inspect(|history| history.clear())
    }

    /// The history of the latest block that started at `address`.
    pub fn history(&self, address: usize) -> Option<&History> {
        // SAFETY: the pointer is null, or to a history in the arena.
        unsafe { self.large_at(address)?.history.load(Acquire).as_ref() }
    }

    fn large_at(&self, address: usize) -> Option<&'static Large> {
        match self.owner(address) {
            Owner::Large(large) if large.block().start == address => Some(large),
            _ => None,
        }
    }
}
