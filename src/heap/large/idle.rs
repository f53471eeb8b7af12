//! Extents that have no block: in quarantine, and then forgotten or pooled for another.
//!
//! An extent is pooled if it is still mapped, or if its addresses belong to a partition.

use core::hash::{Hash, Hasher};
use core::sync::atomic::Ordering::{AcqRel, Relaxed, Release};

use super::LargeBlocks;
use super::extent::Extent;
use super::record::{Held, Large, Phase};
use super::recycler::Recycler;
use crate::heap::cache::Local;
use crate::heap::slot::Checks;
use crate::heap::space::{Cover, Directory, Entry, Ring, Stack};
use crate::heap::{Fault, Heap};
use crate::sys::pages;

/// How many later frees an ordinary extent waits for, a snug one, and one that keeps its pages.
const WAITS: [usize; 3] = [256, 8192, 1];
/// A partition's extents of one length are drawn from enough to fill this, if `entropy` asks.
const CANDIDATE_BYTES: usize = 2 << 30;

/// What a pool's extents share: their partition and length, and whether they are mapped.
type Kind = (u32, usize, bool);

#[derive(Default)]
pub(in crate::heap) struct Idle {
    waiting: [Ring<&'static Large>; 3],
    pools: Directory<Stack<&'static Large>>,
    /// Records that have no extent.
    spare: Stack<&'static Large>,
    pub(super) recycler: Recycler,
}

/// Each record has a seal of its own, so a list that is altered can name no live one.
impl Hash for Idle {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.waiting.each_ref().map(Ring::len), &self.recycler).hash(hasher);
    }
}

impl Idle {
    /// Holds a record that has been taken off a list. `None` if it has been retired.
    pub(super) fn hold(
        &mut self,
        heap: &Heap,
        record: &'static Large,
        ready: bool,
    ) -> Option<Held> {
        match (record.phase(), ready) {
            // SAFETY: to have `self` is to have the lock.
            (Phase::Ready, true) | (Phase::Unused | Phase::Freed, false) => unsafe {
                Some(record.hold(&heap.seams))
            },
            (Phase::Retired, _) => None,
            _ => heap.seams.auditor?.object(record.block().start),
        }
    }
}

fn pool_key((partition, len, is_mapped): Kind) -> u32 {
    let length = 4 * (len.ilog2() - 16) + (len >> (len.ilog2() - 2)) as u32 % 4;
    (partition << 8) | (length << 1) | u32::from(is_mapped)
}

/// Detects a write to a freed block whose pages could not be covered.
///
/// # Safety
/// `extent` is that of `record`, has no block, and stays as it is.
pub(super) unsafe fn examine_freed(record: &Large, extent: &Extent) -> Option<Fault> {
    let span = Some(extent.mapped).filter(|it| it.len > 0 && extent.cover == Cover::None)?;
    pages::populate_for_reading(span);
    // SAFETY: with no cover, the pages are accessible.
    unsafe { Checks::examine_zeroes(span, record.block()) }
}

impl Held {
    /// # Safety
    /// The extent has no block.
    pub unsafe fn unmap(&mut self, heap: &Heap) -> Option<()> {
        // SAFETY: the caller's promise.
        unsafe { (self.extent).unmap(Entry::new(self.record, Entry::LARGE), heap) }
    }

    /// Retires an idle extent that has been written to.
    #[inline(never)]
    fn verified(mut self, heap: &Heap, local: &mut Local) -> Option<Self> {
        // SAFETY: the extent is held.
        let Some(fault) = (unsafe { examine_freed(self.record, &self.extent) }) else {
            return Some(self);
        };
        heap.record(local, fault);
        self.phase = Phase::Retired;
        self.publish(&heap.seams);
        None
    }
}

impl LargeBlocks {
    #[inline(never)]
    pub(super) fn spare_record(&self, heap: &Heap) -> Option<Held> {
        let mut idle = self.lock(heap);
        if let Some(record) = idle.spare.pop() {
            return idle.hold(heap, record, false);
        }
        // SAFETY: records are added only under the lock.
        let index = unsafe { self.records.push_shared(Large::default(), heap.arena) }?;
        let record = heap.large_records().get(index)?;
        Some(Held {
            record,
            phase: record.phase.swap(Phase::Busy),
            extent: Extent::default(),
        })
    }

    /// Takes the extent of a block that has just been freed.
    #[inline(never)]
    pub(super) fn quarantine(&self, heap: &Heap, held: Held) {
        let (span, phase) = (held.extent.span, held.phase);
        let record = held.publish(&heap.seams);
        if record.mapped().len > 0 {
            self.has_idle_mappings.store(true, Release);
        }
        match heap.seams.gate {
            _ if phase == Phase::Retired => {}
            Some(gate) => gate.hold_large(record, span),
            None => self.wait(heap, record),
        }
    }

    /// Starts the wait of a freed block's extent, and ends that of the oldest.
    pub(super) fn wait(&self, heap: &Heap, record: &'static Large) {
        let mut idle = self.lock(heap);
        let oldest = idle.hold(heap, record, false).and_then(|held| {
            let keeps_pages = held.extent.is_pinned && held.extent.mapped.len > 0;
            let kind = usize::from(held.extent.is_snug).max(2 * usize::from(keeps_pages));
            let queue = &mut idle.waiting[kind];
            queue.push_back(held.publish(&heap.seams), heap.arena).ok();
            let oldest = (queue.len() > WAITS[kind]).then(|| queue.pop_front())??;
            idle.hold(heap, oldest, false)
        });
        drop(idle);
        oldest.into_iter().for_each(|held| self.pool(heap, held));
    }

    /// Keeps an idle extent for another block, or forgets it.
    #[inline(never)]
    pub(super) fn pool(&self, heap: &Heap, mut held: Held) {
        let extent = &mut held.extent;
        let kind = (extent.partition, extent.span.len, extent.mapped.len > 0);
        let is_forgotten = matches!(kind, (0, _, false));
        if is_forgotten {
            // SAFETY: the span is the held record's.
            unsafe { heap.regions().assign(extent.span, Entry::NOBODY) };
            (*extent, held.phase) = Default::default();
        }
        let (record, mut idle) = (held.publish(&heap.seams), self.lock(heap));
        self.has_idle_mappings.fetch_or(kind.2, Release);
        let list = match is_forgotten {
            true => Some(&mut idle.spare),
            false => idle.pools.entry(pool_key(kind), heap.arena),
        };
        if let Some(room) = list.and_then(|list| list.make_room(heap.arena)) {
            room.put(record);
        }
    }

    /// Gives up an extent that got no block after all.
    pub(super) fn abandon(&self, heap: &Heap, mut held: Held) {
        held.phase = Phase::Unused;
        // SAFETY: it has no block.
        match unsafe { held.unmap(heap) } {
            Some(()) => self.pool(heap, held),
            None => {
                held.publish(&heap.seams);
                self.has_idle_mappings.store(true, Release);
            }
        }
    }

    /// One of the pooled extents of `kind`, if there are enough to choose from.
    #[inline(never)]
    pub(super) fn draw(&self, heap: &Heap, local: &mut Local, kind: Kind) -> Option<Held> {
        let most = (1 << heap.options.entropy).min(heap.seams.rules.most_candidates[0]);
        let enough = match kind {
            (_, _, true) => 1,
            (0, ..) => return None,
            (_, len, _) => (CANDIDATE_BYTES / len).clamp(1, most),
        };
        let mut idle = self.lock(heap);
        let pool = (idle.pools.get_mut(pool_key(kind))).filter(|pool| pool.len() >= enough)?;
        let last = pool.len() - 1;
        pool.swap(local.random.below_wide(last + 1), last);
        let record = pool.pop()?;
        let held = idle.hold(heap, record, false)?;
        drop(idle);
        if held.extent.partition != kind.0 {
            heap.seams.auditor?.object(held.extent.span.start);
        }
        held.verified(heap, local)
    }

    /// Unmaps the extents that have no block, on whichever list they are. False if there were none.
    #[inline(never)]
    pub(super) fn unmap_idle(&self, heap: &Heap, local: &mut Local) -> bool {
        let is_idle = |it: &Large| matches!(it.phase(), Phase::Unused | Phase::Freed);
        let (had_any, mut any) = (self.has_idle_mappings.swap(false, AcqRel), false);
        for record in heap.large_records().iter().take_while(|_| had_any) {
            let idle = (record.mapped().len > 0 && is_idle(record)).then(|| self.lock(heap));
            // SAFETY: the lock is kept, so that nobody who takes the record off a list finds it busy.
            let held =
                (idle.is_some() && is_idle(record)).then(|| unsafe { record.hold(&heap.seams) });
            if let Some(mut held) = held.and_then(|held| held.verified(heap, local)) {
                // SAFETY: it has no block.
                let is_unmapped = unsafe { held.unmap(heap) }.is_some();
                self.has_idle_mappings.fetch_or(!is_unmapped, Relaxed);
                any |= is_unmapped;
                held.publish(&heap.seams);
            }
        }
        any
    }
}
