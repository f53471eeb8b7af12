//! The checked bytes around a large block.
//!
//! The kernel rounds lengths up, so a program that discards a page-aligned block, or maps a file
//! over it, takes the canary with it. A secret *witness* at the end of that page tells this from an
//! overflow. Misses zeroes that run to the end of the page, and in a forked child, whose copy of any
//! block may have been wiped, zeroes over the whole canary.

use super::checks;
use super::record::{Held, Phase};
use crate::heap::cache::Local;
use crate::heap::class::CANARY_LEN;
use crate::heap::slot::bytes;
use crate::sys::pages::{self, Access, Advice, Span, round_up};

impl Held<'_> {
    /// The rest of the page in which the block ends.
    fn rest_of_page(&self) -> Span {
        let end = self.record.block().end();
        Span::between(end, round_up(end, self.heap.page))
    }

    /// Where the witness is, and what.
    fn witness(&self) -> Option<(usize, u64)> {
        let rest = self.rest_of_page();
        let value = || checks(self.heap).fixed_choice(rest.start, usize::MAX) as u64;
        (self.is_aligned && rest.len >= CANARY_LEN + 8).then(|| (rest.end() - 8, value()))
    }

    /// # Safety
    /// The block lies in the open pages, which are plain and, unless they are dirty, zero outside it.
    pub unsafe fn arm(&self) {
        let block = self.record.block();
        // SAFETY: all of this is in the block's room.
        unsafe {
            if self.is_dirty {
                bytes::wipe_used_pages(Span::between(self.open.start, block.start));
                bytes::wipe_used_pages(Span::between(block.end(), self.open.end()));
            }
            checks(self.heap).arm_within(block, self.room(self.heap.page));
            self.witness().inspect(|it| bytes::store(it.0, it.1));
        }
    }

    /// Records any damage around a live block. False if there is some, or if the program has taken
    /// the last page away, which its advice may have done to any block of a parent process.
    pub fn check(&mut self, local: &mut Local) -> bool {
        let (heap, rest) = (self.heap, self.rest_of_page());
        let (last, mut room) = (rest.outer_pages(heap.page), self.room(heap.page));
        let mut may_be_replaced = self.is_aligned && rest.len > 0;
        // SAFETY: the pages are held, and one that may have been altered is tried before it is read.
        unsafe {
            if may_be_replaced || self.forks != heap.shared.large.forks() {
                let is_readable = pages::protect(self.open, Access::ReadWrite).is_ok()
                    && (rest.len == 0 || pages::is_readable(last.start));
                let witness = self.witness().filter(|_| is_readable);
                if let Some((at, _)) = witness.filter(|it| bytes::load_u64(it.0) == it.1) {
                    (room, may_be_replaced) = (Span::between(room.start, at), false);
                } else if !is_readable || (rest.len > 0 && bytes::is_any_zero(rest)) {
                    return false;
                }
            }
            let Some(fault) = checks(heap).examine_room(self.record.block(), room) else {
                return self.phase != Phase::Damaged;
            };
            // Only a file or shared memory can have brought other bytes, and those refuse this advice.
            let is_damage = !may_be_replaced
                || (pages::advise(last, Advice::ZeroInChildren).is_ok()
                    && pages::heeds(Advice::ZeroInChildren))
                || self.is_plain(last.start, heap.page);
            if is_damage && core::mem::replace(&mut self.phase, Phase::Damaged) != Phase::Damaged {
                heap.record(local, fault);
            }
        }
        false
    }
}
