//! Blocks that have pages of their own, each in an *extent* of address space.

#![allow(unsafe_code)]

mod edges;
mod extent;
mod idle;
mod place;
mod record;
mod recycler;
mod resize;

use core::ops::DerefMut;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use self::idle::Idle;
use self::place::{Plan, open_pages};
use self::record::Held;
pub(crate) use self::record::{Large, Phase};
use super::cache::Local;
use super::class::SizeClass;
use super::seams::{Sealed, Seams};
use super::slot::{Checks, Depth, bytes};
use super::space::{Cover, Table};
use super::{Block, Claim, Fault, Heap, Owner, Request};
use crate::sys::pages::{self, Access, Advice, Span};

/// A longer part of a region is worth a mapping, to unmap it when its block is freed.
const LONGEST_POOLED: usize = 1 << 20;

pub(super) struct LargeBlocks {
    /// Its lock also keeps records from being added or held.
    pub idle: Sealed<Idle>,
    pub records: Table<Large>,
    /// Changes in a forked child.
    pub forks: AtomicUsize,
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
    /// An extent with room to grow, whatever its size.
    Roomy,
    /// An extent, with the block right against one of its guards.
    Snug,
}

impl Purpose {
    /// For a block that moves from `old`. A long one that stayed snug would be copied each time.
    pub(super) fn after(self, old: Block, request: Request) -> Self {
        match self {
            Self::Ordinary if request.size > old.size => Self::Growth,
            Self::Snug if request.size.min(old.size) >= 64 << 10 => Self::Roomy,
            same => same,
        }
    }

    pub(super) fn needs_extent(self) -> bool {
        matches!(self, Self::Roomy | Self::Snug)
    }
}

fn checks(heap: &Heap) -> Checks<'_> {
    heap.checks(SizeClass::LARGEST)
}

impl LargeBlocks {
    pub fn new(seams: &Seams) -> Self {
        Self {
            idle: Sealed::new(Idle::default(), seams),
            records: Table::new(),
            forks: AtomicUsize::new(0),
            has_idle_mappings: AtomicBool::new(false),
            live_blocks: AtomicUsize::new(0),
            live_bytes: AtomicUsize::new(0),
        }
    }

    fn lock<'a>(&'a self, heap: &'a Heap) -> impl DerefMut<Target = Idle> {
        self.idle.lock(&heap.seams)
    }

    /// The number of live blocks, and their bytes.
    pub fn totals(&self) -> (usize, usize) {
        let blocks = self.live_blocks.load(Relaxed);
        (blocks, self.live_bytes.load(Relaxed))
    }

    fn count(&self, local: &mut Local, blocks: isize, size: usize) {
        self.live_blocks.fetch_add(blocks as usize, Relaxed);
        (self.live_bytes).fetch_add(size.wrapping_mul(blocks as usize), Relaxed);
        local.chores.calls += 1;
        local.has_news = true;
    }

    #[inline(never)]
    pub fn allocate(
        &self,
        heap: &Heap,
        local: &mut Local,
        request: Request,
        purpose: Purpose,
    ) -> Option<NonNull<u8>> {
        let plan = Plan::new(heap, local, request, purpose);
        let found = &mut self.take_ready(heap, &plan);
        self.find_extent(local, &plan, Access::ReadWrite, found);
        self.open(heap, local, &plan, found)
    }

    /// Takes the extent that was `found`, and hands out the block of `plan` in it.
    #[inline(never)]
    fn open(
        &self,
        heap: &Heap,
        local: &mut Local,
        plan: &Plan,
        found: &mut Option<Held>,
    ) -> Option<NonNull<u8>> {
        let (mut held, request) = (found.take()?, plan.request);
        let (block, extent) = (plan.block_in(&held.extent), &mut held.extent);
        (extent.is_snug, extent.is_zeroed) = (plan.is_snug, request.zeroed);
        extent.is_aligned = request.align() >= heap.page;
        extent.forks = self.forks.load(Relaxed);
        // SAFETY: the extent is held, and had no block.
        unsafe {
            if (extent.open(open_pages(block, plan.is_snug, heap.page))).is_none() {
                self.abandon(heap, held);
                return None;
            }
            if request.zeroed && extent.is_dirty {
                bytes::wipe_used_pages(block.span());
            }
            heap.guards.count_guards(2, extent.cover != Cover::None);
            self.hand_out(heap, local, held, block.start, request)
        }
    }

    /// # Safety
    /// The extent is fit to be armed for the block of `request` at `start`.
    #[inline(always)]
    unsafe fn hand_out(
        &self,
        heap: &Heap,
        local: &mut Local,
        mut held: Held,
        start: usize,
        request: Request,
    ) -> Option<NonNull<u8>> {
        let size = request.size;
        held.record.set_block(Block { start, size });
        held.phase = Phase::Live(request.family);
        self.count(local, 1, size);
        // SAFETY: the caller's promise.
        unsafe { held.arm(heap) };
        held.publish(&heap.seams);
        NonNull::new(start as *mut u8)
    }

    /// Takes the block at `address` from the program, if it is in use and as claimed. Otherwise
    /// records why not.
    #[inline(never)]
    fn take(
        &self,
        heap: &Heap,
        local: &mut Local,
        record: &'static Large,
        (address, claim): (usize, Claim),
    ) -> Option<Held> {
        let _lock = self.lock(heap);
        let (phase, block) = (record.phase(), record.block());
        let is_of_family = match phase {
            Phase::Live(family) if block.start == address => family == claim.family,
            Phase::Damaged if block.start == address => true,
            _ => {
                let has_block = !matches!(phase, Phase::Unused | Phase::Ready);
                heap.refuse(local, has_block.then_some(block), address);
                return None;
            }
        };
        if let Some(fault) = claim.objection(block, is_of_family, heap.options.strict_delete) {
            heap.record(local, fault);
            return None;
        }
        // SAFETY: the lock is held, and the block is in use.
        Some(unsafe { record.hold(&heap.seams) })
    }

    /// # Safety
    /// If the address is a live block, the caller gives it up.
    #[inline(never)]
    pub unsafe fn free(
        &self,
        heap: &Heap,
        local: &mut Local,
        record: &'static Large,
        claimed: (usize, Claim),
    ) {
        if let Some(mut held) = self.take(heap, local, record, claimed) {
            held.check(heap, local, held.extent.forks != self.forks.load(Relaxed));
            // SAFETY: the caller's promise.
            unsafe { self.end(heap, local, held) };
        }
    }

    /// # Safety
    /// The block has been given up.
    #[inline(always)]
    unsafe fn end(&self, heap: &Heap, local: &mut Local, mut held: Held) {
        self.count(local, -1, held.record.block().size);
        held.phase = match held.phase {
            Phase::Damaged => Phase::Retired,
            _ => Phase::Freed,
        };
        let (extent, are_ample) = (&held.extent, heap.guards.mappings_are_ample());
        let is_better_unmapped =
            extent.has_own_mapping() || are_ample || extent.span.len > LONGEST_POOLED;
        let stays = (extent.is_pinned || !is_better_unmapped) && held.phase == Phase::Freed;
        // SAFETY: the caller's promise.
        unsafe {
            if Self::is_recyclable(&held) && self.recycle(heap, local, &mut held).is_some() {
                self.evict(heap, false);
            }
            let is_ended = match stays {
                true => held.extent.close(heap).or_else(|| held.unmap(heap)),
                false => held.unmap(heap).or_else(|| held.extent.close(heap)),
            };
            if is_ended.is_none() {
                let _ = pages::advise(held.extent.open, Advice::Discard);
                held.phase = Phase::Retired;
            }
        }
        self.quarantine(heap, held);
        if are_ample
            && self.has_idle_mappings.load(Relaxed)
            && !heap.shared.keeps_pages.load(Relaxed)
        {
            self.unmap_idle(heap, local);
        }
    }

    /// Unmaps all that holds no block. False if there was nothing.
    pub fn trim(&self, heap: &Heap, local: &mut Local) -> bool {
        self.evict(heap, true) | self.unmap_idle(heap, local)
    }

    /// The damage around a live block, or in a freed one. It is reported once.
    #[inline(never)]
    pub fn inspect(&self, heap: &Heap, record: &Large, depth: Depth) -> Option<Fault> {
        let next = |phase| match phase {
            Phase::Live(_) => Some(Phase::Damaged),
            Phase::Freed if depth >= Depth::Unused => Some(Phase::Retired),
            _ => None,
        };
        let _lock = next(record.phase()).map(|_| self.lock(heap))?;
        let next = next(record.phase())?;
        // SAFETY: the lock is held, and the record is not busy.
        let mut fault = unsafe {
            match record.extent() {
                extent if next == Phase::Retired => idle::examine_freed(record, &extent),
                // The program may have taken the canary's page away.
                extent if extent.is_aligned || extent.forks != self.forks.load(Relaxed) => None,
                extent => checks(heap).examine_room(record.block(), extent.room(heap.page)),
            }
        }?;
        record.phase.store(next);
        fault.found_in_passing = true;
        Some(fault)
    }
}

/// What the modes and the fault handler use.
impl Heap {
    pub fn large_records(&self) -> &'static Table<Large> {
        &self.shared.large.records
    }

    /// Takes back what a gate has held.
    pub fn readmit_large(&self, record: &'static Large) {
        self.shared.large.wait(self, record);
    }

    /// Lets a trapped access go on, to a page of zeroes in an extent that is never used again.
    /// `None` outside every extent.
    pub fn tolerate_trap(&self, address: usize) -> Option<()> {
        let _lock = self.shared.large.lock(self);
        let Owner::Large(record) = self.owner(address) else {
            return None;
        };
        let (phase, page) = (
            record.phase(),
            Span::between(address, address + 1).outer_pages(self.page),
        );
        let is_same =
            matches!(self.owner(address), Owner::Large(now) if core::ptr::eq(now, record));
        let next = match phase {
            _ if !is_same => return Some(()),
            Phase::Freed | Phase::Retired => Phase::Retired,
            _ if phase.is_in_use() && !record.block().pages(self.page).contains(address) => {
                Phase::Damaged
            }
            // The extent has changed hands. The access will be tried again.
            _ => return Some(()),
        };
        record.phase.store(next);
        // SAFETY: the lock keeps the extent as it is, and the page holds no part of a live block.
        unsafe { pages::replace(page, Access::ReadWrite) }.ok()
    }
}
