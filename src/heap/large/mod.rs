//! Blocks that have pages of their own: those too large for a slot, and samples.
//!
//! ```text
//! extent:  | guard, random gap | offset  block  canary | room to grow, guard |
//!                              |<------ open --------->|
//! ```

mod extent;
mod idle;
mod record;
mod resize;
mod stash;

use core::ptr::NonNull;

use self::extent::Extent;
use self::idle::Idle;
pub(super) use self::record::{HeldLarge, Large};
use super::{Claim, Heap, Request};
use crate::cache::Local;
use crate::crypto::Random;
use crate::diagnose::{Block, Fault};
use crate::ledger::CANARY_LEN;
use crate::server::{SealedGuard, SealedLock, Seals};
use crate::slot::{Depth, State, Word, bytes};
use crate::space::{GRANULE, Table};
use crate::sys::pages::{self, Access, Span, round_down, round_up};

pub(super) struct LargeBlocks {
    pub idle: SealedLock<Idle>,
    /// Added to under that lock.
    pub records: Table<Large>,
}

/// Why a block gets an extent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Ordinary,
    /// It has grown, and is given room to grow again.
    Growth,
    /// It lies against a guard, on either side.
    Sample,
}

impl LargeBlocks {
    pub fn new(seals: Option<Seals>) -> Self {
        Self {
            idle: SealedLock::new(Idle::default(), seals),
            records: Table::new(),
        }
    }
}

impl Heap {
    fn idle(&self) -> SealedGuard<'_, Idle> {
        self.shared.large.idle.lock(self.seals())
    }

    #[inline(never)]
    pub(super) fn allocate_large(
        &self,
        local: &mut Local,
        request: Request,
        purpose: Purpose,
    ) -> Option<NonNull<u8>> {
        let mut held = self.find_extent(local, request, purpose)?;
        let block = self.place_block(&held.extent, request, &mut local.random);
        let open = self.pages_of(block, held.extent.is_sample);
        let opened = self
            .open_from_stash(&mut held.extent, open, request)
            .or_else(|| {
                held.extent
                    .open(open, &self.shared.guards, &mut local.random)
            });
        if opened.is_none() {
            self.discard_extent(held);
            return None;
        }
        // SAFETY: the block's pages are open, and ours.
        Some(unsafe { self.hand_out_large(&mut held, block, request) })
    }

    /// The bytes of an extent that holds `size` bytes wherever `place_block` puts them.
    fn extent_len(&self, size: usize, align: usize, is_sample: bool) -> usize {
        let lead = if is_sample { self.page } else { GRANULE };
        let pages = round_up(size + CANARY_LEN + self.page, self.page);
        round_up(lead + self.gap() + align + pages + self.page, GRANULE)
    }

    /// The range of a block's start: four times as many places as `entropy` asks for.
    fn gap(&self) -> usize {
        (crate::ledger::ALIGN << (self.options.entropy + 2)).max(self.page)
    }

    fn place_block(&self, extent: &Extent, request: Request, random: &mut Random) -> Block {
        let (size, align) = (request.size, request.align());
        let lead = if extent.is_sample { self.page } else { GRANULE };
        // An extent that is used once lies at random already, and its huge pages stay aligned.
        let range = if extent.is_used_once() {
            self.page
        } else {
            self.gap()
        };
        let first = round_up(extent.span.start + lead, align);
        let place = self.choose_place(extent.span.start, range.div_ceil(align), random);
        let mut start = first + place * align;
        if extent.is_sample && align < self.page {
            start = round_down(start, self.page);
            if self.choose_place(extent.span.start + 1, 2, random) == 0 {
                start = round_down(round_up(start + size, self.page) - size, align);
            }
        }
        Block { start, size }
    }

    /// The pages to open for `block`. A sample has only as much canary as fits before its guard.
    fn pages_of(&self, block: Block, is_sample: bool) -> Span {
        let canary = if is_sample { 0 } else { CANARY_LEN };
        Span::between(block.start, block.end() + canary).outer_pages(self.page)
    }

    /// # Safety
    /// `block` lies in the open pages of `held`.
    unsafe fn hand_out_large(
        &self,
        held: &mut HeldLarge,
        block: Block,
        request: Request,
    ) -> NonNull<u8> {
        // SAFETY: every write is inside the accessible part of the extent, which is not at zero.
        unsafe {
            if !self.options.wipe && block.start > held.extent.open.start {
                bytes::store(block.start - 1, 0_u8);
            }
            self.checks.arm_within(block, held.extent.accessible());
            held.word = Word::new(State::Live(request.family), 0, 0);
            held.record.set_block(block);
            held.restore();
            NonNull::new_unchecked(block.start as *mut u8)
        }
    }

    /// Takes the block at `address` from the program, and checks its edges.
    pub(super) fn hold_large(
        &self,
        local: &mut Local,
        record: &'static Large,
        address: usize,
        claim: Claim,
    ) -> Option<HeldLarge> {
        let mut held = loop {
            let word = self.hold(&record.word, |_| record.block(), address, claim);
            let word = word.map_err(|fault| local.record(fault)).ok()?;
            // SAFETY: this thread has made the record `Busy`.
            let held = unsafe { HeldLarge::new(record, word, self.seals()) };
            // Records are reused, so this may be a later block in the same state.
            match record.block().start == address {
                true => break held,
                false => held.restore(),
            }
        };
        // SAFETY: the open pages are ours now, and are made accessible if the program may have
        // protected them.
        let fault = unsafe {
            if address & (self.page - 1) == 0
                && pages::protect(held.extent.open, Access::ReadWrite).is_err()
            {
                return Some(held);
            }
            self.checks
                .examine_edges(record.block(), held.extent.accessible())
        };
        if let Some(fault) = fault.filter(|_| held.word.state() != State::Damaged) {
            local.record(fault);
            held.word = held.word.with(State::Damaged);
        }
        Some(held)
    }

    pub(super) fn free_large(&self, local: &mut Local, held: HeldLarge) {
        self.stash_pages(&held);
        self.close_and_quarantine(local, held);
    }

    fn close_and_quarantine(&self, local: &mut Local, mut held: HeldLarge) {
        held.extent.close(&self.shared.guards, &mut local.random);
        self.quarantine(local, held);
    }

    /// The caller is the inspector.
    pub(super) fn inspect_large(&self, record: &Large, depth: Depth) -> Option<Fault> {
        let word = record.word.load();
        let live = matches!(word.state(), State::Live(_));
        (live || (word.state() == State::Free && depth == Depth::Released)).then_some(())?;
        // SAFETY: nobody changes a record or its extent while its word is pinned.
        record.word.examine(word, || unsafe {
            let (block, extent) = (record.block(), record.extent());
            if !live {
                return extent.examine_closed(block);
            }
            // Programs protect page-aligned blocks, and with them the canary's page.
            (block.start & (self.page - 1) != 0).then_some(())?;
            self.checks.examine_edges(block, extent.accessible())
        })
    }
}
