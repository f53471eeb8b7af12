//! Address space for one block, of which only the block's pages are accessible.
//!
//! An extent lies *apart* while mappings are plentiful: only its open pages are mapped, so its
//! guards and its quarantine cost nothing. Otherwise it is *carved* from a region, and covered.
//!
//! # Safety
//! The methods may change any page of the extent, so only the holder of its record calls them.

use crate::heap::crypto::Random;
use crate::heap::slot::{Checks, bytes};
use crate::heap::space::{Cover, Guards};
use crate::heap::{Block, Fault};
use crate::sys::pages::{self, Access, Advice, Span};

/// A program cannot free a block this small with its pages altered, even under glibc.
const NEVER_ALTERED: usize = 64 << 10;

#[derive(Clone, Copy, Default, Hash)]
pub(super) struct Extent {
    pub span: Span,
    /// The pages of the block, or of the last one if the extent is closed.
    pub open: Span,
    pub partition: u32,
    /// The heap's count of forks when the block was allocated.
    pub forks: usize,
    pub is_apart: bool,
    pub is_open: bool,
    pub is_snug: bool,
    /// Whether the block was asked for as zeroes.
    pub is_zeroed: bool,
    /// Of a carved extent: before the open pages, on them once they are closed, and after them.
    covers: [Cover; 3],
}

impl Extent {
    pub fn new(span: Span, partition: u32, is_apart: bool) -> Self {
        Self {
            span,
            partition,
            is_apart,
            ..Self::default()
        }
    }

    /// What is checked around the block: the open pages, and one more on a side with no guard.
    pub fn room(&self, page: usize) -> Span {
        let beyond = |cover| usize::from(!self.is_apart && cover == Cover::None) * page;
        let [before, _, after] = self.covers.map(beyond);
        Span::between(self.open.start - before, self.open.end() + after)
    }

    /// Notes that `open` has been mapped in an extent that is apart.
    pub fn note_mapped(&mut self, open: Span, guards: &Guards) {
        (self.open, self.is_open) = (open, true);
        guards.count_mappings(1);
        guards.count_guards(2, true);
    }

    /// Notes that the open pages of an extent that is apart are no longer its own.
    pub fn note_moved(&mut self, guards: &Guards) {
        self.is_open = false;
        guards.count_mappings(-1);
    }

    /// Notes that a carved extent has been unmapped.
    pub fn note_unmapped(&mut self, guards: &Guards) {
        guards.count_mappings(-self.mappings());
        (self.is_apart, self.is_open, self.covers) = (true, false, [Cover::None; 3]);
    }

    /// How many more mappings its region has for the covers: two for each run of protection.
    fn mappings(&self) -> isize {
        let [before, middle, after] = self.covers.map(|cover| cover == Cover::Protection);
        2 * (isize::from(before) + isize::from(middle && !before) + isize::from(after && !middle))
    }

    /// Makes `open` accessible and zero, in a carved extent that is new or closed.
    pub unsafe fn open_carved(
        &mut self,
        open: Span,
        guards: &Guards,
        random: &mut Random,
    ) -> Option<()> {
        // SAFETY: the extent has no block.
        unsafe {
            if self.covers == [Cover::Markers; 3] {
                pages::advise(open, Advice::RemoveGuard).ok()?;
                guards.count_guards(2, true);
            } else {
                if self.open.len > 0 {
                    self.uncover(guards)?;
                }
                let markers = guards.markers_work();
                self.covers[0] =
                    guards.place(Span::between(self.span.start, open.start), markers, random);
                self.covers[2] =
                    guards.place(Span::between(open.end(), self.span.end()), markers, random);
            }
        }
        (self.open, self.is_open, self.covers[1]) = (open, true, Cover::None);
        Some(())
    }

    /// Makes all of a closed, carved extent accessible and zero.
    unsafe fn uncover(&mut self, guards: &Guards) -> Option<()> {
        // SAFETY: the extent has no block.
        unsafe {
            if self.covers.contains(&Cover::Markers) {
                pages::advise(self.span, Advice::RemoveGuard).ok()?;
            }
            if self.covers.contains(&Cover::Protection) {
                pages::protect(self.span, Access::ReadWrite).ok()?;
            }
            guards.count_mappings(-self.mappings());
            if core::mem::take(&mut self.covers).contains(&Cover::None) {
                discard(self.span);
            }
        }
        Some(())
    }

    /// Makes the open pages end at `end`, which leaves a guard after them. New pages are zero.
    pub unsafe fn move_end(&mut self, end: usize, page: usize) -> Option<()> {
        let old_end = self.open.end();
        let (grows, change) = (
            end > old_end,
            Span::between(end.min(old_end), end.max(old_end)),
        );
        let (start, len) = (old_end - page, page);
        // SAFETY: only pages beyond the shorter of the two blocks change.
        unsafe {
            match (self.is_apart, grows, self.covers[2]) {
                _ if change.len == 0 => {}
                // One mapping can be moved later, but a sandbox or an emulator may not extend it.
                (true, true, _) if pages::extend(Span { start, len }, change.len).is_ok() => {}
                (true, true, _) => pages::map_at(change, Access::ReadWrite)
                    .ok()?
                    .then_some(())?,
                (true, false, _) => pages::unmap(change),
                (false, true, Cover::Markers) => pages::advise(change, Advice::RemoveGuard).ok()?,
                (false, true, Cover::Protection) => {
                    pages::protect(change, Access::ReadWrite).ok()?
                }
                (false, true, Cover::None) => discard(change),
                // A carved extent cannot give its address space back, so the block moves.
                (false, false, _) => return None,
            }
        }
        self.open = Span::between(self.open.start, end);
        Some(())
    }

    /// Drops the block's pages and makes them inaccessible, or failing that, zero. `None` if the
    /// extent is unfit for another block.
    pub unsafe fn close(&mut self, guards: &Guards, random: &mut Random) -> Option<()> {
        if !self.is_open {
            return Some(());
        }
        // SAFETY: the block has been given up.
        unsafe {
            if self.is_apart {
                pages::unmap(self.open);
                self.note_moved(guards);
                return Some(());
            }
            self.is_open = false;
            if self.open.len >= NEVER_ALTERED && pages::restore(self.open).is_err() {
                let _ = pages::advise(self.open, Advice::Discard);
                return None;
            }
            if self.covers[0] == Cover::Markers && pages::install_guard(self.open).is_ok() {
                self.covers[1] = Cover::Markers;
                return Some(());
            }
            discard(self.open);
            let before = self.mappings();
            let is_cheap =
                self.covers.contains(&Cover::Protection) || guards.can_spare_mapping(random);
            if is_cheap && pages::protect(self.open, Access::None).is_ok() {
                self.covers[1] = Cover::Protection;
                guards.count_mappings(self.mappings() - before);
            }
        }
        Some(())
    }

    /// Detects a write to the last `block` of a closed extent that could not be covered.
    pub unsafe fn examine_closed(&self, block: Block) -> Option<Fault> {
        if self.is_apart || self.covers[1] != Cover::None {
            return None;
        }
        pages::populate_for_reading(self.open);
        // SAFETY: with no cover, the last block's pages are accessible.
        unsafe { Checks::examine_zeroes(self.open, block) }
    }
}

/// Zeroes accessible pages. The kernel will not drop those that are locked, and an emulator may
/// only say that it has.
unsafe fn discard(span: Span) {
    // SAFETY: the caller gives the contents up.
    unsafe {
        if pages::advise(span, Advice::Discard).is_err() || !pages::heeds(Advice::Discard) {
            bytes::wipe_used_pages(span);
        }
    }
}
