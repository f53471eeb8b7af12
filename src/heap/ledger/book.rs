//! The record of every bag's slots: lent out, available, or never to be used.
//!
//! A book trusts none of its arguments, so that it can serve another process.

#![allow(unsafe_code)]

use super::list::{Link, Linked, List};
use super::{Allowance, MAX_SLOTS, SlotSet};
use crate::heap::space::{Arena, Table};

const MOST_IDS: u32 = 1 << 24;

/// Bags and pools are numbered from zero in each book.
pub(crate) type BagId = u32;
pub(crate) type PoolId = u32;

/// One slot that is lent out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Loan {
    pub bag: BagId,
    pub index: u32,
}

/// Slots of one bag, lent together.
#[derive(Clone, Copy)]
pub(crate) struct Lot {
    pub bag: BagId,
    pub count: usize,
}

/// A bag, as it enters the book.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Enrolment {
    /// An unused number, or that of a dismissed bag.
    pub bag: BagId,
    pub pool: PoolId,
    pub slots: u32,
    pub bytes: u32,
}

/// Which bags to release.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urge {
    /// Idle ones, for as long as they exceed the allowance.
    Surplus,
    /// All that may have an idle page.
    Pages,
    /// All that have nothing lent.
    Space,
}

/// Where a bag waits. Slots are lent from the first five, in this order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Shelf {
    /// In use, with slots that came back.
    Warm,
    /// Half its loans have come back, so it counts as idle.
    Sparse,
    /// All have.
    Empty,
    /// Its available slots are new or released: using them costs page faults.
    Cold,
    /// The same, and none is lent.
    Bare,
    /// In use, and lending only to a pool that has claimed it. Or so few slots have come back that
    /// each would cost a pool a page.
    Aside,
    Exhausted,
    #[default]
    Dismissed,
}

const LENDING_SHELVES: usize = 5;

impl Shelf {
    fn is_idle(self) -> bool {
        matches!(self, Self::Sparse | Self::Empty)
    }
}

/// Sixty-four slots.
#[derive(Clone, Copy)]
struct Bits {
    available: u64,
    lent: u64,
}

#[derive(Default)]
struct Record {
    bits: &'static mut [Bits],
    pool: PoolId,
    bytes: u32,
    available: u16,
    lent: u16,
    /// Cutting this each time bounds how often one bag is released.
    sparse_at: u16,
    shelf: Shelf,
    /// New or released, and not lent from since.
    released: bool,
    links: [Link; 2],
}

impl Linked for Record {
    fn link(&mut self, chain: usize) -> &mut Link {
        &mut self.links[chain]
    }
}

pub(crate) struct Book {
    arena: &'static Arena,
    /// The bags of all pools by shelf, oldest first.
    all: [List<1>; LENDING_SHELVES + 1],
    idle_bytes: usize,
    allowance: Allowance<{ 16 << 20 }>,
    records: Table<Record>,
    by_pool: Table<[List<0>; LENDING_SHELVES]>,
}

impl Book {
    pub fn new(arena: &'static Arena) -> Self {
        Self {
            arena,
            all: Default::default(),
            idle_bytes: 0,
            allowance: Allowance::default(),
            records: Table::new(),
            by_pool: Table::new(),
        }
    }

    /// Adds a bag, of which only the `usable` slots will ever be lent.
    pub fn enrol(&mut self, new: Enrolment, usable: &SlotSet) -> Option<()> {
        let slots = new.slots as usize;
        if slots > MAX_SLOTS || new.pool.max(new.bag) >= MOST_IDS {
            return None;
        }
        while self.by_pool.len() <= new.pool as usize {
            self.by_pool.push(Default::default(), self.arena)?;
        }
        while self.records.len() <= new.bag as usize {
            self.records.push(Record::default(), self.arena)?;
        }
        let record = self.records.get_mut(new.bag as usize)?;
        if record.shelf != Shelf::Dismissed {
            return None;
        }
        record.make_room(slots.div_ceil(64), self.arena)?;
        (record.pool, record.bytes, record.released) = (new.pool, new.bytes, true);
        record.available = 0;
        for (word, bits) in record.bits.iter_mut().enumerate() {
            let existing = slots.saturating_sub(64 * word).min(64) as u32;
            bits.available = usable.0[word] & !u64::MAX.unbounded_shl(existing);
            record.available += bits.available.count_ones() as u16;
        }
        self.shelve(new.bag, Shelf::Bare)
    }

    /// Adds a bag that another book has lent from.
    pub fn resume(&mut self, old: Enrolment, available: &SlotSet, lent: &SlotSet) -> Option<()> {
        self.enrol(old, available)?;
        let record = self.records.get_mut(old.bag as usize)?;
        for (bits, lent) in record.bits.iter_mut().zip(&lent.0) {
            bits.lent = lent & !bits.available;
            record.lent += bits.lent.count_ones() as u16;
        }
        record.sparse_at = record.lent / 2;
        let shelf = record.shelf_in_use();
        self.shelve(old.bag, shelf)
    }

    /// Lends slots of one bag, lowest first, writing their indices to `out`. The bag is `claim`
    /// while that has any, which keeps a thread's slots together.
    pub fn take(&mut self, pool: PoolId, claim: Option<BagId>, out: &mut [u16]) -> Option<Lot> {
        let serves = |record: &Record| record.pool == pool && record.available > 0;
        let keeps_claim = claim.is_some();
        let claim = claim.filter(|&bag| self.records.get(bag as usize).is_some_and(serves));
        let first_shelved = || {
            self.by_pool
                .get(pool as usize)?
                .iter()
                .find_map(|list| list.first)
        };
        let bag = claim.or_else(first_shelved)?;

        let record = self.records.get_mut(bag as usize)?;
        let count = record.lend(out);
        if core::mem::take(&mut record.released) {
            self.allowance.note_needed(record.bytes as usize);
        }
        let shelf = match record.shelf {
            _ if keeps_claim => Shelf::Aside,
            Shelf::Cold | Shelf::Bare => Shelf::Cold,
            _ => Shelf::Warm,
        };
        // Pools that shared a bag would each touch all of its pages.
        if claim.is_none() || shelf != record.shelf || record.available == 0 {
            self.shelve(bag, shelf);
        }
        Some(Lot { bag, count })
    }

    /// Takes slots back. Stops at, and returns, one that was not lent.
    pub fn give(&mut self, loans: &[Loan]) -> Result<(), Loan> {
        let mut rest = loans;
        while let Some(&first) = rest.first() {
            let record = self.records.get_mut(first.bag as usize).ok_or(first)?;
            let count = record.take_back(first.bag, rest);
            if count == 0 {
                return Err(first);
            }
            rest = &rest[count..];
            let shelf = record.shelf_in_use();
            if shelf != record.shelf {
                self.shelve(first.bag, shelf);
            }
        }
        Ok(())
    }

    /// Whether more is idle than is worth keeping.
    pub fn has_surplus(&self) -> bool {
        self.idle_bytes > self.allowance.bytes()
    }

    /// Names a bag and its `lent` slots. The caller releases the pages that those do not touch,
    /// before it takes from this book again.
    pub fn release(&mut self, urge: Urge, lent: &mut SlotSet) -> Option<BagId> {
        while urge != Urge::Surplus
            && let Some(bag) = self.all[Shelf::Aside as usize].first
        {
            self.shelve(bag, Shelf::Warm)?;
        }
        let shelves: &[Shelf] = match urge {
            Urge::Surplus if !self.has_surplus() => &[],
            Urge::Surplus => &[Shelf::Empty, Shelf::Sparse],
            Urge::Pages => &[Shelf::Empty, Shelf::Sparse, Shelf::Warm],
            Urge::Space => &[Shelf::Empty, Shelf::Bare],
        };
        let bag = (shelves.iter()).find_map(|&shelf| self.all[shelf as usize].first)?;
        self.list_lent(bag, lent)?;
        let record = self.records.get_mut(bag as usize)?;
        // Where many slots share a page, another halving would free only a few scattered pages.
        let step = if record.bits.len() > 1 { 8 } else { 2 };
        (record.released, record.sparse_at) = (true, record.lent / step);
        self.allowance.note_given_up(record.bytes as usize);
        let stays_bare = record.lent == 0 && urge != Urge::Space;
        self.shelve(bag, if stays_bare { Shelf::Bare } else { Shelf::Cold });
        Some(bag)
    }

    pub fn list_lent(&self, bag: BagId, lent: &mut SlotSet) -> Option<()> {
        *lent = SlotSet::EMPTY;
        for (word, bits) in lent
            .0
            .iter_mut()
            .zip(&*self.records.get(bag as usize)?.bits)
        {
            *word = bits.lent;
        }
        Some(())
    }

    /// Strikes `bag` from the book, if none of its slots is lent.
    pub fn dismiss(&mut self, bag: BagId) -> Option<()> {
        let record = self.records.get_mut(bag as usize)?;
        if record.lent > 0 || record.shelf == Shelf::Dismissed {
            return None;
        }
        record.available = 0;
        self.shelve(bag, Shelf::Dismissed)
    }

    /// Whether the book has `loan` as lent out.
    #[cfg(any(test, fuzzing))]
    pub fn is_lent(&self, loan: Loan) -> bool {
        let record = self.records.get(loan.bag as usize);
        let bits = record.and_then(|record| record.bits.get(loan.index as usize / 64));
        bits.is_some_and(|bits| (bits.lent >> (loan.index % 64)) & 1 != 0)
    }

    /// Moves `bag` to the back of `shelf`, or aside if it has nothing to lend.
    fn shelve(&mut self, bag: BagId, shelf: Shelf) -> Option<()> {
        let record = self.records.get_mut(bag as usize)?;
        let to = match shelf {
            Shelf::Dismissed => shelf,
            _ if record.available == 0 => Shelf::Exhausted,
            _ => shelf,
        };
        let from = core::mem::replace(&mut record.shelf, to);
        let bytes = record.bytes as usize;
        let lists = self.by_pool.get_mut(record.pool as usize)?;
        if let Some(list) = lists.get_mut(from as usize) {
            list.remove(&mut self.records, bag);
        }
        if let Some(list) = self.all.get_mut(from as usize) {
            list.remove(&mut self.records, bag);
        }
        if let Some(list) = lists.get_mut(to as usize) {
            list.push(&mut self.records, bag);
        }
        if let Some(list) = self.all.get_mut(to as usize) {
            list.push(&mut self.records, bag);
        }
        self.idle_bytes += if to.is_idle() { bytes } else { 0 };
        self.idle_bytes -= if from.is_idle() { bytes } else { 0 };
        Some(())
    }
}

impl Record {
    fn shelf_in_use(&self) -> Shelf {
        match self.lent {
            0 => Shelf::Empty,
            lent if lent <= self.sparse_at => Shelf::Sparse,
            lent if self.available < lent / 16 => Shelf::Aside,
            _ => Shelf::Warm,
        }
    }

    fn make_room(&mut self, words: usize, arena: &Arena) -> Option<()> {
        if self.bits.len() < words {
            let bits = arena.allocate(words * size_of::<Bits>())?.cast().as_ptr();
            // SAFETY: the memory is fresh and zeroed, and lasts as long as the book.
            self.bits = unsafe { core::slice::from_raw_parts_mut(bits, words) };
        }
        Some(())
    }

    fn lend(&mut self, out: &mut [u16]) -> usize {
        let mut count = 0;
        let nonempty = self
            .bits
            .iter_mut()
            .enumerate()
            .filter(|(_, bits)| bits.available != 0);
        for (word, bits) in nonempty {
            let mut left = bits.available;
            for index in &mut out[count..] {
                *index = (word as u32 * 64 + left.trailing_zeros()) as u16;
                left &= left - 1;
                count += 1;
                if left == 0 {
                    break;
                }
            }
            bits.lent |= bits.available ^ left;
            bits.available = left;
            if count == out.len() {
                break;
            }
        }
        self.available -= count as u16;
        self.lent += count as u16;
        self.sparse_at = self.lent / 2;
        count
    }

    /// Takes back the first `loans`, for as long as they are slots of this `bag` that are lent.
    #[inline(always)]
    fn take_back(&mut self, bag: BagId, loans: &[Loan]) -> usize {
        let mut count = 0;
        for loan in loans.iter().take_while(|loan| loan.bag == bag) {
            let bit = 1 << (loan.index % 64);
            match self.bits.get_mut(loan.index as usize / 64) {
                Some(bits) if bits.lent & bit != 0 => {
                    bits.lent ^= bit;
                    bits.available |= bit;
                }
                _ => break,
            }
            count += 1;
        }
        self.lent -= count;
        self.available += count;
        count.into()
    }
}
