//! Resizing a large block: where it is, by moving its pages, or at worst by copying it.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;

use super::place::{Plan, mapped_len, open_pages};
use super::record::{Held, Large};
use super::{LargeBlocks, Purpose};
use crate::heap::cache::{Cache, Local};
use crate::heap::class::MAX_SMALL;
use crate::heap::slot::bytes;
use crate::heap::{Block, Claim, Heap, Request};
use crate::sys::apart;
use crate::sys::pages::{self, Access, Span};

impl LargeBlocks {
    /// # Safety
    /// If the address is a live block and this succeeds, the caller gives it up.
    #[inline(never)]
    pub unsafe fn resize(
        &self,
        heap: &Heap,
        cache: &mut Cache,
        (record, claimed): (&'static Large, (usize, Claim)),
        request: Request,
        purpose: Purpose,
    ) -> Option<NonNull<u8>> {
        let (local, taken) = (&mut cache.local, &mut None);
        *taken = self.take(heap, local, record, claimed);
        let held = taken.as_mut()?;
        let is_intact = held.check(heap, local, held.extent.forks != self.forks.load(Relaxed));
        let (old, request) = (record.block(), request.within(held.extent.partition));
        let purpose = purpose.after(old, request);
        let stays_large = purpose == Purpose::Roomy || request.size > MAX_SMALL / 2;
        // SAFETY: the block is held. A new one is another, of the size asked for.
        unsafe {
            let mut moved = None;
            if stays_large && is_intact && !held.extent.is_snug {
                if held.resize_in_place(heap, request.size).is_some() {
                    self.count(local, -1, old.size);
                    return apart(|| self.hand_out(heap, local, taken.take()?, old.start, request));
                }
                moved = self.move_pages(heap, local, held, request);
            }
            let moved = moved.or_else(|| {
                let moved = heap.allocate(cache, request, purpose)?;
                if old.size > MAX_SMALL / 2 {
                    let _ = pages::restore(held.extent.open);
                }
                let (start, len) = (old.start, old.size.min(request.size));
                bytes::copy_used_pages(Span { start, len }, moved.addr().get());
                Some(moved)
            });
            apart(|| match (taken.take(), moved) {
                (Some(held), Some(_)) => self.end(heap, &mut cache.local, held),
                (held, _) => _ = held.map(|held| held.publish(&heap.seams)),
            });
            moved
        }
    }

    /// Moves the pages of a block that has outgrown its extent to a new one, and hands that out.
    #[inline(never)]
    unsafe fn move_pages(
        &self,
        heap: &Heap,
        local: &mut Local,
        held: &mut Held,
        request: Request,
    ) -> Option<NonNull<u8>> {
        let (old, from) = (held.record.block(), &mut held.extent);
        let plan = Plan::new(heap, local, request, Purpose::Growth);
        let can_move = from.can_move() && !plan.is_whole() && plan.len > from.mapped.len;
        can_move.then_some(())?;
        let found = &mut None;
        self.find_extent(local, &plan, Access::None, found);
        apart(|| {
            let mut new = found.take()?;
            let (to, size) = (&mut new.extent, request.size);
            let start = to.mapped.start + old.start % heap.page;
            // SAFETY: both extents are held, and the old canary moves along with the block.
            unsafe {
                if from.move_to(to, heap).is_none() {
                    self.abandon(heap, new);
                    return None;
                }
                (to.is_aligned, to.forks) = (from.is_aligned, from.forks);
                // Valgrind has to be told that the new pages are accessible. And since there is no way
                // back, a tail that cannot be covered stays as it is.
                to.uncover(to.mapped);
                to.open(open_pages(Block { start, size }, false, heap.page));
                bytes::wipe_used_pages(Span::between(
                    start + old.size,
                    to.open.start + from.open.len,
                ));
                self.hand_out(heap, local, new, start, request)
            }
        })
    }
}

impl Held {
    /// Leaves the open pages zero outside the block. On `None`, the block is as it was.
    #[inline(never)]
    unsafe fn resize_in_place(&mut self, heap: &Heap, size: usize) -> Option<()> {
        let (old, extent, page) = (self.record.block(), &mut self.extent, heap.page);
        let (new, was_open) = (Block { size, ..old }, extent.open);
        let open = open_pages(new, false, page);
        let len = open.start - extent.mapped.start + mapped_len(size, page);
        // SAFETY: the extent is held, and what is wiped is plain and beyond one of the two blocks.
        unsafe {
            if open.len > was_open.len {
                extent.lengthen(len, Access::None, page)?;
                extent.uncover(Span::between(was_open.end(), open.end()))?;
            } else if size < old.size && new.end() / page < old.end() / page {
                // Only a mapping that may move can give address space back.
                let is_worth_it = extent.can_move() || size > extent.span.len / 4;
                (is_worth_it && extent.is_plain(new.end() / page * page, page)).then_some(())?;
                if extent.can_move() && len < extent.mapped.len {
                    pages::unmap(Span::between(open.start + len, extent.mapped.end()));
                    extent.mapped.len = len;
                }
            }
            let stale_to = was_open.end().min(extent.mapped.end());
            bytes::wipe_used_pages(Span::between(old.end().min(new.end()), stale_to));
            extent.open = open;
            if open.len < was_open.len {
                extent.cover(Span::between(open.end(), stale_to));
            }
        }
        Some(())
    }
}
