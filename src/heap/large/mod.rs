//! Blocks that have pages of their own, in an *extent* of address space.
//!
//! ```text
//! extent:  | guard, random gap | offset  block  canary | room to grow, guard |
//!                              |<------ open --------->|
//! ```

#![allow(unsafe_code)]

mod extent;
mod idle;
mod place;
mod record;
mod recycler;
mod resize;

use core::ptr::NonNull;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use self::extent::Extent;
use self::idle::Idle;
use self::record::Held;
pub(crate) use self::record::Large;
use self::recycler::Recycler;
use super::cache::{Cache, Local};
use super::class::SizeClass;
use super::seams::{Sealed, Seams};
use super::slot::{Checks, Depth, State, Word, bytes};
use super::space::Table;
use super::{Block, Claim, Fault, Heap, Owner, Request};
use crate::settings::Wipe;
use crate::sys::apart;
use crate::sys::pages::{self, Access, Span, round_down};

pub(super) struct LargeBlocks {
    pub idle: Sealed<Idle>,
    pub recycler: Sealed<Recycler>,
    /// Added to under the lock of `idle`.
    pub records: Table<Large>,
    /// Changes in a forked child.
    pub forks: AtomicUsize,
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

impl LargeBlocks {
    pub fn new(seams: &Seams) -> Self {
        Self {
            idle: Sealed::new(Idle::default(), seams),
            recycler: Sealed::new(Recycler::default(), seams),
            records: Table::new(),
            forks: AtomicUsize::new(0),
            live_blocks: AtomicUsize::new(0),
            live_bytes: AtomicUsize::new(0),
        }
    }

    /// The number of live blocks, and their bytes.
    pub fn totals(&self) -> (usize, usize) {
        (
            self.live_blocks.load(Relaxed),
            self.live_bytes.load(Relaxed),
        )
    }

    fn count(&self, local: &mut Local, blocks: isize, bytes: isize) {
        self.live_blocks.fetch_add(blocks as usize, Relaxed);
        self.live_bytes.fetch_add(bytes as usize, Relaxed);
        local.has_news = true;
    }
}

impl Heap {
    pub fn large_records(&self) -> &'static Table<Large> {
        &self.shared.large.records
    }

    fn large_checks(&self) -> Checks<'_> {
        self.checks(SizeClass::LARGEST)
    }

    #[inline(never)]
    pub(super) fn allocate_large(
        &self,
        cache: &mut Cache,
        request: Request,
        purpose: Purpose,
    ) -> Option<NonNull<u8>> {
        cache.local.chores.calls += 1;
        let run = self.take_recycled(request, purpose);
        let access = if run.is_some() {
            Access::None
        } else {
            Access::ReadWrite
        };
        let opened = &mut self.open_extent(&mut cache.local, request, purpose, None, access);
        // SAFETY: the run is ours, and so are the extent's open pages.
        apart(|| unsafe {
            let mut held = opened.take();
            if let Some(run) = run {
                held = self.fill_from(&mut cache.local, held, run, request);
            }
            Some(self.hand_out_large(&mut cache.local, held?, request))
        })
    }

    /// # Safety
    /// The block of `held` is in its open pages, which are zero outside it.
    unsafe fn hand_out_large(
        &self,
        local: &mut Local,
        mut held: Held,
        request: Request,
    ) -> NonNull<u8> {
        let block = held.record.block();
        held.word = Word::new(State::Live(request.family), 0, 0);
        self.shared.large.count(local, 1, block.size as isize);
        // SAFETY: the room is accessible, and does not lie at zero.
        unsafe {
            self.large_checks()
                .arm_within(block, held.extent.room(self.page));
            held.restore(&self.seams);
            NonNull::new_unchecked(block.start as *mut u8)
        }
    }

    /// Takes the block at `address` from the program, and checks the rest of its pages.
    #[inline(never)]
    fn take_large(
        &self,
        local: &mut Local,
        record: &'static Large,
        address: usize,
        claim: Claim,
    ) -> Option<Held> {
        let mut held = loop {
            let word = self.claim(local, &record.word, |_| record.block(), address, claim)?;
            // SAFETY: this thread has made the record `Busy`.
            let held = unsafe { Held::new(record, word, &self.seams) };
            // Records are reused, so this may be a later block in the same state.
            match record.block().start == address {
                true => break held,
                false => held.restore(&self.seams),
            }
        };
        let room = held.extent.room(self.page);
        // SAFETY: the pages are ours now. A program may have protected those of an aligned block.
        let fault = unsafe {
            if self.may_be_protected(record.block())
                && pages::protect(held.extent.open, Access::ReadWrite).is_err()
            {
                return Some(held);
            }
            // Advice is rounded up over the canary, and may have wiped the block's last page.
            let last_page = Span::between(record.block().end(), record.block().end() + 1)
                .outer_pages(self.page);
            if self.may_be_altered(record.block(), &held.extent)
                && (record.block().start..record.block().end()).contains(&last_page.start)
                && bytes::is_any_zero(last_page)
            {
                self.large_checks().arm_within(record.block(), room);
            }
            self.large_checks().examine_room(record.block(), room)
        };
        if let Some(fault) = fault.filter(|_| held.word.state() != State::Damaged) {
            self.record(local, fault);
            held.word = held.word.with(State::Damaged);
        }
        Some(held)
    }

    /// Programs protect page-aligned blocks, and with them the canary's page.
    fn may_be_protected(&self, block: Block) -> bool {
        block.start.is_multiple_of(self.page)
    }

    /// In a forked child, the pages of any block may also be wiped or missing, by the parent's advice.
    fn may_be_altered(&self, block: Block, extent: &Extent) -> bool {
        self.may_be_protected(block) || extent.forks != self.shared.large.forks.load(Relaxed)
    }

    /// # Safety
    /// As for `free`.
    #[inline(never)]
    pub(super) unsafe fn free_large(
        &self,
        cache: &mut Cache,
        record: &'static Large,
        address: usize,
        claim: Claim,
    ) {
        if let Some(held) = self.take_large(&mut cache.local, record, address, claim) {
            self.end_large(&mut cache.local, held);
            cache.local.chores.calls += 1;
        }
    }

    /// Ends a block that has been taken from the program.
    fn end_large(&self, local: &mut Local, mut held: Held) {
        self.shared
            .large
            .count(local, -1, -(held.record.block().size as isize));
        // SAFETY: the block has been given up.
        unsafe {
            if self.recycle(&held) {
                held.extent.note_moved(self.guards);
            }
            self.close_extent(local, &mut held);
        }
        self.quarantine(local, held);
    }

    /// Erases the pages of a freed block, if the settings ask for that.
    ///
    /// # Safety
    /// They are accessible, and the caller's.
    unsafe fn erase_pages(&self, open: Span) {
        if self.options.wipe == Wipe::All {
            // SAFETY: the caller's promise.
            unsafe { bytes::wipe_used_pages(open) };
        }
    }

    /// The caller is the inspector.
    #[inline(never)]
    pub(super) fn inspect_large(&self, record: &Large, depth: Depth) -> Option<Fault> {
        let word = record.word.load();
        let is_live = matches!(word.state(), State::Live(_));
        if !is_live && (word.state() != State::Free || depth < Depth::Released) {
            return None;
        }
        // SAFETY: nobody changes a record or its extent while its word is pinned.
        let mut fault = record.word.examine(word, || unsafe {
            let (block, extent) = (record.block(), record.extent());
            match is_live {
                true if self.may_be_altered(block, &extent) => None,
                true => self
                    .large_checks()
                    .examine_room(block, extent.room(self.page)),
                false => extent.examine_closed(block),
            }
        })?;
        fault.found_in_passing = true;
        Some(fault)
    }

    /// Lets a trapped access go on, to a page of zeroes in an extent that is never used again.
    /// `None` in a bag, whose guards protect many blocks.
    pub fn tolerate_trap(&self, address: usize) -> Option<()> {
        let Owner::Large(record) = self.owner(address) else {
            return None;
        };
        let _inspector = self.shared.inspection.lock();
        let word = record.word.load();
        if word.state() == State::Busy || !record.word.pin(word) {
            // The extent is changing hands. The access will be tried again.
            return Some(());
        }
        let is_same =
            matches!(self.owner(address), Owner::Large(now) if core::ptr::eq(now, record));
        if !is_same || (word.is_in_use() && record.block().pages(self.page).contains(address)) {
            record.word.unpin(word, word);
            return Some(());
        }
        let (start, len) = (round_down(address, self.page), self.page);
        // SAFETY: the page belongs to the pinned extent, and holds no part of a live block.
        let opened = unsafe { pages::replace(Span { start, len }, Access::ReadWrite) };
        let next = if word.is_in_use() {
            State::Damaged
        } else {
            State::Retired
        };
        record.word.unpin(word, word.with(next));
        opened.ok()
    }
}
