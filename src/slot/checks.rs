//! What is written around a live block and into a freed one, and how a change is noticed.
//!
//! ```text
//! live:  | zero ... 0 | block | canary | zero ... 0 |
//! free:  | zero ............ mark .............. 0 |
//! ```
//!
//! Nothing ever writes non-zero to a slot's last byte, so the byte before any block is zero. Nor,
//! under `wipe`, is that byte zeroed unread, which would hide an underflow of the next slot's block.
//!
//! # Safety
//! Every function needs the slot or block, and the byte before it, to be accessible. Those that
//! write need it to be `Busy`.

use core::ops::Range;
use core::ptr;

use super::bytes::{self, load_u8, load_u64, store};
use super::{Slot, State, Word};
use crate::crypto::{Mac, MacKey, Tag};
use crate::diagnose::{Block, Fault, FaultKind};
use crate::ledger::{ALIGN, CANARY_LEN, Classes};
use crate::settings::Options;
use crate::sys::pages::{Span, round_down};

/// How much of a free slot to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Depth {
    /// Its mark if it has one, and otherwise all of it.
    Mark,
    Whole,
    /// All of it, even if its pages were released and must be faulted in.
    Released,
}

#[derive(Clone, Copy)]
pub(crate) struct Checks {
    mac: Mac<'static>,
    /// Odd and secret.
    scatter: u64,
    canary: bool,
    wipe: bool,
}

/// The first byte is never zero or ASCII, so text that runs over always changes it. The last is
/// zero, so a string that is read too far ends there.
#[inline(always)]
const fn canary([low, _]: Tag) -> u64 {
    (low >> 8) | 0x80
}

impl Checks {
    pub fn new(mac: Mac<'static>, options: &Options) -> Self {
        #[cfg(target_arch = "x86_64")]
        super::avx2::detect();
        Self {
            mac,
            scatter: mac.tag(0, 0)[0] | 1,
            canary: options.canary,
            wipe: options.wipe,
        }
    }

    #[inline(always)]
    pub fn mac(&self) -> Mac<'static> {
        self.mac
    }

    /// A copy whose use on a small slot makes no call.
    ///
    /// # Safety
    /// `key` is these checks', and `is_fastest`. `wipe` is what `wipes` says.
    #[inline(always)]
    pub unsafe fn usual(self, key: &MacKey, wipe: bool) -> Self {
        // SAFETY: the caller's promise; these checks borrow the same key for good.
        let mac = unsafe { (*ptr::from_ref(key)).fastest_mac() };
        Self { mac, wipe, ..self }
    }

    /// A copy that is compiled knowing that canaries are on, as they must be.
    #[inline(always)]
    pub fn with_canary(self) -> Self {
        let canary = true;
        Self { canary, ..self }
    }

    #[inline(always)]
    pub fn wipes(&self) -> bool {
        self.wipe
    }

    #[inline(always)]
    pub fn tag(&self, block: Block) -> Tag {
        self.mac.tag(block.start, block.size)
    }

    /// Readies a slot's new block: its canary, and the zero before it.
    #[inline(always)]
    pub unsafe fn arm(&self, slot: Slot, block: Block) {
        // SAFETY: both places are inside the slot.
        unsafe {
            if !self.wipe && block.start != slot.start {
                store(block.start - 1, 0_u8);
            }
            if self.canary {
                let (canary, place) = (canary(self.tag(block)), block.end());
                match self.wipe {
                    true => bytes::set_bits(place, canary),
                    false => store(place, canary),
                }
            }
        }
    }

    /// Writes as much of the canary as fits in `room`. The byte before the block is zero already.
    pub unsafe fn arm_within(&self, block: Block, room: Span) {
        let canary = canary(self.tag(block)).to_le_bytes().into_iter();
        for (address, byte) in (block.end()..room.end())
            .zip(canary)
            .filter(|_| self.canary)
        {
            // SAFETY: the address is inside `room`.
            unsafe { store(address, byte) };
        }
    }

    /// Detects overflows and underflows. Misses reads, and writes that skip the checked bytes.
    #[inline(always)]
    pub unsafe fn edges_are_intact(&self, block: Block, tag: Tag) -> bool {
        // SAFETY: the footprint is inside the slot.
        !self.canary
            || unsafe {
                load_u64(block.end()) == canary(tag)
                    && load_u8(block.start - 1) | load_u8(self.last_checked(block)) == 0
            }
    }

    /// The last byte that `erase` zeroes: that of the footprint, or without `wipe` of the canary.
    #[inline(always)]
    fn last_checked(&self, block: Block) -> usize {
        (block.end() + CANARY_LEN - 1) | (usize::from(self.wipe) * (ALIGN - 1))
    }

    /// As `edges_are_intact`, but reads only within `room`, and says what changed.
    pub unsafe fn examine_edges(&self, block: Block, room: Span) -> Option<Fault> {
        self.canary.then_some(())?;
        let canary = canary(self.tag(block)).to_le_bytes();
        let after = block.end()..room.end().min(self.last_checked(block) + 1);
        let before = room.start.max(block.start - 1)..block.start;
        // SAFETY: both ranges are inside `room`.
        let (kind, changed) = unsafe {
            let overflow = changes(after, |address| {
                canary.get(address - block.end()).copied().unwrap_or(0)
            });
            let overflow = overflow.map(|changed| (FaultKind::Overflow, changed));
            overflow.or_else(|| Some((FaultKind::Underflow, changes(before, |_| 0)?)))?
        };
        Some(Fault::damage(kind, changed, Some(block)))
    }

    /// Removes the canary of a block that is about to become `new_size` long, and what it loses.
    #[inline]
    pub unsafe fn disarm(&self, block: Block, new_size: usize) {
        // SAFETY: the bytes are the block's and its canary's.
        unsafe {
            store(block.end(), 0_u64);
            if self.wipe && new_size < block.size {
                bytes::wipe_long(Span::between(block.start + new_size, block.end()));
            }
        }
    }

    /// Erases a freed block. `big` tells which kind of slot it is in.
    #[inline(always)]
    pub unsafe fn erase(&self, block: Block, tag: Tag, big: bool) {
        let footprint = Span {
            start: block.start,
            len: Classes::footprint(block.size),
        };
        // SAFETY: the footprint is inside the slot, and the mark inside the footprint.
        unsafe {
            match (self.wipe, big) {
                (true, false) => return bytes::wipe(footprint),
                (true, true) => bytes::wipe_long(footprint),
                (false, _) => store(block.end(), 0_u64),
            }
            let (place, value) = self.mark_of(block, tag, big);
            store(place, value);
        }
    }

    /// Erases a damaged block and nothing around it, where there may be damage still to report.
    #[cold]
    pub unsafe fn erase_contents(&self, block: Block) {
        if self.wipe {
            // SAFETY: the bytes are the block's.
            unsafe { bytes::wipe_long(Span::between(block.start, block.end())) };
        }
    }

    /// Where in a freed block its mark lies, and its value: no byte is zero, and it is not a valid
    /// pointer even where the top byte is ignored.
    #[inline(always)]
    fn mark_of(&self, block: Block, [_, high]: Tag, big: bool) -> (usize, u64) {
        // A store whose address waits for AES stalls the loads after it, so a small slot's place,
        // which is one of few, comes from a keyed multiplication.
        let fraction = match big {
            true => high as u32,
            false => ((block.start as u64).wrapping_mul(self.scatter) >> 32) as u32,
        };
        let place = (fraction as usize * block.size.div_ceil(8)) >> 32;
        (block.start + place * 8, high | 0x0181_0101_0101_0101)
    }

    #[inline(always)]
    pub unsafe fn unmark(mark: Option<(usize, u64)>) {
        if let Some((place, _)) = mark {
            // SAFETY: a mark is inside its slot.
            unsafe { store(place, 0_u64) };
        }
    }

    /// The mark of a slot that is `Free` or `Fresh`, if it has one.
    #[inline(always)]
    pub fn mark(&self, slot: Slot, word: Word, big: bool) -> Option<(usize, u64)> {
        let block = slot.block(word);
        ((big || !self.wipe) && word.state() == State::Free)
            .then(|| self.mark_of(block, self.tag(block), big))
    }

    /// Whether a slot that is `Free` or `Fresh` must be zero, apart from any mark. One that never
    /// had a block is not read: a read fault before the write fault would cost half as much again.
    #[inline(always)]
    pub fn must_be_zero(&self, word: Word) -> bool {
        self.wipe && word != Word::FRESH
    }

    /// Whether a slot that is `Free` or `Fresh` is known to be zero once it is verified.
    #[inline(always)]
    pub fn leaves_zero(&self, word: Word) -> bool {
        self.wipe || word == Word::FRESH
    }

    /// Detects writes after free. Misses a write of zeroes that misses the mark, and without
    /// `wipe`, any write that does.
    #[inline(always)]
    pub unsafe fn vacancy_is_intact(
        &self,
        slot: Slot,
        word: Word,
        mark: Option<(usize, u64)>,
        depth: Depth,
    ) -> bool {
        let span = slot.span();
        // SAFETY: every read is inside the slot.
        unsafe {
            let Some((place, value)) = mark else {
                return !self.must_be_zero(word) || bytes::is_zero(span);
            };
            let piece = round_down(place, ALIGN);
            load_u64(place) == value
                && (!self.wipe
                    || depth == Depth::Mark
                    || (load_u64(place ^ 8) == 0
                        && bytes::is_long_zero(Span::between(span.start, piece))
                        && bytes::is_long_zero(Span::between(piece + ALIGN, span.end()))))
        }
    }

    /// Says what changed in a slot whose vacancy is not intact.
    #[cold]
    pub unsafe fn describe_vacancy(&self, slot: Slot, word: Word) -> Fault {
        let (place, value) = self.mark(slot, word, slot.is_big()).unwrap_or_default();
        let expected = |address: usize| {
            let in_mark = value
                .to_le_bytes()
                .get(address.wrapping_sub(place))
                .copied();
            in_mark.unwrap_or(0)
        };
        let checked = match self.wipe {
            true => slot.start..slot.span().end(),
            false => place..place + 8,
        };
        // SAFETY: the range is inside the slot.
        let changed = unsafe { changes(checked.clone(), expected) }.unwrap_or(checked);
        let block = word.has_block().then(|| slot.block(word));
        Fault::damage(FaultKind::WriteAfterFree, changed, block)
    }

    /// Detects a write to the former `block`, whose pages `span` were left accessible and zero.
    pub unsafe fn examine_zeroes(span: Span, block: Block) -> Option<Fault> {
        // SAFETY: the caller vouches for the span.
        let changed = unsafe {
            (!bytes::is_long_zero(span)).then(|| changes(span.start..span.end(), |_| 0))??
        };
        Some(Fault::damage(
            FaultKind::WriteAfterFree,
            changed,
            Some(block),
        ))
    }
}

/// From the first to the last byte of `range` that is not as expected.
unsafe fn changes(range: Range<usize>, expected: impl Fn(usize) -> u8) -> Option<Range<usize>> {
    // SAFETY: the caller vouches for the range.
    let mut changed = range.filter(|&address| unsafe { load_u8(address) } != expected(address));
    let first = changed.next()?;
    Some(first..changed.next_back().unwrap_or(first) + 1)
}
