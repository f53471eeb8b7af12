//! Resizing a large block: where it is, by moving its pages, or at worst by copying it.

use core::ptr::NonNull;

use super::Purpose;
use super::record::{Held, Large};
use crate::heap::cache::{Cache, Local};
use crate::heap::class::{CANARY_LEN, MAX_SMALL};
use crate::heap::slot::{State, bytes};
use crate::heap::{Block, Claim, Heap, Request};
use crate::sys::apart;
use crate::sys::pages::{self, Access, Span};

impl Heap {
    /// # Safety
    /// As for `resize`.
    #[inline(never)]
    pub(in crate::heap) unsafe fn resize_large(
        &self,
        cache: &mut Cache,
        record: &'static Large,
        (address, claim): (usize, Claim),
        request: Request,
        purpose: Purpose,
    ) -> Option<NonNull<u8>> {
        let local = &mut cache.local;
        let taken = &mut self.take_large(local, record, address, claim);
        let held = taken.as_mut()?;
        let (old, request) = (record.block(), request.within(held.extent.partition));
        let purpose = purpose.after(old, request);
        let stays_large = purpose == Purpose::Roomy || request.size > MAX_SMALL / 2;
        // SAFETY: the block is held. A new one is another, of the size asked for.
        unsafe {
            if stays_large && !held.extent.is_snug && held.word.state() != State::Damaged {
                if self.resize_in_place(held, request.size).is_some() {
                    self.shared.large.count(local, -1, -(old.size as isize));
                    return apart(|| Some(self.hand_out_large(local, taken.take()?, request)));
                } else if let Some(block) = self.move_pages(local, held, request) {
                    apart(|| taken.take().map(|held| self.end_large(local, held)));
                    return Some(block);
                }
            }
            let moved = self.allocate(cache, request, purpose);
            apart(|| {
                let held = taken.take()?;
                let Some(moved) = moved else {
                    held.restore(&self.seams);
                    return None;
                };
                let (start, len) = (old.start, old.size.min(request.size));
                if held.extent.open.len > MAX_SMALL / 4 {
                    let _ = pages::restore(held.extent.open);
                }
                bytes::copy_used_pages(Span { start, len }, moved.addr().get());
                self.end_large(&mut cache.local, held);
                Some(moved)
            })
        }
    }

    /// Leaves the open pages zero outside the block. On `None`, nothing has changed.
    #[inline(never)]
    unsafe fn resize_in_place(&self, held: &mut Held, size: usize) -> Option<()> {
        let old = held.record.block();
        let new = Block { size, ..old };
        let mut open = self.pages_for(new, false);
        open.len = open.len.max(self.kept_len(size));
        if open.end() + self.page > held.extent.span.end() {
            return None;
        }
        // SAFETY: the extent is held, and what is wiped lies in pages that stay open.
        unsafe {
            if self.pages_for(new, false).len < self.pages_for(old, false).len {
                // The program may have protected the page that the canary moves to.
                pages::protect(
                    Span::between(new.end(), open.end()).outer_pages(self.page),
                    Access::ReadWrite,
                )
                .ok()?;
            }
            held.extent.move_end(open.end(), self.page)?;
            let stale_to = open.end().min(old.end() + CANARY_LEN);
            bytes::wipe_used_pages(Span::between(old.end().min(new.end()), stale_to));
        }
        held.record.set_block(new);
        Some(())
    }

    /// Moves the pages of a block that has outgrown its extent to a new one, and hands that out.
    #[inline(never)]
    unsafe fn move_pages(
        &self,
        local: &mut Local,
        held: &mut Held,
        request: Request,
    ) -> Option<NonNull<u8>> {
        let old = held.record.block();
        if !held.extent.is_apart || request.size < old.size {
            return None;
        }
        let in_page = Some(old.start % self.page);
        let mut new = self.open_extent(local, request, Purpose::Growth, in_page, Access::None)?;
        // SAFETY: both extents are held, and the old canary has moved along with the block.
        unsafe {
            if pages::attach(held.extent.open, new.extent.open, Access::None).is_err() {
                self.close_extent(local, &mut new);
                self.pool_extent(new);
                return None;
            }
            held.extent.note_moved(self.guards);
            new.extent.is_zeroed = held.extent.is_zeroed;
            bytes::store(new.record.block().start + old.size, 0_u64);
            Some(self.hand_out_large(local, new, request))
        }
    }
}
