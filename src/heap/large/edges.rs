//! The checked bytes around a large block.
//!
//! The kernel rounds lengths up, so a program that discards a page-aligned block, or maps a file
//! over it, takes the canary with it. A secret *witness* at the end of that page tells this from an
//! overflow. Misses zeroes that run exactly to the end of the page.

use super::checks;
use super::record::{Held, Phase};
use crate::heap::Heap;
use crate::heap::cache::Local;
use crate::heap::class::CANARY_LEN;
use crate::heap::slot::bytes;
use crate::sys::pages::{self, Access, Span, round_up};

impl Held {
    /// The rest of the page in which the block ends.
    fn rest_of_page(&self, page: usize) -> Span {
        let end = self.record.block().end();
        Span::between(end, round_up(end, page))
    }

    /// Where the witness is, and what.
    fn witness(&self, heap: &Heap) -> Option<(usize, u64)> {
        let rest = self.rest_of_page(heap.page);
        let value = || checks(heap).fixed_choice(rest.start, usize::MAX) as u64;
        (self.extent.is_aligned && rest.len >= CANARY_LEN + 8).then(|| (rest.end() - 8, value()))
    }

    /// # Safety
    /// The block lies in the open pages, which are plain and, unless they are dirty, zero outside it.
    #[inline(never)]
    pub unsafe fn arm(&self, heap: &Heap) {
        let (block, open) = (self.record.block(), self.extent.open);
        // SAFETY: all of this is in the block's room.
        unsafe {
            if self.extent.is_dirty {
                bytes::wipe_used_pages(Span::between(open.start, block.start));
                bytes::wipe_used_pages(Span::between(block.end(), open.end()));
            }
            checks(heap).arm_within(block, self.extent.room(heap.page));
            if let Some((address, value)) = self.witness(heap) {
                bytes::store(address, value);
            }
        }
    }

    /// Records any damage around a live block. False if there is some, or if the program has taken
    /// the last page away, which its advice may have done to any block `in_child`.
    #[inline(never)]
    pub fn check(&mut self, heap: &Heap, local: &mut Local, in_child: bool) -> bool {
        let (block, rest) = (self.record.block(), self.rest_of_page(heap.page));
        let (last, mut room) = (rest.outer_pages(heap.page), self.extent.room(heap.page));
        let (extent, witness) = (self.extent, self.witness(heap));
        // SAFETY: the pages are held, and one that may have been altered is tried before it is read.
        let fault = unsafe {
            if in_child || (extent.is_aligned && rest.len > 0) {
                let is_readable = pages::protect(extent.open, Access::ReadWrite).is_ok()
                    && (rest.len == 0 || pages::is_readable(last.start));
                if !is_readable {
                    return false;
                } else if let Some((at, _)) = witness.filter(|it| bytes::load_u64(it.0) == it.1) {
                    room = Span::between(room.start, at);
                } else if rest.len > 0 && bytes::is_any_zero(last) {
                    return false;
                }
            }
            checks(heap).examine_room(block, room)
        };
        let may_be_replaced = extent.is_aligned && rest.len > 0 && room == extent.room(heap.page);
        // SAFETY: the extent is held.
        let is_replaced = fault.is_some()
            && may_be_replaced
            && !unsafe { self.extent.is_plain(last.start, heap.page) };
        if let Some(fault) = fault.filter(|_| !is_replaced && self.phase != Phase::Damaged) {
            heap.record(local, fault);
            self.phase = Phase::Damaged;
        }
        !is_replaced && self.phase != Phase::Damaged
    }
}
