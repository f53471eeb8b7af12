//! Blocks that have pages of their own, each in an *extent* of address space.

#![allow(unsafe_code)]

mod edges;
mod extent;
mod idle;
mod place;
mod record;
mod recycler;
mod resize;

use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use self::idle::Idle;
use self::place::{Plan, open_pages};
use self::record::Held;
pub(crate) use self::record::{Large, Phase};
pub(super) use self::resize::resize;
use super::cache::Local;
use super::class::{MAX_SMALL, SizeClass};
use super::slot::{Checks, Depth, bytes};
use super::space::{Cover, Table};
use super::{Block, Expected, Fault, Heap, Owner, Passage, Request};
use crate::sys::Lock;
use crate::sys::pages::{self, Access, Span};

/// An extent that could not be unmapped when its block was freed is found again by later frees, each
/// of which looks at this many records.
const RECORDS_FOR_A_FREE: usize = 16;

#[derive(Default)]
pub(super) struct LargeBlocks {
    /// Its lock also keeps records from being added or held.
    pub idle: Lock<Idle>,
    records: Table<Large>,
    /// Changes in a forked child.
    pub forks: AtomicUsize,
    /// Whether an extent has ever stayed mapped after its block was freed.
    has_idle_mappings: AtomicBool,
    live_blocks: AtomicUsize,
    live_bytes: AtomicUsize,
}

/// What kind of place a block is to get.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A slot, unless it is too large for one.
    Ordinary,
    /// The same, but an extent has room for it to grow again.
    Growth,
    /// An extent, with the block right against one of its guards.
    Snug,
    /// None but the one that it has: a resize that would move it fails.
    #[allow(dead_code, reason = "only a mode of another processor asks")]
    Unmoved,
}

impl Purpose {
    /// For a block that moves from `old`. A large one that stayed snug would be copied each time.
    pub(super) fn after(self, old: Block, request: Request) -> Self {
        match self {
            Self::Ordinary if request.size > old.size => Self::Growth,
            Self::Snug if request.size.min(old.size) > MAX_SMALL => Self::Growth,
            same => same,
        }
    }
}

fn checks(heap: &Heap) -> Checks<'_> {
    heap.checks(SizeClass::LARGEST)
}

impl LargeBlocks {
    /// The number of live blocks, and their bytes.
    pub fn totals(&self) -> (usize, usize) {
        let blocks = self.live_blocks.load(Relaxed);
        (blocks, self.live_bytes.load(Relaxed))
    }

    fn forks(&self) -> usize {
        self.forks.load(Relaxed)
    }
}

#[inline(never)]
pub(super) fn allocate(
    heap: &Heap,
    local: &mut Local,
    request: Request,
    purpose: Purpose,
) -> Option<NonNull<u8>> {
    let plan = Plan::new(heap, local, request, purpose);
    let mut held = recycler::take(&plan).or_else(|| plan.find_extent(local))?;
    let block = plan.block_in(&held);
    (held.is_snug, held.is_zeroed) = (plan.is_snug, request.zeroed);
    (held.is_aligned, held.forks) = (request.align() >= heap.page, heap.shared.large.forks());
    // SAFETY: the extent is held, and had no block.
    unsafe {
        if (held.open(open_pages(block, plan.is_snug, heap.page))).is_none() {
            held.abandon();
            return None;
        }
        if request.zeroed && held.is_dirty {
            bytes::wipe_used_pages(block.span());
        }
        heap.guards.count_guards(2, held.cover != Cover::None);
        held.hand_out(local, block.start, request)
    }
}

/// Takes the block at `address` from the program, if it is in use and as expected. Otherwise
/// records why not.
fn take<'a>(
    heap: &'a Heap,
    local: &mut Local,
    record: &'static Large,
    (address, expected): (usize, Expected),
) -> Option<Held<'a>> {
    let _lock = Idle::lock(heap);
    let (phase, block) = (record.phase(), record.block());
    if !phase.is_in_use() || block.start != address {
        heap.refuse(local, (phase != Phase::Unused).then_some(block), address);
        return None;
    }
    let is_of_family = phase == Phase::Live(expected.family) || phase == Phase::Damaged;
    if let Some(fault) = expected.objection(block, is_of_family, heap.options.strict_delete) {
        heap.record(local, fault);
        return None;
    }
    // SAFETY: the lock is held, and the block is in use.
    Some(unsafe { record.hold(heap) })
}

/// # Safety
/// If the address is a live block, the caller gives it up.
#[inline(never)]
pub(super) unsafe fn free(
    heap: &Heap,
    local: &mut Local,
    record: &'static Large,
    given: (usize, Expected),
) {
    if let Some(mut held) = take(heap, local, record, given) {
        held.check(local);
        // SAFETY: the caller's promise.
        unsafe { held.end(local) };
    }
}

/// Unmaps all that holds no block. False if there was nothing.
pub(super) fn trim(heap: &Heap, local: &mut Local) -> bool {
    recycler::evict(heap, None) | idle::unmap_some(heap, local, heap.large_records().len())
}

/// The damage around a live block, or in a freed one. It is reported once.
#[inline(never)]
pub(super) fn inspect(heap: &Heap, record: &Large, depth: Depth) -> Option<Fault> {
    let next = |phase| match phase {
        Phase::Live(_) => Some(Phase::Damaged),
        Phase::Freed if depth >= Depth::Unused => Some(Phase::Retired),
        _ => None,
    };
    let _lock = next(record.phase()).map(|_| Idle::lock(heap))?;
    let next = next(record.phase())?;
    // SAFETY: the lock is held, and the record is not busy.
    let mut fault = unsafe {
        match record.extent() {
            extent if next == Phase::Retired => idle::examine_freed(record, extent),
            // The program may have taken the canary's page away.
            extent if extent.is_aligned || extent.forks != heap.shared.large.forks() => None,
            extent
                if ![extent.open.start, record.block().end() - 1]
                    .into_iter()
                    .all(pages::is_readable) =>
            {
                None
            }
            extent => checks(heap).examine_room(record.block(), extent.room(heap.page)),
        }
    }?;
    record.phase.store(next);
    fault.found_in_passing = true;
    Some(fault)
}

impl Held<'_> {
    /// Notes that the block goes to the program, or has come back. An auditor knows it by its record,
    /// since records lie close together and blocks lie anywhere.
    fn count(&self, local: &mut Local, passage: Passage) {
        let (heap, size) = (self.heap, self.record.block().size);
        let sign = if passage == Passage::Out { 1 } else { -1_isize } as usize;
        heap.shared.large.live_blocks.fetch_add(sign, Relaxed);
        (heap.shared.large.live_bytes).fetch_add(size.wrapping_mul(sign), Relaxed);
        if let Some(auditor) = heap.seams.auditor {
            let name = ptr::from_ref(self.record).addr();
            auditor.audit(heap, SizeClass::LARGEST, passage, &[name]);
        }
        local.chores.calls += 1;
        local.has_news = true;
    }

    /// # Safety
    /// The extent is fit to be armed for the block of `request` at `start`.
    unsafe fn hand_out(
        mut self,
        local: &mut Local,
        start: usize,
        request: Request,
    ) -> Option<NonNull<u8>> {
        let size = request.size;
        self.set_block(Block { start, size });
        self.phase = Phase::Live(request.family);
        self.count(local, Passage::Out);
        // SAFETY: the caller's promise.
        unsafe { self.arm() };
        self.publish();
        NonNull::new(start as *mut u8)
    }

    /// Recycles the pages, keeps them or unmaps them, and puts the extent in quarantine.
    ///
    /// # Safety
    /// The block has been given up.
    unsafe fn end(mut self, local: &mut Local) {
        let (heap, span, is_sound) = (self.heap, self.span, self.phase != Phase::Damaged);
        self.count(local, Passage::Back);
        self.phase = Phase::Freed;
        // SAFETY: the caller's promise.
        unsafe {
            is_sound.then(|| self.recycle(local));
            let stays = (self.is_pinned && is_sound) || !self.can_unmap();
            if !stays || self.close(heap).is_none() {
                self.unmap();
            } else if is_sound {
                heap.shared.large.has_idle_mappings.store(true, Relaxed);
            } else {
                self.phase = Phase::Retired;
            }
        }
        match heap.seams.gate {
            Some(gate) => gate.hold_large(self.publish(), span),
            // SAFETY: the block has just been freed.
            None => unsafe { idle::wait(heap, self.publish()) },
        }
        if !heap.shared.keeps_pages.load(Relaxed) {
            idle::unmap_some(heap, local, RECORDS_FOR_A_FREE);
        }
    }
}

/// What the modes and the fault handler use.
impl Heap {
    pub fn large_records(&self) -> &'static Table<Large> {
        &self.shared.large.records
    }

    /// Takes back what a gate has held.
    ///
    /// # Safety
    /// The gate was given `record`, and passes it back once.
    pub unsafe fn readmit_large(&self, record: &'static Large) {
        // SAFETY: a gate is given only freed records.
        unsafe { idle::wait(self, record) };
    }

    /// Lets a trapped access go on, to a page of zeroes that no block ever gets. `None` outside every
    /// extent.
    ///
    /// # Safety
    /// `explain_trap` has found that `address` is the heap's.
    pub unsafe fn tolerate_trap(&self, address: usize) -> Option<()> {
        let _lock = Idle::lock(self);
        let Owner::Large(record) = self.owner(address) else {
            return None;
        };
        let is_outside = !record.block().pages(self.page).contains(address);
        record.phase.store(match record.phase() {
            Phase::Freed | Phase::Retired => Phase::Retired,
            Phase::Live(_) | Phase::Damaged if is_outside => Phase::Damaged,
            // The extent has changed hands. The access will be tried again.
            _ => return Some(()),
        });
        let page = Span::between(address, address + 1).outer_pages(self.page);
        // SAFETY: the lock keeps the extent as it is, and the page holds no part of a live block.
        unsafe { pages::replace(page, Access::ReadWrite) }.ok()
    }
}
