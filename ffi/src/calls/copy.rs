//! The functions that copy or fill memory and strings. What they will touch is known beforehand.

use super::unhooked::{self, length};
use crate::malloc::system::refuse;
use crate::raw::{self, Access, Glance};

/// What a call does, in bytes: it keeps the start of `to`, copies from `from`, and fills the rest.
#[derive(Clone, Copy)]
pub(super) struct Copying {
    to: usize,
    from: usize,
    kept: usize,
    copied: usize,
    /// All of `to` that it touches.
    written: usize,
    /// What is copied, and the NUL at which it stops.
    read: usize,
    /// The size of a character.
    unit: usize,
    filler: usize,
    has_source: bool,
    is_string: bool,
    result: usize,
}

impl Copying {
    #[inline(always)]
    pub fn array<Unit>(to: usize, from: usize, len: usize) -> Self {
        let unit = size_of::<Unit>();
        let bytes = len.saturating_mul(unit);
        Self {
            to,
            from,
            kept: 0,
            copied: bytes,
            written: bytes,
            read: bytes,
            unit,
            filler: 0,
            has_source: true,
            is_string: false,
            result: to,
        }
    }

    #[inline(always)]
    pub fn fill<Unit>(to: usize, filler: usize, len: usize) -> Self {
        Self {
            copied: 0,
            read: 0,
            filler,
            has_source: false,
            ..Self::array::<Unit>(to, 0, len)
        }
    }

    /// A string, or `most` characters of it, and a NUL.
    ///
    /// # Safety
    /// Those characters can be read.
    #[inline(always)]
    pub unsafe fn string<Unit: Default + PartialEq>(
        to: usize,
        from: usize,
        most: Option<usize>,
    ) -> Self {
        // SAFETY: the caller's promise.
        let (len, unit) = (unsafe { length::<Unit>(from, most) }, size_of::<Unit>());
        Self {
            written: (len + 1) * unit,
            read: (len + usize::from(most != Some(len))) * unit,
            is_string: true,
            ..Self::array::<Unit>(to, from, len)
        }
    }

    /// A string, cut off or padded with NULs to `len` characters.
    ///
    /// # Safety
    /// As for `string`.
    #[inline(always)]
    pub unsafe fn field<Unit: Default + PartialEq>(to: usize, from: usize, len: usize) -> Self {
        Self {
            written: len.saturating_mul(size_of::<Unit>()),
            // SAFETY: the caller's promise.
            ..unsafe { Self::string::<Unit>(to, from, Some(len)) }
        }
    }

    /// As `string`, but after the string that `to` holds.
    ///
    /// # Safety
    /// Both strings can be read.
    #[inline(always)]
    pub unsafe fn suffix<Unit: Default + PartialEq>(
        to: usize,
        from: usize,
        most: Option<usize>,
    ) -> Self {
        // SAFETY: the caller's promise.
        let (len, suffix) = unsafe {
            (
                length::<Unit>(to, None),
                Self::string::<Unit>(to, from, most),
            )
        };
        let kept = len * suffix.unit;
        Self {
            kept,
            written: kept + suffix.written,
            ..suffix
        }
    }

    /// For the functions that return the end of what they copied.
    #[inline(always)]
    pub fn giving_end(self) -> Self {
        let result = self.to.wrapping_add(self.copied);
        Self { result, ..self }
    }

    #[inline(always)]
    pub fn surely_fits(&self, heap: Glance) -> bool {
        heap.holds((self.to, self.written))
            && (!self.has_source || heap.holds((self.from, self.read)))
    }

    /// Reports a range that leaves its block. `None` means that the next definition is to make the
    /// call. Where there is none, or the call must be cut short, it is made here.
    ///
    /// # Safety
    /// The caller answers for the ranges.
    #[inline(never)]
    pub unsafe fn check_closely(&self, room: usize, has_next: bool) -> Option<usize> {
        let read = || raw::check_copy(self.from, self.read, Access::Read);
        // A string that has no end in its block is the cause of whatever else goes wrong.
        let readable = self.is_string.then(read);
        let writable = raw::check_copy(self.to, self.written, Access::Write);
        let readable = readable.unwrap_or_else(read);
        if has_next && (writable, readable) == (self.written, self.read) {
            return None;
        }
        // glibc's message about the room names neither block nor caller, so ours went first.
        if self.written / self.unit > room {
            refuse(c"guarder: buffer overflow detected\n");
        }
        // SAFETY: the caller's promise, and these ranges are no longer.
        unsafe { self.carry_out(writable, readable) };
        Some(self.result)
    }

    /// A string that is cut short still ends in NUL.
    unsafe fn carry_out(&self, writable: usize, readable: usize) {
        let whole = |bytes: usize| bytes - bytes % self.unit;
        let (to, end) = (self.to as *mut u8, whole(writable));
        let is_cut = self.is_string && end < self.written;
        let text_end = end.saturating_sub(if is_cut { self.unit } else { 0 });
        let kept = self.kept.min(text_end);
        let copied = whole(self.copied.min(readable)).min(text_end - kept);
        // SAFETY: all lies within `writable` and `readable`.
        unsafe {
            unhooked::copy(to.add(kept), self.from as _, copied);
            for at in kept + copied..end {
                to.add(at)
                    .write_volatile((self.filler >> (at % self.unit * 8)) as u8);
            }
        }
    }
}
