//! Resizing a large block without copying it.

use core::ptr::NonNull;

use super::stash::looks_filled;
use super::{HeldLarge, Purpose};
use crate::cache::Local;
use crate::diagnose::Block;
use crate::heap::{Heap, Request};
use crate::ledger::{CANARY_LEN, MAX_SMALL};
use crate::settings::Sites;
use crate::slot::{State, bytes};
use crate::sys::pages::{self, Span};

/// A block that shrinks may keep this much address space, or four times its size.
const TOLERATED_WASTE: usize = 16 << 20;

impl Heap {
    /// On `None` the block is still held, and as it was.
    pub(in crate::heap) fn resize_large(
        &self,
        local: &mut Local,
        held: &mut HeldLarge,
        request: Request,
    ) -> Option<NonNull<u8>> {
        let (old, extent, size) = (held.record.block(), held.extent, request.size);
        let stays_large = size > MAX_SMALL / 2 && extent.span.len / 4 < size.max(TOLERATED_WASTE);
        if extent.is_sample || held.word.state() == State::Damaged || !stays_large {
            return None;
        }
        let new = Block { size, ..old };
        let open = self.pages_of(new, false);
        if open.end() >= extent.span.end() {
            return self.move_pages(local, held, request);
        }
        held.extent
            .move_end(open.end(), &self.shared.guards, &mut local.random)?;
        // SAFETY: the bytes are open, and lie beyond what the block keeps.
        unsafe {
            let lost = Span::between(
                old.start + size.min(old.size),
                open.end().min(old.end() + CANARY_LEN),
            );
            bytes::wipe_long(lost);
            Some(self.hand_out_large(held, new, request))
        }
    }

    /// Moves the pages of a block that has outgrown its extent to a larger one.
    fn move_pages(
        &self,
        local: &mut Local,
        held: &mut HeldLarge,
        request: Request,
    ) -> Option<NonNull<u8>> {
        // The block keeps its place in its page, which an exact site's extent does not allow.
        let may_move = request.align() <= self.page && self.options.sites != Sites::Exact;
        (held.extent.is_apart && may_move).then_some(())?;
        let (old, partition) = (held.record.block(), held.partition());
        let mut target = self.find_extent(
            local,
            Request {
                partition,
                ..request
            },
            Purpose::Growth,
        )?;
        let placed = self.place_block(&target.extent, request, &mut local.random);
        let start = pages::round_down(placed.start, self.page) + old.start % self.page;
        let new = Block { start, ..placed };
        let open = self.pages_of(new, false);

        let run = target
            .extent
            .is_apart
            .then(|| self.detach(held.extent.open))
            .flatten();
        let Some(run) = run else {
            self.discard_extent(target);
            return None;
        };
        // SAFETY: the run holds the block's pages, as one accessible mapping. The pages that it
        // left are accessible too.
        unsafe {
            let filled = looks_filled(run);
            if self.attach(run, &mut target.extent, open).is_none() {
                (held.extent.open.start as *mut u8)
                    .copy_from_nonoverlapping(run.start as *const u8, run.len);
                pages::unmap(run);
                self.discard_extent(target);
                return None;
            }
            if filled {
                self.prefer_huge(&target.extent, open);
            }
            bytes::store(start + old.size, 0_u64);
            self.close_and_quarantine(local, HeldLarge { ..*held });
            Some(self.hand_out_large(&mut target, new, request))
        }
    }
}
