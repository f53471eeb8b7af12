//! What an access through a pointer with the wrong tag was, and what can follow it.

use super::Tagger;
use super::record::{Tags, neighbours};
use crate::heap::{Fault, FaultKind, Heap};
use crate::sys::mte::{GRANULE, tag_of};
use crate::sys::pages::{Span, round_up};
use crate::sys::tags::untagged;

/// The most bytes that one instruction touches.
const WIDEST: usize = 512;

impl Tagger {
    /// Whether `pointer` leads to a slot or an extent whose block it was not made for.
    pub fn is_astray(&self, heap: &Heap, pointer: usize) -> bool {
        let record = self.records.of(heap.owner(untagged(pointer)));
        tag_of(pointer) != 0 && record.is_some_and(|it| it.get().now != tag_of(pointer))
    }

    /// Whether so many bytes from `pointer`, which is in a block, all have its tag.
    pub fn reaches(&self, heap: &Heap, pointer: usize, len: usize) -> bool {
        let Some(left) = heap.bytes_left(untagged(pointer)) else {
            return true;
        };
        let end = round_up(pointer + left, GRANULE);
        tag_of(pointer) == 0 || (!self.is_astray(heap, pointer) && len <= end - pointer)
    }

    /// Blames the nearest block that has or had the tag of `pointer`, which is outside it.
    pub fn explain(&self, heap: &Heap, pointer: usize) -> Fault {
        let (address, tag) = (untagged(pointer), tag_of(pointer));
        // The last slot of a bag is no neighbour of the next bag's first.
        let (owner, before) = (
            heap.owner(address),
            heap.owner(address.wrapping_sub(GRANULE)),
        );
        let mut near = [owner, before].into_iter().chain(neighbours(owner));
        let blamed = near.find_map(|owner| {
            let (Tags { now, last }, (status, block)) =
                (self.records.of(owner)?.get(), owner.latest()?);
            let kind = match () {
                _ if tag == 0 || (tag != now && tag != last) => return None,
                _ if tag == last => FaultKind::UseAfterFree,
                _ if address < block.start => FaultKind::Underflow,
                _ => FaultKind::Overflow,
            };
            // A block that has had a successor is forgotten.
            let is_known = tag == now || !status.is_in_use();
            Some(Fault::new(kind, address, is_known.then_some(block)))
        });
        blamed.unwrap_or(Fault::new(FaultKind::TagMismatch, address, None))
    }

    /// A program that discards pages of a live block loses their tags. True if that is why
    /// `pointer` faulted, in which case they are back.
    pub fn mend(&self, heap: &Heap, pointer: usize) -> bool {
        let (address, tag) = (untagged(pointer), tag_of(pointer));
        let Some((_, block)) = heap.look_up(address) else {
            return false;
        };
        // An access that straddles an edge may be blamed on any of its bytes. Further in, a fault on
        // the right tag means that another thread has just been here.
        let core = Span::between(block.start + WIDEST, block.end().saturating_sub(WIDEST));
        let is_lost = (tag != 0 && block.span().contains(address) && !self.is_astray(heap, pointer))
            // SAFETY: only an accessible page can fault for its tags.
            && (core.contains(address) || unsafe { self.mte.tag_at(address) } != tag);
        let page = Span::between(address, address + 1).outer_pages(heap.page);
        let part = Span::between(page.start.max(block.start), page.end().min(block.end()));
        // SAFETY: that part of the page is the block's.
        is_lost.then(|| unsafe { self.mte.paint(part, tag) });
        is_lost
    }

    /// The access that has trapped cannot be let through alone, so its thread goes on unchecked.
    pub fn tolerate(&self, context: &mut libc::ucontext_t) {
        self.mte.suspend_for_good(context);
    }
}
