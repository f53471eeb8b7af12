//! `tagging`: the processor stops an access through any pointer but the block's own.
//!
//! The core knows only untagged addresses, and works with the checks suspended. A block is painted
//! once the core has handed it out, and unpainted before the core takes it back. So all else has
//! tag zero, which is also what the kernel leaves on a page that the core discards.

#![allow(unsafe_code)]

mod explain;
mod record;

use core::ptr::NonNull;

use self::record::{Record, Records, Tags};
use crate::heap::{Block, Cache, Expected, Fault, FaultKind, Heap, Owner, Purpose, Request, Rules};
use crate::settings::Tagging;
pub(crate) use crate::sys::mte::Unchecked;
use crate::sys::mte::{GRANULE, Mte, tag_of, tagged};
use crate::sys::pages::{self, Span, round_up};
use crate::sys::tags::untagged;

/// Painting makes a block resident, and a longer one is likely to be sparse.
const LONGEST: usize = 32 << 20;

pub(crate) struct Tagger {
    mte: Mte,
    records: Records,
}

/// A tagged block that a call has taken from the program.
struct Taken {
    block: Block,
    record: Record,
    tags: Tags,
}

impl Tagger {
    /// The error says why this process cannot have tags.
    pub fn new(mode: Tagging, rules: &mut Rules) -> Result<Self, &'static str> {
        let (mte, records) = (Mte::enable(mode == Tagging::Sync)?, Records::new(rules));
        Ok(Self { mte, records })
    }

    /// Every method below needs this.
    pub fn suspend(&self) -> Unchecked {
        self.mte.suspend()
    }

    /// Tags a block, unless it is page-aligned. The program may then discard its pages or map
    /// others over them, which loses their tags.
    ///
    /// # Safety
    /// The core has just handed out `block`, for `request`.
    pub unsafe fn adopt(
        &self,
        (heap, cache): (&Heap, &mut Cache),
        block: NonNull<u8>,
        request: Request,
    ) -> Option<NonNull<u8>> {
        if request.size > LONGEST || request.align() >= heap.page {
            return Some(block);
        }
        let (start, len) = (block.addr().get(), request.size);
        let tag = (self.records).draw(heap.owner(start), &mut cache.local.random)?;
        // SAFETY: the block is new, and shares no granule with another.
        unsafe { self.mte.paint(Span { start, len }, tag) };
        NonNull::new(tagged(start, tag) as *mut u8)
    }

    /// Calls `free` with the address, unless `pointer` has the wrong tag.
    ///
    /// # Safety
    /// If `pointer` is a live block, the caller gives it up.
    pub unsafe fn free(
        &self,
        (heap, cache): (&Heap, &mut Cache),
        pointer: usize,
        free: impl FnOnce(&mut Cache, usize),
    ) {
        match self.take(heap, pointer) {
            Err(fault) => heap.record(&mut cache.local, fault),
            Ok(None) => free(cache, pointer),
            // SAFETY: the caller's promise, and a block that is refused stays live.
            Ok(Some(taken)) => unsafe {
                self.unpaint(heap, taken.block.span());
                free(cache, taken.block.start);
                if was_refused(cache) {
                    self.give_back(&taken, taken.block.span());
                }
            },
        }
    }

    /// A block that stays where it is keeps its tag, and only the difference is painted. Any other
    /// is passed to `resize`.
    ///
    /// # Safety
    /// If `pointer` is a live block and this succeeds, the caller gives it up.
    pub unsafe fn resize(
        &self,
        (heap, cache): (&Heap, &mut Cache),
        (pointer, expected): (usize, Expected),
        request: Request,
        resize: impl FnOnce(&mut Cache, usize) -> Option<NonNull<u8>>,
    ) -> Option<NonNull<u8>> {
        let taken = self.take(heap, pointer);
        let taken = taken.map_err(|it| heap.record(&mut cache.local, it)).ok()?;
        // SAFETY: the caller's promise. Only what the block has at the time is painted.
        unsafe {
            let Some(taken) = taken else {
                return match resize(cache, pointer)? {
                    same if same.addr().get() == pointer => Some(same),
                    moved => self.adopt((heap, cache), moved, request),
                };
            };
            let (old, size) = (taken.block, request.size);
            if size <= LONGEST {
                let kept = round_up(old.start + old.size.min(size), GRANULE);
                self.unpaint(heap, Span::between(kept, old.end()));
                if (heap.resize(cache, (old.start, expected), request, Purpose::Unmoved)).is_some()
                {
                    self.give_back(&taken, Span::between(kept, old.start + size));
                    return NonNull::new(pointer as *mut u8);
                }
            }
            self.unpaint(heap, old.span());
            let Some(moved) = (!was_refused(cache))
                .then(|| resize(cache, old.start))
                .flatten()
            else {
                self.give_back(&taken, old.span());
                return None;
            };
            self.adopt((heap, cache), moved, request)
        }
    }

    /// `None` if there is no tag on either side, which leaves the verdict to the core.
    fn take(&self, heap: &Heap, pointer: usize) -> Result<Option<Taken>, Fault> {
        let (address, tag) = (untagged(pointer), tag_of(pointer));
        let invalid = |block| Fault::new(FaultKind::InvalidFree, address, block);
        let record = self.records.of(heap.owner(address));
        let (record, (status, block)) = record.zip(heap.look_up(address)).ok_or(invalid(None))?;
        let Tags { now, last } = record.get();
        if (tag, now) == (0, 0) {
            return Ok(None);
        }
        let is_latest = tag == now || (tag == last && !status.is_in_use());
        if tag == 0 || !status.has_block() || (is_latest && address != block.start) {
            return Err(invalid(status.has_block().then_some(block)));
        }
        let double = Fault::new(FaultKind::DoubleFree, address, is_latest.then_some(block));
        let tags = record.retire(tag).ok_or(double)?;
        Ok(Some(Taken {
            block,
            record,
            tags,
        }))
    }

    /// # Safety
    /// `bare` is the part of the block that lacks its tag.
    unsafe fn give_back(&self, taken: &Taken, bare: Span) {
        // SAFETY: the block is live, and the caller's.
        unsafe { self.mte.paint(bare, taken.tags.now) };
        taken.record.set(taken.tags);
    }

    /// # Safety
    /// `span` is a part of a block that has been taken.
    unsafe fn unpaint(&self, heap: &Heap, span: Span) {
        let may_be_protected = matches!(heap.owner(span.start), Owner::Large(_))
            && span.end() / heap.page > span.start / heap.page;
        // SAFETY: the caller's promise. Pages that cannot be restored go to no other block.
        unsafe {
            if !may_be_protected || pages::restore(span.outer_pages(heap.page)).is_ok() {
                self.mte.paint(span, 0);
            }
        }
    }
}

/// Whether the core has left a live block as it was, because of what the program claimed.
fn was_refused(cache: &Cache) -> bool {
    use FaultKind::{FamilyMismatch, SizeMismatch};
    let kind = cache.local.faults.first.as_ref().map(|fault| fault.kind);
    matches!(kind, Some(SizeMismatch | FamilyMismatch))
}
