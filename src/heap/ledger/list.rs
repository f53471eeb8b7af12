//! Queues threaded through the entries of a table.

use crate::heap::space::Table;

/// An entry's place in one queue.
#[derive(Clone, Copy, Default)]
pub(super) struct Link {
    before: Option<u32>,
    after: Option<u32>,
}

/// An entry that can be in several queues at once.
pub(super) trait Linked {
    fn link(&mut self, chain: usize) -> &mut Link;
}

/// A queue that uses link number `CHAIN` of its entries.
#[derive(Clone, Copy, Default)]
pub(super) struct List<const CHAIN: usize> {
    pub first: Option<u32>,
    last: Option<u32>,
}

impl<const CHAIN: usize> List<CHAIN> {
    fn link<T: Linked>(table: &mut Table<T>, entry: Option<u32>) -> Option<&mut Link> {
        Some(table.get_mut(entry? as usize)?.link(CHAIN))
    }

    pub fn push<T: Linked>(&mut self, table: &mut Table<T>, entry: u32) {
        let before = self.last.replace(entry);
        match Self::link(table, before) {
            Some(link) => link.after = self.last,
            None => self.first = self.last,
        }
        if let Some(link) = Self::link(table, self.last) {
            *link = Link {
                before,
                after: None,
            };
        }
    }

    pub fn remove<T: Linked>(&mut self, table: &mut Table<T>, entry: u32) {
        let Some(&mut Link { before, after }) = Self::link(table, Some(entry)) else {
            return;
        };
        match Self::link(table, before) {
            Some(link) => link.after = after,
            None => self.first = after,
        }
        match Self::link(table, after) {
            Some(link) => link.before = before,
            None => self.last = before,
        }
    }
}
