//! Address space for one block, of which only the block's pages are accessible.

use crate::crypto::Random;
use crate::diagnose::{Block, Fault};
use crate::slot::{Checks, bytes};
use crate::space::{Cover, Guards};
use crate::sys::pages::{self, Access, Advice, Span};

/// A guard, the open pages, the room to grow and a guard.
pub(super) const MAPPINGS_APART: usize = 4;
/// A program cannot free a block this small with its pages altered, even under glibc.
const NEVER_ALTERED: usize = 64 << 10;

/// Its methods may change any page of `span`, so only the thread that holds the record calls them.
#[derive(Clone, Copy, Default, Hash)]
pub(super) struct Extent {
    pub span: Span,
    /// The pages of the block, or of the last one if the extent is closed.
    pub open: Span,
    pub partition: u32,
    pub is_sample: bool,
    /// A mapping of its own, whose pages can move. Otherwise it is carved from a shared region,
    /// which spares mappings.
    pub is_apart: bool,
    /// What guards the pages before and after the open ones. When closed, the first guards all.
    covers: [Cover; 2],
}

impl Extent {
    /// `span` is as `Regions` dealt it: inaccessible if it is apart, and otherwise untouched.
    pub fn new(span: Span, partition: u32, is_apart: bool) -> Self {
        let cover = if is_apart {
            Cover::Protection
        } else {
            Cover::None
        };
        Self {
            span,
            partition,
            is_apart,
            covers: [cover; 2],
            ..Self::default()
        }
    }

    /// Whether the extent is unmapped after its quarantine, rather than kept for another block.
    pub fn is_used_once(&self) -> bool {
        self.is_apart && self.partition == 0
    }

    /// The open pages, and either side of them that has no guard.
    pub fn accessible(&self) -> Span {
        let [before, after] = self.covers.map(|cover| match cover {
            Cover::None => self.span,
            _ => self.open,
        });
        Span::between(before.start, after.end())
    }

    /// Makes `open` accessible and zero, in an extent that is new or closed.
    pub fn open(&mut self, open: Span, guards: &Guards, random: &mut Random) -> Option<()> {
        // SAFETY: the extent has no block.
        unsafe {
            if self.is_apart {
                pages::protect(open, Access::ReadWrite).ok()?;
                self.opened(open, guards);
                return Some(());
            }
            let markers = guards.markers_work();
            if self.covers[0] == Cover::Markers
                && markers
                && pages::advise(open, Advice::RemoveGuard).is_ok()
            {
                self.covers[1] = Cover::Markers;
                self.opened(open, guards);
                return Some(());
            }
            if self.open.len > 0 {
                self.reset(guards)?;
            }
            self.open = open;
            self.covers = self.sides().map(|side| guards.place(side, markers, random));
        }
        Some(())
    }

    /// Notes that `open` has been made accessible between guards that were there already.
    pub fn opened(&mut self, open: Span, guards: &Guards) {
        self.open = open;
        guards.count(self.covers[0], 2);
    }

    pub fn note_unguarded_end(&mut self) {
        self.covers[1] = Cover::None;
    }

    fn sides(&self) -> [Span; 2] {
        [
            Span::between(self.span.start, self.open.start),
            Span::between(self.open.end(), self.span.end()),
        ]
    }

    /// Makes the open pages end at `end`, which leaves a guard after it.
    pub fn move_end(&mut self, end: usize, guards: &Guards, random: &mut Random) -> Option<()> {
        let old_end = self.open.end();
        // SAFETY: only pages beyond the shorter of the two blocks change.
        unsafe {
            if end == old_end {
                return Some(());
            } else if self.is_apart && end > old_end {
                pages::protect(Span::between(old_end, end), Access::ReadWrite).ok()?;
            } else if self.is_apart {
                pages::replace(Span::between(end, old_end), Access::None).ok()?;
            } else {
                let tail = Span::between(end.min(old_end), self.span.end());
                pages::replace(tail, Access::ReadWrite).ok()?;
                guards.lift(self.covers[1]);
                let after = Span::between(end, self.span.end());
                self.covers[1] = guards.place(after, guards.markers_work(), random);
            }
        }
        self.open = Span::between(self.open.start, end);
        Some(())
    }

    /// Drops the block's pages and makes them inaccessible, or failing that, zero.
    pub fn close(&mut self, guards: &Guards, random: &mut Random) {
        // SAFETY: the block has been given up. If its pages cannot be replaced they are still open.
        unsafe {
            let closed = if self.is_apart {
                self.covers = [Cover::Protection; 2];
                pages::replace(self.span, Access::None).is_ok()
            } else {
                let markers = guards.markers_work();
                let quick =
                    markers && self.covers == [Cover::Markers; 2] && self.open.len < NEVER_ALTERED;
                (quick && pages::advise(self.open, Advice::InstallGuard).is_ok())
                    || (self.reset(guards))
                        .map(|()| self.covers[0] = guards.cover(self.span, markers, random))
                        .is_some()
            };
            if !closed {
                bytes::wipe_long(self.open);
                self.forget_covers(guards);
            }
        }
    }

    /// Detects a write to the last `block` of a closed extent that could not be guarded.
    pub fn examine_closed(&self, block: Block) -> Option<Fault> {
        (self.covers[0] == Cover::None).then_some(())?;
        // SAFETY: with no cover, the last block's pages are accessible.
        unsafe { Checks::examine_zeroes(self.open, block) }
    }

    /// Whether a closed extent can be opened again: one that is apart relies on its protection.
    pub fn is_reusable(&self) -> bool {
        !self.is_apart || self.covers[0] == Cover::Protection
    }

    /// Returns to the budget the mappings of an extent that is about to be unmapped.
    pub fn refund(&mut self, guards: &Guards) {
        self.forget_covers(guards);
        if self.is_apart {
            guards.refund(MAPPINGS_APART);
        }
    }

    /// Makes all of a carved extent accessible and zero, whatever the program did to its pages.
    unsafe fn reset(&mut self, guards: &Guards) -> Option<()> {
        // SAFETY: the caller has no block here.
        unsafe { pages::replace(self.span, Access::ReadWrite) }.ok()?;
        self.forget_covers(guards);
        Some(())
    }

    fn forget_covers(&mut self, guards: &Guards) {
        if !self.is_apart {
            self.covers.into_iter().for_each(|cover| guards.lift(cover));
        }
        self.covers = [Cover::None; 2];
    }
}
