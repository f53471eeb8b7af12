//! What an address is, and what touching it would mean. Nothing here takes a lock.

#![allow(unsafe_code)]

use core::sync::atomic::Ordering::Relaxed;

use super::class::SizeClass;
use super::slot::{Bag, Slot, State, Word};
use super::space::Entry;
use super::{Access, Block, Cache, Fault, FaultKind, Heap, Large, Phase};
use crate::sys::pages::{self, Span};

#[derive(Clone, Copy)]
pub(crate) enum Owner {
    Nobody,
    /// Its bag may have been unmapped.
    Slot(Slot),
    Large(&'static Large),
}

/// What the heap holds, as far as its threads have told. Small blocks count as their slots.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// The bytes of the slots that have blocks.
    pub slot_bytes: usize,
    /// Address space for slots.
    pub mapped_bytes: usize,
    /// Blocks that have pages of their own.
    pub large_blocks: usize,
    /// The sum of their sizes.
    pub large_bytes: usize,
}

impl Heap {
    #[inline(always)]
    pub fn owner(&self, address: usize) -> Owner {
        let entry = self.map.get(address);
        // SAFETY: a flag says what type an entry's record has, and records last as the heap does.
        unsafe {
            if entry.has(Entry::BAG) {
                let bag = &*(entry.record() as *const Bag);
                Owner::Slot(Slot::at(bag, SizeClass::numbered(entry.0), address))
            } else if entry.has(Entry::LARGE) {
                Owner::Large(&*(entry.record() as *const Large))
            } else if entry.has(Entry::FORMER_BAG) {
                let bag = &*(entry.record() as *const Bag);
                Owner::Slot(Slot::at(bag, bag.key.class, address))
            } else {
                Owner::Nobody
            }
        }
    }

    /// Whether all of the granule at `address` is mapped by the heap.
    pub fn is_in_region(&self, address: usize) -> bool {
        self.map.get(address).has(Entry::IN_REGION)
    }

    /// The word and the latest block of the slot or extent at `address`.
    #[inline(always)]
    pub fn look_up(&self, address: usize) -> Option<(Word, Block)> {
        match self.owner(address) {
            Owner::Nobody => None,
            Owner::Slot(slot) => Some(slot.word().load()).map(|word| (word, slot.block(word))),
            Owner::Large(record) => Some((word_of(record), record.block())),
        }
    }

    /// The bytes from `address` to the end of its block: zero if it is in no live block, and
    /// `None` if it is not in the heap, or if the allocator is at work on it.
    #[inline]
    pub fn bytes_left(&self, address: usize) -> Option<usize> {
        let (word, block) = self.look_up(address)?;
        if word.is_in_use() && (block.start..=block.end()).contains(&address) {
            return Some(block.end() - address);
        }
        (word.state() != State::Busy && !self.is_the_programs(address)).then_some(0)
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
        let entry = self.map.get(address);
        let fits = |word: Word, size: usize, from_start: usize| {
            word.is_in_use() && size.checked_sub(from_start).is_some_and(|left| len <= left)
        };
        if entry.has(Entry::BAG) {
            let class = SizeClass::numbered(entry.0);
            // SAFETY: as in `owner`, and a bag's entry names its class.
            let slot = unsafe { Slot::at(&*(entry.record() as *const Bag), class, address) };
            let word = slot.word().load();
            let from_start = class.locate(address).1.wrapping_sub(word.offset());
            fits(word, word.size(), from_start)
        } else if !entry.has(Entry::LARGE | Entry::FORMER_BAG) {
            true
        } else if entry.has(Entry::LARGE) {
            // SAFETY: as in `owner`.
            let record = unsafe { &*(entry.record() as *const Large) };
            let (phase, block) = (record.phase(), record.block());
            let left = block.size.checked_sub(address.wrapping_sub(block.start));
            phase.is_in_use() && left.is_some_and(|left| len <= left)
        } else {
            false
        }
    }

    /// Whether an access that leaves a live block is one that working programs make: a read that
    /// stays within the block's own slot or pages.
    pub fn is_harmless(&self, span: Span, access: Access) -> bool {
        let room = match self.owner(span.start) {
            Owner::Slot(slot) if slot.word().load().is_in_use() && slot.bag().has_bytes() => {
                slot.span()
            }
            Owner::Large(record) if record.phase().is_in_use() => self.pages_around(record.block()),
            _ => return false,
        };
        access == Access::Read && room.contains(span.start) && span.len <= room.end() - span.start
    }

    fn pages_around(&self, block: Block) -> Span {
        Span::between(block.start, block.end()).outer_pages(self.page)
    }

    /// The fault in touching `address`, which lies in no live block. `None` if it cannot be told.
    pub fn explain(&self, address: usize) -> Option<Fault> {
        let nearest = match self.owner(address) {
            Owner::Nobody => return None,
            _ if self.is_the_programs(address) => return None,
            Owner::Slot(slot) => nearest_block(slot.bag(), address),
            Owner::Large(record) => Some((word_of(record), record.block())),
        };
        let nearest = nearest.filter(|&(word, _)| word != Word::FRESH);
        let kind = match nearest {
            Some((word, _)) if word.state() == State::Busy => return None,
            Some((word, _)) if !word.is_in_use() => FaultKind::UseAfterFree,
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

    /// The bytes of all blocks, in constant time. Each thread's lists may add a little.
    pub fn bytes_in_use(&self) -> usize {
        self.shared.bytes_out.load(Relaxed).max(0) as usize + self.shared.large.totals().1
    }

    /// Exact for the thread of `cache`. Other threads' lists count as blocks.
    pub fn totals(&self, cache: &mut Cache) -> Totals {
        let out = self.shared.bytes_out.load(Relaxed) + cache.local.bytes_out;
        let (large_blocks, large_bytes) = self.shared.large.totals();
        Totals {
            slot_bytes: (out.max(0) as usize).saturating_sub(cache.bytes_held()),
            mapped_bytes: self.mapped_bytes(),
            large_blocks,
            large_bytes,
        }
    }

    /// The bytes of all regions.
    pub fn mapped_bytes(&self) -> usize {
        self.regions().mapped()
    }
}

/// A large block's phase, as a slot's word would have it.
fn word_of(record: &Large) -> Word {
    let state = match record.phase() {
        Phase::Unused | Phase::Ready => State::Fresh,
        Phase::Busy => State::Busy,
        Phase::Live(family) => State::Live(family),
        Phase::Damaged => State::Damaged,
        Phase::Freed => State::Free,
        Phase::Retired => State::Retired,
    };
    Word::new(state, 0, 0)
}

/// The freed block that held `address`, or else the nearest live one.
fn nearest_block(bag: &'static Bag, address: usize) -> Option<(Word, Block)> {
    let blocks = bag.slots().map(|slot| {
        let word = slot.word().load();
        (word, slot.block(word))
    });
    blocks
        .filter(|&(word, block)| word.is_in_use() || block.span().contains(address))
        .min_by_key(|&(_, block)| match address < block.start {
            true => block.start - address,
            false => address.saturating_sub(block.end()),
        })
}
