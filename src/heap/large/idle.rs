//! Extents that have no block: in quarantine, and then forgotten or pooled for another.
//!
//! An extent is pooled if it is still mapped, or if its addresses belong to a partition.

use core::sync::atomic::Ordering::Relaxed;

use super::extent::Extent;
use super::record::{Held, Large, Phase};
use crate::heap::allowance::Allowance;
use crate::heap::cache::Local;
use crate::heap::slot::Checks;
use crate::heap::space::{Cover, Directory, Entry, Ring, Stack};
use crate::heap::{Fault, Heap};
use crate::sys::{Guard, pages};

/// How many later frees an ordinary extent waits for, a snug one, and one that keeps its pages.
const WAITS: [usize; 3] = [256, 8192, 1];

/// The lists need no seal. Each record has its own, so a list that is altered can name no live one.
#[derive(Default)]
pub(in crate::heap) struct Idle {
    waiting: [Ring<&'static Large>; 3],
    pools: Directory<Stack<&'static Large>>,
    /// The record that `unmap_some` looked at last.
    last_seen: usize,
    /// Extents with recycled pages, newest first, and how many bytes of them to keep.
    pub(super) ready: [Option<&'static Large>; 32],
    pub(super) allowance: Allowance<{ 64 << 20 }>,
}

impl Idle {
    pub(super) fn lock(heap: &Heap) -> Guard<'_, Self> {
        heap.shared.large.idle.lock()
    }

    /// Holds a record that has been taken off a list. `None` if it has been retired.
    pub(super) fn hold<'a>(&mut self, heap: &'a Heap, record: &'static Large) -> Option<Held<'a>> {
        match record.phase() {
            // SAFETY: to have `self` is to have the lock.
            Phase::Unused | Phase::Freed => Some(unsafe { record.hold(heap) }),
            Phase::Retired => None,
            _ => heap.seams.auditor?.object(record.block().start),
        }
    }
}

/// The pool of records that have no extent.
pub(super) const SPARE: u32 = 0;

/// A pool's extents share their partition and length, and are all mapped or all not.
pub(super) fn pool_key(partition: u32, len: usize, is_mapped: bool) -> u32 {
    if partition == 0 && !is_mapped {
        return SPARE;
    }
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

/// For an extent that has no block.
impl Held<'_> {
    /// False if that would split a region, and no mapping can be spared.
    pub fn can_unmap(&self) -> bool {
        self.mapped.len == 0 || self.has_own_mapping() || self.heap.regions().can_unmap(self.span)
    }

    /// The addresses stay with the record.
    ///
    /// # Safety
    /// The extent has no block.
    pub unsafe fn unmap(&mut self) {
        // SAFETY: the caller's promise. The entry says what its record is.
        unsafe {
            if self.mapped.len > 0 && self.has_own_mapping() {
                pages::unmap(self.mapped);
                self.heap.guards.count_mappings(-isize::from(self.mappings));
            } else if self.mapped.len > 0 {
                let owner = Entry::new(self.record, Entry::LARGE);
                self.heap.regions().unmap(self.span, owner);
            }
        }
        self.mapped.len = 0;
    }

    /// Retires the extent if it has been written to.
    fn verified(mut self, local: &mut Local) -> Option<Self> {
        // SAFETY: the extent is held.
        let Some(fault) = (unsafe { examine_freed(self.record, &self) }) else {
            return Some(self);
        };
        self.heap.record(local, fault);
        self.phase = Phase::Retired;
        self.publish();
        None
    }

    /// Keeps the extent for another block, or forgets it.
    ///
    /// # Safety
    /// It has none.
    pub unsafe fn pool(mut self) {
        let heap = self.heap;
        let key = pool_key(self.partition, self.span.len, self.mapped.len > 0);
        if key == SPARE {
            // SAFETY: the span is the held record's.
            unsafe { heap.regions().assign(self.span, Entry::NOBODY) };
            (*self, self.phase) = Default::default();
        }
        let (record, mut idle) = (self.publish(), Idle::lock(heap));
        let list = idle.pools.entry(key, heap.arena);
        if let Some(room) = list.and_then(|list| list.make_room(heap.arena)) {
            room.put(record);
        }
    }

    /// Gives up an extent that got no block after all.
    ///
    /// # Safety
    /// It has none.
    pub unsafe fn abandon(mut self) {
        self.phase = Phase::Unused;
        // SAFETY: the caller's promise.
        unsafe {
            self.unmap();
            self.pool();
        }
    }
}

#[inline(never)]
pub(super) fn new_record(heap: &Heap) -> Option<Held<'_>> {
    let (_lock, records) = (Idle::lock(heap), heap.large_records());
    // SAFETY: records are added only under the lock.
    let index = unsafe { records.push_shared(Large::default(), heap.arena) }?;
    // SAFETY: the record is new.
    Some(unsafe { Held::new(heap, records.get(index)?) })
}

/// Starts the wait of a freed block's extent, and ends that of the oldest.
///
/// # Safety
/// The record is freed, and on no list.
pub(super) unsafe fn wait(heap: &Heap, record: &'static Large) {
    let mut idle = Idle::lock(heap);
    // SAFETY: the lock is held, and others hold a record that is on no list only under it.
    let extent = unsafe { record.extent() };
    let keeps_pages = extent.is_pinned && extent.mapped.len > 0;
    let kind = usize::from(extent.is_snug).max(2 * usize::from(keeps_pages));
    let queue = &mut idle.waiting[kind];
    queue.push_back(record, heap.arena).ok();
    let oldest = (queue.len() > WAITS[kind]).then(|| queue.pop_front());
    let oldest = oldest.flatten().and_then(|it| idle.hold(heap, it));
    drop(idle);
    // SAFETY: only freed records wait.
    oldest.into_iter().for_each(|held| unsafe { held.pool() });
}

/// One of the extents of the pool `key`, if there are at `least` that many to choose from.
#[inline(never)]
pub(super) fn draw<'a>(
    heap: &'a Heap,
    local: &mut Local,
    key: u32,
    least: usize,
) -> Option<Held<'a>> {
    let mut idle = Idle::lock(heap);
    let pool = (idle.pools.get_mut(key)).filter(|pool| pool.len() >= least)?;
    let last = pool.len() - 1;
    pool.swap(local.random.below_wide(last + 1), last);
    let record = pool.pop()?;
    let held = idle.hold(heap, record)?;
    drop(idle);
    if held.partition != key >> 8 {
        heap.seams.auditor?.object(held.span.start);
    }
    held.verified(local)
}

/// Looks at the next `count` records, and unmaps the extents that have no block, on whichever list
/// they are. False if it unmapped none.
#[inline(never)]
pub(super) fn unmap_some(heap: &Heap, local: &mut Local, count: usize) -> bool {
    if !heap.shared.large.has_idle_mappings.load(Relaxed) {
        return false;
    }
    // The lock is kept, so that nobody who takes a record off a list finds it busy.
    let (mut idle, records, mut any) = (Idle::lock(heap), heap.large_records(), false);
    for _ in 0..count {
        idle.last_seen = (idle.last_seen + 1) % records.len();
        if let Some(record) = records.get(idle.last_seen)
            && record.mapped().len > 0
            && record.phase() == Phase::Freed
            && let Some(held) = idle.hold(heap, record)
        {
            if !held.can_unmap() {
                held.publish();
            } else if let Some(mut held) = held.verified(local) {
                // SAFETY: its block has been freed.
                unsafe { held.unmap() };
                held.publish();
                any = true;
            }
        }
    }
    any
}
