//! `sample`: one block in so many lies against a guard page, and has a history.
//!
//! The choice is made only when a call is about to cause an exchange, with a chance in proportion
//! to the calls that the exchange will serve. So the fast path has nothing to count.

#![allow(unsafe_code)]

use core::sync::atomic::Ordering::{Acquire, Release};

use crate::diagnose::History;
use crate::heap::{Cache, Heap, Large, Owner, Purpose, Request, Rules};

pub(crate) fn adjust(rules: &mut Rules, interval: u32) {
    rules.longest_batch = (interval as usize / 8).clamp(1, rules.longest_batch);
    rules.uneven_batches = true;
}

#[inline]
pub(crate) fn purpose(heap: &Heap, cache: &mut Cache, request: Request) -> Purpose {
    let interval = heap.options.sample as usize;
    let is_chosen = interval != 0
        && request.size != 0
        && heap.calls_ahead_doubled(cache, request) > cache.local.random.below_wide(2 * interval);
    if is_chosen {
        Purpose::Snug
    } else {
        Purpose::Ordinary
    }
}

/// Starts the history of the new block at `address`, if it has pages of its own.
pub(crate) fn begin_history(heap: &Heap, address: usize) -> Option<&History> {
    let record = record_at(heap, address)?;
    if record.attachment.load(Acquire).is_null() {
        let history: *mut History = heap.arena.keep(History::default())?;
        record.attachment.store(history.cast(), Release);
    }
    history(heap, address).inspect(|history| history.clear())
}

/// The history of the latest block that started at `address`.
pub(crate) fn history(heap: &Heap, address: usize) -> Option<&History> {
    let attachment = record_at(heap, address)?.attachment.load(Acquire);
    // SAFETY: the pointer is null, or to a history in the arena.
    unsafe { attachment.cast::<History>().as_ref() }
}

fn record_at(heap: &Heap, address: usize) -> Option<&'static Large> {
    match heap.owner(address) {
        Owner::Large(record) if record.block().start == address => Some(record),
        _ => None,
    }
}
