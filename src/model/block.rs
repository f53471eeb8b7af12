//! A block as the program sees it, and what the program has written there.

use core::ops::Range;

use crate::heap::slot::Family;
use crate::heap::{Expected, Request};
use crate::sys::pages::{self, Span};

/// Longer blocks are never filled, since that would leave no time for anything else.
const LONGEST_DENSE: usize = 4 << 20;
const END_LEN: usize = 2048;

#[derive(Clone, Copy, Debug)]
pub(super) struct Owned {
    pub start: usize,
    pub request: Request,
    pub family: Family,
    pub dense: bool,
    pub filler: u8,
    /// Only until it is resized does a page-aligned block have its last page to itself.
    pub resized: bool,
    pub protected: bool,
    /// Whether the settings have its place erased and verified whole.
    pub wiped: bool,
}

impl Owned {
    pub fn size(&self) -> usize {
        self.request.size
    }

    pub fn end(&self) -> usize {
        self.start + self.size()
    }

    /// What `free` says for one block in two, and otherwise what Rust or a sized `delete` says.
    pub fn expected(&self) -> Expected {
        let expected = Expected::new(self.family);
        match self.filler % 4 {
            0 => expected.exactly(self.size()),
            1 => expected.at_most(self.size()),
            _ => expected,
        }
    }

    /// The offsets that the program uses.
    fn parts(&self) -> [Range<usize>; 2] {
        let size = self.size();
        match size <= 2 * END_LEN || (self.dense && size <= LONGEST_DENSE) {
            true => [0..size, 0..0],
            false => [0..END_LEN, size - END_LEN..size],
        }
    }

    pub fn fill(&self) {
        for part in self.parts() {
            // SAFETY: the part is inside the block, which is live.
            unsafe { ((self.start + part.start) as *mut u8).write_bytes(self.filler, part.len()) };
        }
    }

    /// Whether the used offsets below `limit` all hold `byte`, in an accessible block at `start`.
    pub fn holds(&self, byte: u8, start: usize, limit: usize) -> bool {
        self.parts().into_iter().all(|part| {
            let len = part.end.min(limit).saturating_sub(part.start);
            // SAFETY: those bytes are inside that block.
            let bytes =
                unsafe { core::slice::from_raw_parts((start + part.start) as *const u8, len) };
            len == 0 || (bytes[0] == byte && bytes[1..] == bytes[..len - 1])
        })
    }

    #[track_caller]
    pub fn assert_unchanged(&mut self) {
        self.set_protected(false);
        assert!(
            self.holds(self.filler, self.start, self.size()),
            "{self:x?} changed"
        );
    }

    pub fn set_protected(&mut self, protected: bool) {
        if core::mem::replace(&mut self.protected, protected) == protected {
            return;
        }
        let (page, span) = (pages::page_size(), Span::between(self.start, self.end()));
        let Span { start, len } = match self.request.align() >= page && !self.resized {
            true => span.outer_pages(page),
            false => span.inner_pages(page),
        };
        let access = if protected {
            libc::PROT_NONE
        } else {
            libc::PROT_READ | libc::PROT_WRITE
        };
        // SAFETY: the pages are the block's alone.
        assert_eq!(unsafe { libc::mprotect(start as *mut _, len, access) }, 0);
    }
}
