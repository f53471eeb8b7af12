//! Extents that have no block: in quarantine, and then forgotten or kept for another.
//!
//! An extent is kept if it is carved, or if its addresses belong to a partition.

use core::hash::{Hash, Hasher};

use super::extent::Extent;
use super::place::LONGEST_KEPT;
use super::record::{Held, Large};
use crate::heap::cache::Local;
use crate::heap::slot::{State, Word};
use crate::heap::space::{Directory, Entry, Ring, Stack};
use crate::heap::{Heap, Owner};
use crate::sys::apart;

/// How many later frees an ordinary extent waits for, and a snug one.
const WAITS: [usize; 2] = [256, 8192];
/// Carved extents are mapped while they wait, and this bounds those of ordinary blocks.
const MOST_WAITING_BYTES: usize = 256 << 20;
/// A partition's extents of one length are drawn from enough to fill this, if `entropy` asks.
const CANDIDATE_BYTES: usize = 2 << 30;

#[derive(Default)]
pub(in crate::heap) struct Idle {
    /// Ordinary extents and snug ones, each with the bytes that it keeps mapped.
    waiting: [Ring<(&'static Large, usize)>; 2],
    waiting_bytes: usize,
    pools: Directory<Stack<&'static Large>>,
    /// Records that have no extent.
    spare: Stack<&'static Large>,
}

/// Each record has a seal of its own, so a list that is altered can name no live one.
impl Hash for Idle {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.waiting_bytes, self.waiting.each_ref().map(Ring::len)).hash(hasher);
    }
}

fn pool_key(partition: u32, (len, is_apart): (usize, bool)) -> u32 {
    let length = 4 * (len.ilog2() - 16) + (len >> (len.ilog2() - 2)) as u32 % 4;
    (partition << 8) | (length << 1) | u32::from(is_apart)
}

impl Heap {
    fn idle(&self) -> impl core::ops::DerefMut<Target = Idle> {
        self.shared.large.idle.lock(&self.seams)
    }

    /// Holds a record that this thread has taken off a list. `None` if it has been retired.
    fn hold_idle(&self, record: &'static Large) -> Option<Held> {
        loop {
            let word = record.word.load();
            if let Some(keeper) = self.seams.keeper.filter(|_| word.is_in_use()) {
                keeper.object(record.block().start);
            } else if !word.is_vacant() {
                return None;
            } else if word.is_pinned() {
                self.wait_for_inspector();
            } else if record.word.claim(word) {
                // SAFETY: this thread has just made it `Busy`.
                return Some(unsafe { Held::new(record, word, &self.seams) });
            }
        }
    }

    pub(super) fn spare_record(&self) -> Option<Held> {
        let (mut idle, records) = (self.idle(), &self.shared.large.records);
        if let Some(record) = idle.spare.pop() {
            drop(idle);
            return self.hold_idle(record);
        }
        // SAFETY: records are added only under the lock.
        let record = records.get(unsafe { records.push_shared(Large::default(), self.arena) }?)?;
        record.word.seize();
        let (word, extent) = (Word::FRESH, Extent::default());
        Some(Held {
            record,
            word,
            extent,
        })
    }

    /// The map does not name the record.
    pub(super) fn shelve_record(&self, mut held: Held) {
        let record = held.record;
        (held.word, held.extent) = (Word::FRESH, Extent::default());
        held.restore(&self.seams);
        if let Some(room) = self.idle().spare.make_room(self.arena) {
            room.put(record);
        }
    }

    /// Takes an extent that has just been closed.
    pub(super) fn quarantine(&self, local: &mut Local, held: Held) {
        let (record, is_retired) = (held.record, held.word.state() == State::Retired);
        match self.seams.gate {
            None if !is_retired => self.wait(local, held),
            gate => {
                let extent = held.extent.span;
                held.restore(&self.seams);
                gate.filter(|_| !is_retired)
                    .inspect(|gate| gate.hold_large(record, extent));
            }
        }
    }

    /// Takes back what a gate has held.
    pub fn readmit_large(&self, local: &mut Local, record: &'static Large) {
        if let Some(held) = self.hold_idle(record) {
            self.wait(local, held);
        }
    }

    #[inline(never)]
    fn wait(&self, local: &mut Local, held: Held) {
        let kind = usize::from(held.extent.is_snug);
        self.begin_a_wait(held);
        let is_over = |idle: &Idle| {
            let len = idle.waiting[kind].len();
            len > WAITS[kind] || (kind == 0 && len > 1 && idle.waiting_bytes > MOST_WAITING_BYTES)
        };
        while self.end_a_wait(local, kind, is_over).is_some() {}
    }

    fn begin_a_wait(&self, held: Held) {
        let (record, kind) = (held.record, usize::from(held.extent.is_snug));
        let bytes = if held.extent.is_apart || held.extent.is_snug {
            0
        } else {
            held.extent.span.len
        };
        held.restore(&self.seams);
        let mut idle = self.idle();
        if idle.waiting[kind]
            .push_back((record, bytes), self.arena)
            .is_ok()
        {
            idle.waiting_bytes += bytes;
        }
    }

    /// `None` if the oldest extent of its kind is to wait on.
    fn end_a_wait(
        &self,
        local: &mut Local,
        kind: usize,
        is_over: impl Fn(&Idle) -> bool,
    ) -> Option<()> {
        let mut idle = Some(self.idle()).filter(|idle| is_over(idle))?;
        let (record, bytes) = idle.waiting[kind].pop_front()?;
        idle.waiting_bytes -= bytes;
        drop(idle);
        if let Some(mut held) = self.hold_verified(local, record) {
            if held.extent.span.len > LONGEST_KEPT {
                // SAFETY: the extent is held, and closed.
                unsafe { self.unmap_carved(&mut held) };
            }
            self.pool_extent(held);
        }
        Some(())
    }

    /// As `hold_idle`, and retires an extent that was left accessible and has been written to.
    fn hold_verified(&self, local: &mut Local, record: &'static Large) -> Option<Held> {
        let mut held = self.hold_idle(record)?;
        // SAFETY: the extent is held, and closed.
        let examine = || unsafe { held.extent.examine_closed(record.block()) };
        if apart(|| examine().map(|fault| self.record(local, fault))).is_none() {
            return Some(held);
        }
        held.word = held.word.with(State::Retired);
        held.restore(&self.seams);
        None
    }

    /// Keeps a closed extent for another block, or forgets it.
    pub(super) fn pool_extent(&self, held: Held) {
        let (
            record,
            Extent {
                span,
                partition,
                is_apart,
                ..
            },
        ) = (held.record, held.extent);
        if is_apart && partition == 0 {
            let mut regions = self.regions();
            if matches!(self.owner(span.start), Owner::Large(owner) if core::ptr::eq(owner, record))
            {
                // SAFETY: the span is the held record's.
                unsafe { regions.assign(span, Entry::NOBODY) };
            }
            drop(regions);
            return self.shelve_record(held);
        }
        held.restore(&self.seams);
        let mut idle = self.idle();
        let pool = idle
            .pools
            .entry(pool_key(partition, (span.len, is_apart)), self.arena);
        if let Some(room) = pool.and_then(|pool| pool.make_room(self.arena)) {
            room.put(record);
        }
    }

    /// One of the kept extents of `partition` of that length and layout, if there are enough.
    pub(super) fn draw_extent(
        &self,
        local: &mut Local,
        partition: u32,
        kind: (usize, bool),
    ) -> Option<Held> {
        let most = (1 << self.options.entropy).min(self.seams.rules.most_candidates[0]);
        let enough = match kind {
            (_, true) if partition == 0 => return None,
            (len, true) => (CANDIDATE_BYTES / len).clamp(1, most),
            (_, false) => 1,
        };
        let mut idle = self.idle();
        let pool =
            (idle.pools.get_mut(pool_key(partition, kind))).filter(|pool| pool.len() >= enough)?;
        let last = pool.len() - 1;
        pool.swap(local.random.below_wide(last + 1), last);
        let record = pool.pop()?;
        drop(idle);
        let held = self.hold_verified(local, record)?;
        if let Some(keeper) = self
            .seams
            .keeper
            .filter(|_| held.extent.partition != partition)
        {
            keeper.object(held.extent.span.start);
        }
        // One key stands for a range of lengths.
        if held.extent.span.len < kind.0 {
            self.pool_extent(held);
            return None;
        }
        Some(held)
    }

    /// Unmaps the pages that wait for another block, and the carved extents that have none.
    /// False if there were no such pages.
    #[inline(never)]
    pub(in crate::heap) fn give_up_idle_extents(&self, local: &mut Local) -> bool {
        let had_pages = self.drop_recycled_pages();
        while self
            .end_a_wait(local, 0, |idle| idle.waiting_bytes > 0)
            .is_some()
        {}
        while self.end_a_wait(local, 1, |_| true).is_some() {}
        let is_carved = |record: &&'static Large| self.is_in_region(record.block().start);
        let next = || {
            let mut idle = self.idle();
            let pool = idle
                .pools
                .iter_mut()
                .find(|pool| pool.last().is_some_and(is_carved));
            pool?.pop()
        };
        while let Some(record) = next() {
            if let Some(mut held) = self.hold_verified(local, record) {
                // SAFETY: the extent is held, and closed.
                unsafe { self.unmap_carved(&mut held) };
                let is_stuck = !held.extent.is_apart;
                self.pool_extent(held);
                if is_stuck {
                    break;
                }
            }
        }
        had_pages
    }
}
