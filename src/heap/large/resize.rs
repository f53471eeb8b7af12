//! Resizing a large block: where it is, by moving its pages, or at worst by copying it.

use core::ptr::NonNull;

use super::place::{mapped_len, open_pages};
use super::record::{Held, Large};
use super::{Purpose, take};
use crate::heap::cache::{Cache, Local};
use crate::heap::class::MAX_SMALL;
use crate::heap::slot::bytes;
use crate::heap::{Block, Expected, Heap, Passage, Request};
use crate::sys::pages::{self, Access, Span};

/// # Safety
/// If the address is a live block and this succeeds, the caller gives it up.
#[inline(never)]
pub(in crate::heap) unsafe fn resize(
    heap: &Heap,
    cache: &mut Cache,
    (record, given): (&'static Large, (usize, Expected)),
    request: Request,
    purpose: Purpose,
) -> Option<NonNull<u8>> {
    let local = &mut cache.local;
    let mut held = take(heap, local, record, given)?;
    let (old, request) = (record.block(), request.within(held.partition));
    let purpose = purpose.after(old, request);
    // SAFETY: the block is held. A new one is another, of the size asked for.
    unsafe {
        let mut moved = None;
        if held.check(local) && request.size > MAX_SMALL / 2 && !held.is_snug {
            if held.resize_in_place(request.size).is_some() {
                held.count(local, Passage::Back);
                return held.hand_out(local, old.start, request);
            }
            if purpose != Purpose::Unmoved {
                moved = held.outgrow(local, request);
            }
        }
        let moved = moved.or_else(|| {
            let moved = heap.allocate(cache, request, purpose)?;
            if old.size > MAX_SMALL / 2 {
                let _ = pages::restore(held.open);
            }
            let (start, len) = (old.start, old.size.min(request.size));
            bytes::copy_used_pages(Span { start, len }, moved.addr().get());
            Some(moved)
        });
        match moved {
            Some(_) => held.end(&mut cache.local),
            None => _ = held.publish(),
        }
        moved
    }
}

impl Held<'_> {
    /// Leaves the open pages zero outside the block. On `None`, the block is as it was.
    #[inline(never)]
    unsafe fn resize_in_place(&mut self, size: usize) -> Option<()> {
        let (old, was_open, page) = (self.record.block(), self.open, self.heap.page);
        let new = Block { size, ..old };
        let open = open_pages(new, false, page);
        let len = open.start - self.mapped.start + mapped_len(size, page);
        // SAFETY: the extent is held, and what is wiped is plain and beyond one of the two blocks.
        unsafe {
            if open.len > was_open.len {
                self.lengthen(len, Access::None, page)?;
                self.uncover(Span::between(was_open.end(), open.end()))?;
            } else if new.end() / page < old.end() / page {
                // Only a mapping that may move can give address space back.
                let is_worth_it = self.can_move() || size > self.span.len / 4;
                (is_worth_it && self.is_plain(new.end() / page * page, page)).then_some(())?;
                if self.can_move() && len < self.mapped.len {
                    pages::unmap(Span::between(open.start + len, self.mapped.end()));
                    self.mapped.len = len;
                }
            }
            let stale_to = was_open.end().min(self.mapped.end());
            bytes::wipe_used_pages(Span::between(old.end().min(new.end()), stale_to));
            self.open = open;
            if open.len < was_open.len {
                self.cover(Span::between(open.end(), stale_to));
            }
        }
        Some(())
    }

    /// Moves the pages of a block that has outgrown its extent to a new one, and hands that out.
    #[inline(never)]
    unsafe fn outgrow(&mut self, local: &mut Local, request: Request) -> Option<NonNull<u8>> {
        let (old, size, page) = (self.record.block(), request.size, self.heap.page);
        let len = Some(mapped_len(size, page)).filter(|&len| len > self.mapped.len)?;
        // SAFETY: both extents are held, and the old canary moves along with the block.
        unsafe {
            let mut heir = self.move_pages(local, len, request.align())?;
            let start = heir.open.start + old.start % page;
            bytes::wipe_used_pages(Span::between(start + old.size, heir.open.end()));
            // Valgrind has to be told that the new pages are accessible. And since there is no way
            // back, a tail that cannot be covered stays as it is.
            heir.uncover(heir.mapped);
            heir.open(open_pages(Block { start, size }, false, page));
            heir.hand_out(local, start, request)
        }
    }
}
