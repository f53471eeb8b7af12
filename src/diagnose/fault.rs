//! What a report says of the bytes that a fault concerns.

use core::fmt;

use super::{Access, Fault, FaultKind};

impl Fault {
    /// `None` if the backtrace has to do with the bug. Otherwise it is that of whichever call
    /// happened to look, and this number is all that tells such bugs apart: the word of a freed
    /// block that was written. A block's size would not do, since one bug meets blocks of many.
    pub(super) fn late_mark(&self) -> Option<usize> {
        /// Words beyond these are more likely elements of an array than fields.
        const FIELDS: usize = 32;
        let offset = self.block.and_then(|it| self.address.checked_sub(it.start));
        match self.kind {
            FaultKind::WriteAfterFree => Some(offset.map_or(FIELDS, |it| FIELDS.min(it / 8))),
            _ => self.found_in_passing.then_some(0),
        }
    }

    /// A line that says which bytes were touched, counted from the block's start. It never shows
    /// their values, from which a canary could be worked out.
    pub(super) fn write_bytes_concerned(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        let Some(block) = self.block else {
            return Ok(());
        };
        let verb = match (self.access, &self.changed) {
            (Some(Access::Read), _) => "tried to read",
            (Some(Access::Write), _) => "tried to write",
            (None, Some(_)) => "changed",
            (None, None) if self.address == block.start => return Ok(()),
            (None, None) => "pointed at",
        };
        let bytes = self.changed.as_ref().or(self.requested.as_ref());
        let (first, end) = bytes.map_or((self.address, self.address + 1), |it| (it.start, it.end));
        let offset = |address: usize| address as i128 - block.start as i128;
        let [first, last] = [first, end - 1].map(|it| offset(it).min(i64::MAX.into()) as i64);
        match first == last {
            true => writeln!(out, "  the program {verb} byte {first} of the block"),
            false => writeln!(
                out,
                "  the program {verb} bytes {first} to {last} of the block"
            ),
        }
    }
}
