//! What an address is, and what touching it would mean. Nothing here takes a lock.

#![allow(unsafe_code)]

use super::slot::{Bag, Slot};
use super::space::Entry;
use super::{Access, Block, Fault, FaultKind, Heap, Large, Phase};
use crate::sys::pages::{self, Span};

#[derive(Clone, Copy)]
pub(crate) enum Owner {
    Nobody,
    /// Its bag may have been unmapped.
    Slot(Slot),
    Large(&'static Large),
}

/// What has become of the latest block of a slot or an extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    /// There has been none.
    Unused,
    /// The allocator is at work on it.
    Busy,
    InUse,
    Freed,
}

impl Status {
    pub fn is_in_use(self) -> bool {
        self == Self::InUse
    }

    pub fn has_block(self) -> bool {
        self != Self::Unused
    }
}

impl Owner {
    #[inline(always)]
    pub fn latest(self) -> Option<(Status, Block)> {
        let (status, block) = match self {
            Self::Nobody => return None,
            Self::Slot(slot) => match slot.state().load() {
                state if state.is_in_use() => (Status::InUse, slot.block(state)),
                state if state.is_busy() => (Status::Busy, slot.block(state)),
                state if state.has_block() => (Status::Freed, slot.block(state)),
                state => (Status::Unused, slot.block(state)),
            },
            Self::Large(record) => match record.phase() {
                Phase::Live(_) | Phase::Damaged => (Status::InUse, record.block()),
                Phase::Busy => (Status::Busy, record.block()),
                Phase::Freed | Phase::Retired => (Status::Freed, record.block()),
                Phase::Unused => (Status::Unused, record.block()),
            },
        };
        Some((status, block))
    }
}

impl Heap {
    #[inline(always)]
    pub fn owner(&self, address: usize) -> Owner {
        let entry = self.map.get(address);
        // SAFETY: a flag says what type an entry's record has, and a mapped bag's names its class.
        unsafe {
            if entry.has(Entry::BAG) {
                Owner::Slot(Slot::at(entry, entry.class(), address))
            } else if entry.has(Entry::LARGE) {
                Owner::Large(entry.record())
            } else if entry.has(Entry::FORMER_BAG) {
                Owner::Slot(Slot::at(entry, entry.record::<Bag>().key.class, address))
            } else {
                Owner::Nobody
            }
        }
    }

    /// Whether all of the granule at `address` is mapped by the heap.
    pub fn is_in_region(&self, address: usize) -> bool {
        self.map.get(address).has(Entry::IN_REGION)
    }

    /// The latest block of the slot or extent at `address`.
    pub fn look_up(&self, address: usize) -> Option<(Status, Block)> {
        self.owner(address).latest()
    }

    /// The bytes from `address` to the end of its block: zero if it is in no live block, and
    /// `None` if it is not in the heap, or if the allocator is at work on it.
    #[inline]
    pub fn bytes_left(&self, address: usize) -> Option<usize> {
        let (status, block) = self.look_up(address)?;
        if status.is_in_use() && (block.start..=block.end()).contains(&address) {
            return Some(block.end() - address);
        }
        (status != Status::Busy && !self.is_the_programs(address)).then_some(0)
    }

    /// The heap owns some addresses without mapping them, and a program may map those itself.
    fn is_the_programs(&self, address: usize) -> bool {
        let is_in_extent =
            matches!(self.owner(address), Owner::Large(it) if it.mapped().contains(address));
        !is_in_extent && !self.is_in_region(address) && pages::is_mapped(address)
    }

    /// A quick `len <= bytes_left`, for every copy that a program makes. False is no verdict.
    #[inline(always)]
    pub fn surely_fits(&self, address: usize, len: usize) -> bool {
        let entry = self.map.glance(address);
        if entry.has(Entry::BAG) {
            // SAFETY: as in `owner`.
            unsafe {
                match entry.class().known(true) {
                    Some(tiny) => Slot::at(entry, tiny, address).holds(address, len),
                    None => Slot::at(entry, entry.class(), address).holds(address, len),
                }
            }
        } else if entry.has(Entry::LARGE) {
            // SAFETY: as in `owner`.
            let record: &Large = unsafe { entry.record() };
            record.phase().is_in_use() && record.block().holds(address, len)
        } else {
            !entry.has(Entry::FORMER_BAG)
        }
    }

    /// Whether an access that leaves a live block is one that working programs make: a read that
    /// stays within the block's own slot or pages.
    pub fn is_harmless(&self, span: Span, access: Access) -> bool {
        let room = match self.owner(span.start) {
            Owner::Slot(slot) if slot.state().load().is_in_use() && slot.bag().has_bytes() => {
                slot.span()
            }
            Owner::Large(record) if record.phase().is_in_use() => record.block().pages(self.page),
            _ => return false,
        };
        access == Access::Read && room.contains(span.start) && span.len <= room.end() - span.start
    }

    /// The fault in touching `address`, which lies in no live block. `None` if it cannot be told.
    pub fn explain(&self, address: usize) -> Option<Fault> {
        let nearest = match self.owner(address) {
            Owner::Nobody => return None,
            _ if self.is_the_programs(address) => return None,
            Owner::Slot(slot) => nearest_block(slot.bag(), address),
            large => large.latest().filter(|(status, _)| status.has_block()),
        };
        let kind = match nearest {
            Some((Status::Busy, _)) => return None,
            Some((Status::Freed, _)) => FaultKind::UseAfterFree,
            Some((_, block)) if address < block.start => FaultKind::Underflow,
            _ => FaultKind::Overflow,
        };
        Some(Fault::new(kind, address, nearest.map(|(_, block)| block)))
    }

    /// The fault behind a `SIGSEGV`. `None` also for a live block's page, which the program must
    /// have protected itself.
    pub fn explain_trap(&self, address: usize) -> Option<Fault> {
        let shares_page = |block: Block| block.size > 0 && block.pages(self.page).contains(address);
        self.explain(address).filter(|fault| {
            fault.kind == FaultKind::UseAfterFree || !fault.block.is_some_and(shares_page)
        })
    }
}

/// The freed block that held `address`, or else the nearest live one.
fn nearest_block(bag: &'static Bag, address: usize) -> Option<(Status, Block)> {
    (bag.slots().filter_map(|slot| Owner::Slot(slot).latest()))
        .filter(|&(status, block)| {
            status.is_in_use() || (status.has_block() && block.span().contains(address))
        })
        .min_by_key(|&(_, block)| match address < block.start {
            true => block.start - address,
            false => address.saturating_sub(block.end()),
        })
}
