//! The way to the ledger: slots as values on this side, and numbers in a book on the other.

#![allow(unsafe_code)]

use super::cache::{Local, MOST_IN_BULK};
use super::class::SizeClass;
use super::ledger::{BagId, Book, Loan, PoolId, SlotSet, Urge};
use super::pool::Supply;
use super::slot::{Bag, PoolKey, Slot, Vacant};
use super::space::{Arena, Directory, Stack, Table};
use super::{Fault, FaultKind, Heap};
use crate::sys::{Guard, Lock};

/// The classes are dealt out among this many books, each with its own lock.
pub(crate) const BOOKS: usize = 8;

pub(super) struct Volume {
    pub accounts: Lock<Accounts>,
    /// By their numbers. Added to under the lock.
    pub bags: Table<&'static Bag>,
}

pub(super) struct Accounts {
    /// Stays empty if there is a keeper.
    book: Book,
    stocks: Directory<Stock>,
    pool_count: PoolId,
}

/// What the pools of one key have in common, in all shards.
#[derive(Default)]
pub(super) struct Stock {
    pub id: Option<PoolId>,
    /// Bags that have been unmapped, and still own their addresses.
    pub unmapped: Stack<&'static Bag>,
}

impl Volume {
    pub fn new(arena: &'static Arena) -> Self {
        let accounts = Lock::new(Accounts {
            book: Book::new(arena),
            stocks: Directory::default(),
            pool_count: 0,
        });
        let bags = Table::new();
        Self { accounts, bags }
    }
}

/// One book, with its lock held.
pub(crate) struct Ledger<'a> {
    heap: &'a Heap,
    number: usize,
    accounts: Guard<'a, Accounts>,
}

impl Heap {
    #[inline]
    pub(super) fn ledger(&self, class: SizeClass) -> Ledger<'_> {
        let number = class.index() % BOOKS;
        Ledger {
            heap: self,
            number,
            accounts: self.volumes[number].accounts.lock(),
        }
    }

    /// The bags of book `number`, mapped or not.
    pub fn bags_of(&self, number: usize) -> &Table<&'static Bag> {
        &self.volumes[number % BOOKS].bags
    }

    /// Every bag that is mapped.
    pub fn bags(&self) -> impl Iterator<Item = &'static Bag> {
        let all = self.volumes.iter().flat_map(|volume| volume.bags.iter());
        all.copied().filter(|bag| bag.is_mapped())
    }
}

impl<'a> Ledger<'a> {
    pub fn heap(&self) -> &'a Heap {
        self.heap
    }

    pub fn number(&self) -> usize {
        self.number
    }

    pub fn bag(&self, id: BagId) -> Option<&'static Bag> {
        self.heap.bags_of(self.number).get(id as usize).copied()
    }

    pub fn slot(&self, loan: Loan) -> Option<Slot> {
        self.bag(loan.bag)?.slot(loan.index as usize)
    }

    /// `None` if a keeper has the book.
    #[cfg(any(test, fuzzing))]
    pub(super) fn is_lent(&self, slot: Slot) -> Option<bool> {
        let (bag, index) = (slot.bag().enrolment().bag, slot.index() as u32);
        let is_here = self.heap.seams.keeper.is_none();
        is_here.then(|| self.accounts.book.is_lent(Loan { bag, index }))
    }

    /// For tests that tamper with it.
    #[cfg(test)]
    pub fn book(&mut self) -> &mut Book {
        &mut self.accounts.book
    }

    pub(super) fn stock(&mut self, key: PoolKey) -> Option<&mut Stock> {
        let accounts = &mut *self.accounts;
        let stock = accounts.stocks.entry(key.packed(), self.heap.arena)?;
        if stock.id.is_none() {
            stock.id = Some(accounts.pool_count);
            accounts.pool_count += 1;
        }
        Some(stock)
    }

    /// The record of a new bag, which has no address yet.
    #[inline(never)]
    pub(super) fn new_bag(&mut self, key: PoolKey) -> Option<&'static Bag> {
        let (heap, pool) = (self.heap, self.stock(key)?.id?);
        let bags = heap.bags_of(self.number);
        let spare = heap.seams.rules.spare_per_slot * key.class.slots_in_bag();
        let bag = Bag::new(key, (bags.len() as BagId, pool), spare, heap.arena)?;
        // SAFETY: bags are added only under the lock.
        unsafe { bags.push_shared(bag, heap.arena) }.map(|_| bag)
    }

    pub(super) fn enrol(&mut self, bag: &'static Bag, usable: &SlotSet) -> Option<()> {
        let Some(keeper) = self.heap.seams.keeper else {
            return self.accounts.book.enrol(bag.enrolment(), usable);
        };
        keeper.enrol(self, bag, usable);
        Some(())
    }

    /// Borrows up to `most` slots of one bag, which is the one in `claim` while that has any.
    #[inline]
    pub(super) fn take<'l>(
        &mut self,
        local: &'l mut Local,
        key: PoolKey,
        claim: &mut Option<BagId>,
        most: usize,
        supply: Supply,
    ) -> Option<(
        &'static Bag,
        impl ExactSizeIterator<Item = Vacant> + use<'l>,
    )> {
        let pool = self.stock(key)?.id?;
        let lot = loop {
            let out = &mut local.indices[..most.min(MOST_IN_BULK)];
            let lot = match self.heap.seams.keeper {
                None => self.accounts.book.take(pool, *claim, out),
                Some(keeper) => keeper.take(self, (pool, key), out),
            };
            match lot {
                Some(lot) => break lot,
                None if supply == Supply::Whatever => return None,
                None => self.heap.add_bag(self, local, key)?,
            }
        };
        let bag = self.bag(*claim.insert(lot.bag))?;
        // SAFETY: a book lends only slots that exist, and that nobody has.
        let vacant = move |&index: &u16| unsafe { Vacant::new(bag, index.into()) };
        Some((bag, local.indices[..lot.count].iter().map(vacant)))
    }

    /// Returns slots of this book's classes.
    #[inline]
    pub(super) fn give(&mut self, local: &mut Local, mut slots: impl Iterator<Item = Vacant>) {
        loop {
            let places = local.loans.iter_mut().zip(&mut slots);
            let count = places
                .map(|(place, slot)| *place = slot.into_loan())
                .count();
            if count > 0 {
                self.give_loans(local, count);
            }
            if count < MOST_IN_BULK {
                break;
            }
        }
        local.chores.surplus_books |= u32::from(self.has_surplus()) << self.number;
    }

    fn has_surplus(&mut self) -> bool {
        match self.heap.seams.keeper {
            None => self.accounts.book.has_surplus(),
            Some(keeper) => keeper.has_surplus(self),
        }
    }

    fn give_loans(&mut self, local: &mut Local, count: usize) {
        if let Some(keeper) = self.heap.seams.keeper {
            keeper.give(self, &local.loans[..count]);
        } else if let Err(loan) = self.accounts.book.give(&local.loans[..count]) {
            let address = self.slot(loan).map_or(0, |slot| slot.span().start);
            (self.heap).record(
                local,
                Fault::new(FaultKind::MetadataCorruption, address, None),
            );
        }
    }

    /// `None` if a keeper has the book.
    pub(super) fn list_lent(&self, bag: &Bag, lent: &mut SlotSet) -> Option<()> {
        self.accounts.book.list_lent(bag.enrolment().bag, lent)
    }

    /// The next bag whose pages are to be released, but for those of the `lent` slots.
    pub(super) fn release(&mut self, urge: Urge, lent: &mut SlotSet) -> Option<&'static Bag> {
        let id = match self.heap.seams.keeper {
            None => self.accounts.book.release(urge, lent),
            Some(keeper) => {
                let is_due = urge != Urge::Surplus || keeper.has_surplus(self);
                is_due.then(|| keeper.release(self, urge, lent))?
            }
        };
        self.bag(id?)
    }

    pub(super) fn dismiss(&mut self, bag: &'static Bag) -> Option<()> {
        match self.heap.seams.keeper {
            None => self.accounts.book.dismiss(bag.enrolment().bag),
            Some(keeper) => keeper.dismiss(self, bag),
        }
    }
}
