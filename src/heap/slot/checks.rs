//! What is written around a live block and into a freed one, and how a change is noticed.
//!
//! ```text
//! live:  | zero ... 0 | block | canary | zero ... 0 |
//! free:  | zero ............ mark .............. 0 |
//! ```
//!
//! Nothing ever writes non-zero to a slot's last byte, so the byte before any block is zero.
//!
//! # Safety
//! Every function needs its slot or `room`, and the byte before a slot, to be accessible. Those
//! that write need it to be busy.

use core::ops::Range;

use super::bytes::{self, load_before, load_u64, store};
use super::{History, Slot, State};
use crate::heap::class::{BIG_SLOT, CANARY_LEN, SizeClass};
use crate::heap::crypto::{Mac, MacKey, Tag};
use crate::heap::{Block, Fault, FaultKind};
use crate::settings::{Options, Wipe};
use crate::sys::pages::{self, Span, round_up};

/// How much of a slot to read.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Depth {
    /// Of a live slot, the edges of its block. Of a free big one, the mark in its first pages.
    Glance,
    /// All of it.
    Whole,
    /// Even if it never had a block.
    Unused,
}

/// What a freed block holds besides zeroes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Marking {
    None,
    OneWord,
    EveryWord,
}

/// Words of a freed block that all hold one value.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mark {
    span: Span,
    value: u64,
}

/// The checks for the slots of one class.
#[derive(Clone, Copy)]
pub(crate) struct Checks<'a> {
    pub class: SizeClass,
    mac: Mac<'a>,
    canary: bool,
    /// Whether all of a slot is zero but its block, canary and mark.
    pub wipe: bool,
    marking: Marking,
    pub big: bool,
}

impl<'a> Checks<'a> {
    #[inline(always)]
    pub fn new(key: &'a MacKey, options: &Options, class: SizeClass) -> Self {
        let (big, has_bytes) = (class.is_big(), class != SizeClass::EMPTY);
        let wipe = options.wipe == Wipe::All || (options.wipe == Wipe::Small && !big);
        Self {
            class,
            mac: key.mac(),
            canary: options.canary && has_bytes,
            wipe: wipe && has_bytes,
            marking: match () {
                _ if !has_bytes => Marking::None,
                _ if options.poison => Marking::EveryWord,
                _ if big || !wipe => Marking::OneWord,
                _ => Marking::None,
            },
            big,
        }
    }

    /// Whether these are the checks that `usual` gives.
    pub fn are_usual(self) -> bool {
        self.mac.is_fastest() && self.canary && self.wipe && !self.has_marks()
    }

    /// The usual checks for a small slot, as constants.
    ///
    /// # Safety
    /// The MAC of `key` `is_fastest`.
    #[inline(always)]
    pub unsafe fn usual(key: &'a MacKey, class: SizeClass) -> Self {
        Self {
            class,
            // SAFETY: the caller's promise.
            mac: unsafe { key.fastest_mac() },
            canary: true,
            wipe: true,
            marking: Marking::None,
            big: false,
        }
    }

    /// The same slot, which is of this class, with whatever the compiler knows of that.
    #[inline(always)]
    pub unsafe fn own(self, slot: Slot) -> Slot {
        let class = self.class;
        Slot { class, ..slot }
    }

    pub fn tag(self, address: usize) -> Tag {
        self.mac.tag(address, 0)
    }

    /// A secret one of `choices`, which is always the same for one `name`.
    #[inline(always)]
    pub fn fixed_choice(self, name: usize, choices: usize) -> usize {
        let [secret, _] = self.mac.tag(name, usize::MAX);
        ((u128::from(secret) * choices as u128) >> 64) as usize
    }

    /// The canary of any block at `address`.
    pub fn canary(self, address: usize) -> u64 {
        Self::canary_from(self.tag(address))
    }

    /// Seven secret bytes and a zero. The first is never zero or ASCII, so text that runs over always
    /// changes it. The zero ends a string that is read too far, and may be the slot's last byte.
    pub fn canary_from([low, _]: Tag) -> u64 {
        (low >> 8) | 0x80
    }

    /// Readies a slot's new block: its canary, and the zero before it.
    #[inline(always)]
    pub unsafe fn arm(self, slot: Slot, block: Block, canary: u64) {
        // SAFETY: both places are inside the slot.
        unsafe {
            if self.canary && !self.wipe && block.start != slot.start {
                store(block.start - 1, 0_u8);
            }
            if self.canary {
                store(block.end(), canary);
            }
        }
    }

    /// Writes as much of the canary as fits in `room`, which is zero outside the block.
    pub unsafe fn arm_within(self, block: Block, room: Span) {
        let canary = self.canary(block.start).to_le_bytes();
        for (address, byte) in (block.end()..room.end()).zip(canary) {
            if self.canary {
                // SAFETY: the address is inside `room`.
                unsafe { store(address, byte) };
            }
        }
    }

    /// Detects a change to the canary or the byte before the block. Misses reads.
    #[inline(always)]
    unsafe fn edges_are_intact(self, block: Block, tag: Tag) -> bool {
        // SAFETY: both reads are inside the slot, or of the byte before it.
        !self.canary
            || unsafe {
                load_u64(block.end()) == Self::canary_from(tag) && load_before(block.start) == 0
            }
    }

    /// As `edges_are_intact`, and with `wipe`, detects a change to any other part of the slot but
    /// zeroes written over zeroes.
    #[inline(always)]
    pub unsafe fn surroundings_are_intact(
        self,
        slot: Slot,
        state: State,
        block: Block,
        tag: Tag,
    ) -> bool {
        let (used, before) = (slot.footprint(block), block.start - slot.start);
        let rest = |start, len| Span { start, len };
        let after = rest(block.start + used, slot.span().len - used - before);
        // SAFETY: every read is inside the slot, or of the byte before it.
        unsafe {
            self.edges_are_intact(block, tag)
                && (!(self.canary && self.wipe)
                    || (bytes::is_zero_from(state.size_bits(), after.start)
                        && (slot.class.is_tiny()
                            || (bytes::is_zero_or_empty(rest(slot.start, before))
                                && bytes::is_zero_or_empty(after)))))
        }
    }

    /// All that `surroundings_are_intact` reads around `block`.
    pub fn room(self, slot: Slot, block: Block) -> Span {
        match self.wipe {
            true => Span::between(slot.start.min(block.start - 1), slot.span().end()),
            false => Span::between(block.start - 1, block.end() + CANARY_LEN),
        }
    }

    /// Says what has changed in `room`, which was zero but for `block` and its canary.
    #[inline(never)]
    pub unsafe fn examine_room(self, block: Block, room: Span) -> Option<Fault> {
        let canary = self.canary(block.start).to_le_bytes();
        let expected = |address: usize| canary.get(address.wrapping_sub(block.end())).copied();
        let canary_end = room.end().min(block.end() + CANARY_LEN);
        // SAFETY: every range is inside `room`.
        unsafe {
            let changed = |range| changes(range, |address| expected(address).unwrap_or(0));
            let fault = |kind, range| Some(Fault::damage(kind, changed(range)?, Some(block)));
            if !self.canary {
                None
            } else if changed(block.end()..canary_end).is_some()
                || !bytes::is_any_zero(Span::between(canary_end, room.end()))
            {
                fault(FaultKind::Overflow, block.end()..room.end())
            } else if !bytes::is_any_zero(Span::between(room.start, block.start)) {
                fault(FaultKind::Underflow, room.start..block.start)
            } else {
                None
            }
        }
    }

    /// Removes the canary of a block that is about to become `new_size` long, and what it loses.
    #[inline(always)]
    pub unsafe fn disarm(self, block: Block, new_size: usize) {
        // SAFETY: the bytes are the block's and its canary's.
        unsafe {
            store(block.end(), 0_u64);
            if self.wipe && new_size < block.size {
                bytes::wipe_used_pages(Span::between(block.start + new_size, block.end()));
            }
        }
    }

    /// Erases a freed block and its canary.
    #[inline(always)]
    pub unsafe fn erase(self, slot: Slot, block: Block) {
        let (start, len) = (block.start, slot.footprint(block));
        // SAFETY: the footprint is inside the slot.
        unsafe {
            match (self.wipe, self.big) {
                (true, false) => bytes::wipe(Span { start, len }),
                (true, true) => bytes::wipe_used_pages(Span { start, len }),
                (false, _) if self.canary => store(block.end(), 0_u64),
                (false, _) => {}
            }
        }
    }

    /// Zeroes a slot that was damaged, but for its last byte, where the next one's damage may show.
    pub unsafe fn clear(slot: Slot) {
        // SAFETY: the bytes are the slot's.
        unsafe { bytes::wipe_used_pages(Span::between(slot.start, slot.span().end() - 1)) }
    }

    /// A slot's last byte is also the byte before the next one's block. For a program that carries on,
    /// this zeroes it again, or its damage would be blamed on the other slot too.
    pub unsafe fn mend_borders(slot: Slot, fault: &Fault) {
        for border in [slot.start - 1, slot.span().end() - 1] {
            if fault
                .changed
                .as_ref()
                .is_some_and(|it| it.contains(&border))
            {
                // SAFETY: the byte has just been read, and no block ever covers it.
                unsafe { store(border, 0_u8) };
            }
        }
    }

    /// The mark of a freed block. No byte of it is zero or ASCII, and it is not a valid pointer even where
    /// the top byte is ignored. One word lies in the block's first page, which is resident anyway.
    #[inline(always)]
    pub fn mark_of(self, slot: Slot, block: Block, tag: impl FnOnce() -> Tag) -> Option<Mark> {
        if self.marking == Marking::None {
            return None;
        }
        let [_, high] = tag();
        // A length that is the same for all of a class keeps the branches predictable.
        let (mut start, mut len) = (slot.start, slot.span().len - CANARY_LEN);
        if self.marking == Marking::OneWord {
            let bytes = round_up(block.size, 8);
            let words = bytes.min(if self.big {
                4096 - block.start % 4096
            } else {
                bytes
            }) / 8;
            (start, len) = (
                block.start + 8 * ((high as u32 as usize * words) >> 32),
                bytes.min(8),
            );
        }
        let (span, value) = (Span { start, len }, high | 0x8080_8080_8080_8080);
        Some(Mark { span, value })
    }

    pub fn has_marks(self) -> bool {
        self.marking != Marking::None
    }

    /// The mark that a vacant slot holds.
    #[inline(always)]
    pub fn mark_in(self, slot: Slot, state: State) -> Option<Mark> {
        (self.has_marks() && state.history() == Some(History::Freed)).then_some(())?;
        let block = slot.block(state);
        self.mark_of(slot, block, || self.tag(block.start))
    }

    /// Comes before a vacant slot is read whole. One call maps the pages that a big one lacks.
    #[inline(always)]
    pub fn expect_reading(self, slot: Slot, state: State) {
        if self.big && self.wipe && state.history() != Some(History::Freed) {
            pages::populate_for_reading(slot.span().outer_pages(4096));
        }
    }

    /// Detects writes after free. Misses a write of zeroes that misses the mark, and without
    /// `wipe`, any write that does.
    #[inline(always)]
    pub unsafe fn vacancy_is_intact(self, slot: Span, mark: Option<Mark>, depth: Depth) -> bool {
        // SAFETY: every read is inside the slot.
        unsafe {
            let Some(Mark { span, value }) = mark else {
                return !self.wipe || bytes::is_zero(slot);
            };
            if self.big && depth == Depth::Glance {
                return bytes::is_filled(
                    Span {
                        len: span.len.min(2 * BIG_SLOT),
                        ..span
                    },
                    value,
                );
            }
            bytes::is_filled(span, value)
                && (!self.wipe
                    || (bytes::is_any_zero(Span::between(slot.start, span.start))
                        && bytes::is_any_zero(Span::between(span.end(), slot.end()))))
        }
    }

    /// The check that suits a slot which is vacant or live, as `state` says.
    #[inline(always)]
    pub unsafe fn slot_is_intact(self, slot: Slot, state: State, depth: Depth) -> bool {
        let block = slot.block(state);
        // SAFETY: the caller's promise.
        unsafe {
            match state.is_in_use() {
                false => self.vacancy_is_intact(slot.span(), self.mark_in(slot, state), depth),
                true if depth == Depth::Glance => {
                    self.edges_are_intact(block, self.tag(block.start))
                }
                true => self.surroundings_are_intact(slot, state, block, self.tag(block.start)),
            }
        }
    }

    /// Says what changed in a slot whose vacancy is not intact.
    #[cold]
    pub unsafe fn describe_vacancy(self, slot: Slot, state: State) -> Fault {
        let Mark { span, value } = self.mark_in(slot, state).unwrap_or_default();
        let expected = |address: usize| match span.contains(address) {
            true => value.to_le_bytes()[address % 8],
            false => 0,
        };
        let checked = if self.wipe { slot.span() } else { span };
        let checked = checked.start..checked.end();
        // SAFETY: the range is inside the slot.
        let changed = unsafe { changes(checked.clone(), expected) }.unwrap_or(checked);
        match state.has_block() {
            true => Fault::damage(FaultKind::WriteAfterFree, changed, Some(slot.block(state))),
            // Only a write that left some other block can have come here.
            false => Fault::damage(FaultKind::Overflow, changed, None),
        }
    }

    /// Detects a write to the former `block`, whose pages `span` were left accessible and zero.
    pub unsafe fn examine_zeroes(span: Span, block: Block) -> Option<Fault> {
        // SAFETY: the caller vouches for the span.
        unsafe {
            if bytes::is_zero_or_empty(span) {
                return None;
            }
            let changed = changes(span.start..span.end(), |_| 0)?;
            Some(Fault::damage(
                FaultKind::WriteAfterFree,
                changed,
                Some(block),
            ))
        }
    }
}

impl Mark {
    #[inline(always)]
    pub unsafe fn write(self) {
        // SAFETY: a mark is inside its slot.
        unsafe { bytes::fill(self.span, self.value) }
    }

    #[inline(always)]
    pub unsafe fn remove(self) {
        // SAFETY: a mark is inside its slot.
        unsafe { bytes::fill(self.span, 0) }
    }
}

/// From the first to the last byte of `range` that is not as expected.
unsafe fn changes(range: Range<usize>, expected: impl Fn(usize) -> u8) -> Option<Range<usize>> {
    // SAFETY: the caller vouches for the range.
    let mut changed = range.filter(|&at| unsafe { load_before(at + 1) } as u8 != expected(at));
    let first = changed.next()?;
    Some(first..changed.next_back().unwrap_or(first) + 1)
}
