//! Address space for one block, and what is done to its pages.
//!
//! ```text
//! span:    | random gap | offset  block  canary | tail | room to grow |
//! open:                 |<--------------------->|
//! mapped:               |<---------------------------->|
//! ```
//!
//! What is mapped and not open is *covered*. An extent has a mapping of its own, covered by
//! `PROT_NONE`, and the rest of its guards are unmapped addresses. Once mappings run short, it is
//! all mapped as part of a region instead, and covered by markers or not at all.
//!
//! The tail was never the program's. So whatever the program has done to the open pages keeps the
//! kernel from joining the two again, and pages that do join it are *plain*: fit for another block.
//!
//! # Safety
//! The methods may change any page of the extent, so only the holder of its record calls them.

use crate::heap::Heap;
use crate::heap::slot::bytes;
use crate::heap::space::Cover;
use crate::settings::Wipe;
use crate::sys::pages::{self, Access, Advice, Span};

#[derive(Default, Hash)]
pub(super) struct Extent {
    pub span: Span,
    pub mapped: Span,
    pub open: Span,
    pub cover: Cover,
    /// What it counts for against the budget of mappings.
    pub mappings: u8,
    pub partition: u32,
    /// The heap's count of forks when the extent was last chosen.
    pub forks: usize,
    /// Whether all that is mapped is covered.
    pub is_closed: bool,
    /// Whether its pages stay where they are, as the program has asked.
    pub is_pinned: bool,
    /// Whether it has pages that an earlier block used, and that were not erased.
    pub is_dirty: bool,
    /// Whether its block lies right against a guard.
    pub is_snug: bool,
    /// Whether its block was asked for at the start of a page.
    pub is_aligned: bool,
    /// Whether its block was asked for as zeroes.
    pub is_zeroed: bool,
}

impl Extent {
    pub fn has_own_mapping(&self) -> bool {
        self.cover == Cover::Protection
    }

    pub fn can_move(&self) -> bool {
        self.has_own_mapping() && !self.is_pinned && !self.is_snug
    }

    /// What is checked around the block: the open pages, and one more each side if it has no guards.
    pub fn room(&self, page: usize) -> Span {
        let beyond = usize::from(self.cover == Cover::None) * page;
        Span::between(self.open.start - beyond, self.open.end() + beyond)
    }

    pub fn tail(&self) -> Span {
        Span::between(self.open.end(), self.mapped.end())
    }

    /// Markers are given up if the kernel refuses one, as it does in locked memory.
    pub unsafe fn cover(&mut self, span: Span) -> Option<()> {
        // SAFETY: the span holds no part of a block.
        unsafe {
            if span.len > 0 && self.has_own_mapping() {
                pages::protect(span, Access::None).ok()?;
            } else if self.cover == Cover::Markers && pages::install_guard(span).is_err() {
                self.uncover(self.mapped)?;
                self.cover = Cover::None;
            }
        }
        Some(())
    }

    pub unsafe fn uncover(&self, span: Span) -> Option<()> {
        match self.cover {
            // SAFETY: this only grants access.
            Cover::Protection => unsafe { pages::protect(span, Access::ReadWrite) }.ok(),
            // SAFETY: as above.
            Cover::Markers => unsafe { pages::advise(span, Advice::RemoveGuard) }.ok(),
            Cover::None => Some(()),
        }
    }

    /// Leaves only `open` accessible, where all or nothing was.
    pub unsafe fn open(&mut self, open: Span) -> Option<()> {
        self.open = open;
        // SAFETY: the extent has no block.
        unsafe {
            if core::mem::take(&mut self.is_closed) {
                return self.uncover(open);
            } else if self.is_pinned {
                // Older kernels never join the parts of a mapping that was split before its first use.
                bytes::touch(open.end() - 1);
            }
            self.cover(Span::between(self.mapped.start, open.start))?;
            self.cover(self.tail())
        }
    }

    /// Whether the open pages are plain from `start` on. If so, they are accessible.
    pub unsafe fn is_plain(&mut self, start: usize, page: usize) -> bool {
        let beyond = Span::between(self.open.end(), self.open.end() + page);
        let (joined, is_own) = (Span::between(start, beyond.end()), self.has_own_mapping());
        // SAFETY: the tail is two pages or more, and its first is covered again.
        unsafe {
            // The program's own markers are all that leaves a mapping whole.
            let _ = pages::advise(Span::between(start, beyond.start), Advice::RemoveGuard);
            (!is_own || self.uncover(beyond).is_some())
                && (pages::is_one_mapping(joined, page) & (!is_own || self.cover(beyond).is_some()))
        }
    }

    /// Makes the mapping at least `len` long. The new pages have `access`, as the last one has.
    pub unsafe fn lengthen(&mut self, len: usize, access: Access, page: usize) -> Option<()> {
        let added = Span::between(self.mapped.end(), self.mapped.start + len);
        if added.len > 0 {
            let last = Span::between(added.start - page, added.start);
            // SAFETY: the pages are added within the span. Only a mapping that was extended can
            // be moved later, but a sandbox may not allow that.
            let is_added = added.end() <= self.span.end()
                && (unsafe { pages::extend(last, added.len) }.is_ok()
                    || pages::map_at(added, access) == Ok(true));
            self.mapped.len = is_added.then_some(len)?;
        }
        Some(())
    }

    /// Moves the pages to the mapping of `heir` if they are plain, and leaves all of it accessible.
    /// The kernel looks only if the two mappings differ in length.
    pub unsafe fn move_to(&mut self, heir: &mut Self, heap: &Heap) -> Option<()> {
        // SAFETY: the caller holds both extents.
        unsafe {
            let moved = pages::restore(self.mapped)
                .and_then(|()| pages::attach(self.mapped, heir.mapped, Access::None));
            if moved.is_err() {
                self.cover(self.tail());
                return None;
            }
        }
        heir.open = Span::between(heir.mapped.start, heir.mapped.start + self.open.len);
        (heir.is_dirty, heir.is_zeroed) = (self.is_dirty, self.is_zeroed);
        heir.is_aligned = self.is_aligned;
        heap.guards.count_mappings(-isize::from(self.mappings));
        self.mapped.len = 0;
        Some(())
    }

    /// Erases the open pages for another block, if the settings ask for that. They must be plain.
    pub unsafe fn erase(&mut self, heap: &Heap) {
        self.is_dirty = heap.options.wipe != Wipe::All;
        if !self.is_dirty {
            // SAFETY: the pages are plain, and hold no block.
            unsafe { bytes::wipe_used_pages(self.open) };
        }
    }

    /// Ends the block and leaves the extent mapped. On `None` it is unfit for another.
    pub unsafe fn close(&mut self, heap: &Heap) -> Option<()> {
        // SAFETY: the block has been given up, and only plain pages are touched.
        unsafe {
            self.is_plain(self.open.start, heap.page).then_some(())?;
            self.has_own_mapping().then(|| self.erase(heap));
            self.cover(self.open)?;
            self.is_closed = self.cover != Cover::None;
            // The kernel will not drop locked pages, and an emulator may only say that it has.
            let room = self.room(heap.page);
            let drops = || !self.is_pinned && pages::advise(room, Advice::Discard).is_ok();
            if !(self.is_closed || (drops() && pages::heeds(Advice::Discard))) {
                bytes::wipe_used_pages(room);
            }
        }
        Some(())
    }
}
