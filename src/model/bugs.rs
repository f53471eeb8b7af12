//! Bugs that the program commits on purpose, and the reports that they must bring.

use core::ops::Range;
use std::vec::Vec;

use super::block::Owned;
use super::program::Program;
use super::script::{Bug, FAMILIES};
use crate::diagnose::{Fault, FaultKind};
use crate::heap::class::footprint;
use crate::heap::slot::History;
use crate::heap::{Expected, Owner, Phase, Request};
use crate::sys::pages::{is_readable, page_size};

/// The stray writes so far. One at a time is unreported, so that each report has one cause.
#[derive(Default)]
pub(super) struct Damage {
    written: Vec<Range<usize>>,
    unreported: Option<Stray>,
}

#[derive(Debug)]
struct Stray {
    bug: Bug,
    block: Owned,
}

/// What the heap makes of a block.
#[derive(PartialEq)]
enum State {
    Live,
    Damaged,
    /// With a mark, or inaccessible.
    Free,
    Released,
    Lost,
}

impl Damage {
    pub fn is_none(&self) -> bool {
        self.written.is_empty()
    }

    /// Insists that each fault names a byte that the program should not have written.
    #[track_caller]
    pub fn account_for(&mut self, faults: impl IntoIterator<Item = Fault>) {
        for fault in faults {
            let is_true = self
                .written
                .iter()
                .any(|bytes| bytes.contains(&fault.address));
            assert!(is_true, "false report: {fault:x?}");
            self.unreported = None;
        }
    }

    /// Without `wipe`, a new block zeroes its last checked bytes unread.
    pub fn forget_if_just_behind(&mut self, new: &Owned) {
        let end = new.start + footprint(new.size());
        self.unreported
            .take_if(|stray| stray.bug == Bug::Underflow && stray.block.start == end);
    }
}

impl Program<'_> {
    pub fn commit(&mut self, bug: Bug, which: usize, detail: usize) {
        let block = match bug {
            Bug::DoubleFree | Bug::WriteAfterFree => self.freed.iter().rev().cycle().nth(which),
            _ => self.pick(which).map(|index| &self.live[index]),
        };
        let Some(&block) = block.filter(|_| self.damage.unreported.is_none()) else {
            return;
        };
        let (start, size, options) = (block.start, block.size(), &self.heap.options);
        let not_a_block = [FaultKind::InvalidFree, FaultKind::DoubleFree];
        match bug {
            Bug::DoubleFree | Bug::InteriorFree | Bug::ForeignFree => {
                let address = match bug {
                    Bug::DoubleFree => start,
                    Bug::InteriorFree => start + detail % (size + 1),
                    _ => start ^ ((detail >> 7) << (detail % 64)),
                };
                let is_known = self.waiting() == Some(address);
                if !self.ends.contains_key(&address) {
                    self.misuse(
                        address,
                        block.expected(),
                        detail,
                        &not_a_block[is_known.into()..],
                    );
                }
            }
            Bug::WrongSize => {
                let expected = Expected::new(block.family);
                let expected = match detail % 3 {
                    0 => expected.exactly(size ^ (1 << (detail / 3 % 40))),
                    1 if options.strict_delete && size > 0 => expected.at_most(detail % size),
                    _ => expected.at_most(size + 1 + detail / 3),
                };
                self.misuse(start, expected, detail, &[FaultKind::SizeMismatch]);
            }
            Bug::WrongFamily => {
                let (family, state) = (FAMILIES[detail % 3], self.state_of(&block));
                if options.strict_delete && family != block.family && state != Some(State::Damaged)
                {
                    self.misuse(
                        start,
                        Expected::new(family),
                        detail,
                        &[FaultKind::FamilyMismatch],
                    );
                }
            }
            Bug::Overflow | Bug::Underflow => {
                let address = if bug == Bug::Overflow {
                    block.end()
                } else {
                    start - 1
                };
                let is_sound = matches!(self.state_of(&block), Some(State::Live));
                if options.canary && is_sound && (size > 0 || bug == Bug::Overflow) {
                    self.write_astray(bug, block, address..address + 1, detail);
                    if bug == Bug::Underflow && detail & 256 != 0 {
                        self.free_block_before(start);
                    }
                }
            }
            Bug::WriteAfterFree => {
                // Without `wipe` only the mark is checked, so the write must cover the block.
                let place = start + detail % size.max(1);
                match self.state_of(&block).filter(|_| size > 0) {
                    Some(State::Free | State::Released) if block.wiped => {
                        self.write_astray(bug, block, place..place + 1, detail);
                    }
                    Some(State::Free) if size < 1 << 20 => {
                        self.write_astray(bug, block, start..block.end(), detail);
                    }
                    _ => {}
                }
            }
        }
    }

    /// Its slot may end with the byte before `start`.
    fn free_block_before(&mut self, start: usize) {
        let before = self
            .ends
            .range(..start)
            .next_back()
            .map(|(&start, _)| start);
        if let Some(index) = self
            .live
            .iter()
            .position(|block| Some(block.start) == before)
        {
            self.free(index);
        }
    }

    /// `None` if the heap has forgotten `block`.
    fn state_of(&self, block: &Owned) -> Option<State> {
        let (status, found) = self.heap.look_up(block.start)?;
        let state = match self.heap.owner(block.start) {
            Owner::Slot(slot) => match slot.state().load() {
                state if state.is_damaged() => State::Damaged,
                state if state.is_in_use() => State::Live,
                state if state.history() == Some(History::Freed) => State::Free,
                state if state.history().is_some() => State::Released,
                _ => State::Lost,
            },
            Owner::Large(record) if record.phase() == Phase::Damaged => State::Damaged,
            Owner::Large(record) if record.phase() == Phase::Freed => State::Free,
            _ if status.is_in_use() => State::Live,
            _ => State::Lost,
        };
        (status.has_block() && (found.start, found.size) == (block.start, block.size()))
            .then_some(state)
    }

    /// Frees or resizes `address`, which must be refused as one of `kinds`.
    fn misuse(&mut self, address: usize, expected: Expected, detail: usize, kinds: &[FaultKind]) {
        let (served, mut faults) = match detail & 64 {
            0 => (None, self.call_free(address, expected)),
            _ => self.call_resize(address, expected, Request::new(detail >> 12)),
        };
        assert_eq!(served, None);
        let is_expected = |fault: &Fault| kinds.contains(&fault.kind) && fault.address == address;
        let found = faults.iter().position(is_expected);
        faults.remove(found.unwrap_or_else(|| panic!("no {kinds:?} at {address:#x}: {faults:x?}")));
        // A chore of the same call may have come upon older damage.
        self.damage.account_for(faults);
    }

    /// Changes `bytes`, unless that would fault, which is as good as a report.
    fn write_astray(&mut self, bug: Bug, block: Owned, bytes: Range<usize>, detail: usize) {
        let is_ours = self.heap.look_up(bytes.start).is_some() || bug != Bug::WriteAfterFree;
        let overlaps = |old: &Range<usize>| old.start < bytes.end && bytes.start < old.end;
        if !is_ours || !is_readable(bytes.start) || self.damage.written.iter().any(overlaps) {
            return;
        }
        for address in bytes.clone() {
            // SAFETY: the bytes are accessible, and belong to this script's heap.
            unsafe { *(address as *mut u8) ^= (detail % 255) as u8 + 1 };
        }
        self.damage.written.push(bytes);
        self.damage.unreported = Some(Stray { bug, block });
    }

    /// The stray write that the heap still owes a report. Refusals may cost it its guards.
    fn owed(&self) -> Option<&Stray> {
        self.damage
            .unreported
            .as_ref()
            .filter(|_| !self.kernel.has_refused())
    }

    /// `block` has just been freed or resized.
    pub fn assert_edges_were_checked(&self, block: &Owned) {
        let missed = self
            .owed()
            .filter(|stray| stray.bug != Bug::WriteAfterFree && stray.block.start == block.start);
        assert!(missed.is_none(), "missed {missed:x?}");
    }

    /// `block` has just been handed out.
    pub fn assert_undamaged(&self, block: &Owned) {
        let missed = self
            .owed()
            .filter(|Stray { block: old, .. }| old.start < block.end() && block.start < old.end());
        assert!(
            missed.is_none(),
            "{block:x?} was handed out over {missed:x?}"
        );
    }

    pub fn check_heap(&mut self) {
        self.damage.account_for(self.heap.faults());
        // A live block that starts a page is left alone, since the program may have protected it. So
        // is a large one in a forked child, which the program's advice may have left without pages.
        let is_left_alone = |start: usize| {
            let is_large = matches!(self.heap.owner(start), Owner::Large(_));
            start.is_multiple_of(page_size()) || (is_large && self.has_forked)
        };
        let missed = (self.owed())
            .filter(|stray| stray.bug == Bug::WriteAfterFree || !is_left_alone(stray.block.start));
        assert!(missed.is_none(), "the check missed {missed:x?}");
    }
}
