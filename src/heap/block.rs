//! Where a block lies.

use super::Block;
use crate::sys::pages::Span;

impl Block {
    #[inline(always)]
    pub(crate) fn holds(self, address: usize, len: usize) -> bool {
        let left = self.size.checked_sub(address.wrapping_sub(self.start));
        left.is_some_and(|left| len <= left)
    }

    pub(crate) const fn end(self) -> usize {
        self.start.wrapping_add(self.size)
    }

    pub(crate) const fn span(self) -> Span {
        Span::between(self.start, self.end())
    }

    pub(crate) const fn pages(self, page: usize) -> Span {
        self.span().outer_pages(page)
    }
}
