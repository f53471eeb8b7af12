//! Stands in for the heap's books, and sees that each slot's seal follows it to and from them.
//!
//! So a forged message can give back no slot that is in use, and the seals suffice to write a forked
//! child's books.

use core::hash::Hasher;

use super::channel::LINES;
use super::line::Line;
use super::link::Link;
use super::seals::{self, Seals, insist, tampered};
use crate::heap::crypto::MacKey;
use crate::heap::ledger::{BagId, Book, Loan, Lot, PoolId, SlotSet, Urge};
use crate::heap::slot::{Bag, Custody, PoolKey, Slot, Witness};
use crate::heap::space::Arena;
use crate::heap::{BOOKS, Heap, Keeper, Ledger, Rules};
use crate::sys::pages::{self, Advice, Span};
use crate::sys::prefetch;

const _: () = assert!(LINES == BOOKS);

pub(crate) struct Server {
    key: MacKey,
    link: Link,
}

impl Server {
    /// Comes before any other mode that asks for room after a bag's words.
    pub fn new(arena: &'static Arena, key: [u8; 16], rules: &mut Rules) -> Option<&'static Self> {
        rules.spare_per_slot = size_of::<u32>();
        let link = Link::new(arena, pages::page_size())?;
        let key = MacKey::new(key);
        arena.keep_read_only(Self { key, link })
    }

    /// Gives a new heap or a forked child its own server.
    ///
    /// # Safety
    /// No other thread uses the heap.
    pub unsafe fn start(&self, heap: &Heap) {
        // SAFETY: a line is used only within a call of the heap.
        unsafe { self.link.renew(move |books| self.recall(heap, books)) };
    }

    /// # Safety
    /// The heap is not used again.
    pub unsafe fn stop(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.link.disconnect() };
    }

    #[inline(always)]
    pub(super) fn seals(&self) -> Seals<'_> {
        Seals(self.key.mac())
    }

    #[inline]
    pub(super) fn line<'a>(&'a self, ledger: &'a mut Ledger) -> Line<'a> {
        let heap = ledger.heap();
        // SAFETY: a book's line is used only under its lock, and through one borrow of that.
        unsafe {
            self.link
                .line(ledger.number(), move |books| self.recall(heap, books))
        }
    }

    /// For tests: the message that returns `loan`, sent with no check.
    #[cfg(test)]
    pub fn forge_return(&self, ledger: &mut Ledger, loan: Loan) {
        self.line(ledger).give(0, &[loan], 0);
    }

    /// Runs in a new server, on its copy of the heap: writes the books, and drops the copy's pages.
    fn recall(&self, heap: &Heap, books: &mut [Book; LINES]) {
        // SAFETY: the server never uses a block, nor a slot's word or seal after reading it here.
        let forget = |span: Span| _ = unsafe { pages::advise(span, Advice::Discard) };
        for record in heap
            .large_records()
            .iter()
            .filter(|it| it.phase().is_in_use())
        {
            forget(record.block().pages(heap.page));
        }
        heap.bags().for_each(|bag| forget(bag.span()));
        for (number, book) in books.iter_mut().enumerate() {
            for bag in heap.bags_of(number).iter().filter(|bag| bag.is_mapped()) {
                let (mut available, mut lent) = (SlotSet::EMPTY, SlotSet::EMPTY);
                for slot in bag.slots() {
                    match self.seals().of(slot) {
                        seal if seal.shows(Some(Custody::Ledger)) => available.insert(slot.index()),
                        seal if seal.shows(None) => {}
                        _ => lent.insert(slot.index()),
                    }
                }
                // A bag that is left out has its slots refused when they come back.
                let _ = book.resume(bag.enrolment(), &available, &lent);
                let len = 2 * bag.words().len;
                forget(Span { len, ..bag.words() }.inner_pages(heap.page));
            }
        }
    }
}

impl Witness for Server {
    #[inline(always)]
    fn foresee(&self, slot: Slot) {
        prefetch(seals::address_of(slot));
    }

    #[inline(always)]
    fn observe(&self, slot: Slot, key: PoolKey, from: Custody, to: Custody) {
        self.seals().as_of(slot, key).pass(from, to);
    }
}

impl Keeper for Server {
    fn enrol(&self, ledger: &mut Ledger, bag: &'static Bag, usable: &SlotSet) {
        for slot in bag.slots() {
            self.seals()
                .of(slot)
                .set(usable.contains(slot.index()).then_some(Custody::Ledger));
        }
        self.line(ledger).enrol(bag.enrolment(), usable);
    }

    fn take(
        &self,
        ledger: &mut Ledger,
        (pool, key): (PoolId, PoolKey),
        out: &mut [u16],
    ) -> Option<Lot> {
        let lot = self.line(ledger).take(pool, key.class.slot_size(), out)?;
        let bag = ledger.bag(lot.bag).unwrap_or_else(|| tampered(0));
        for &index in &out[..lot.count] {
            let slot = bag
                .slot(index.into())
                .unwrap_or_else(|| tampered(bag.span().start));
            let word = slot.word().load();
            let fits = word.offset() + word.size() <= slot.span().len;
            insist(fits && !word.is_in_use(), slot.span().start);
            self.observe(slot, key, Custody::Ledger, Custody::Pool(word));
        }
        Some(lot)
    }

    fn give(&self, ledger: &mut Ledger, loans: &[Loan]) {
        // A child that ran no fork handler starts its server here, from the seals as they are.
        self.line(ledger);
        let (mut pool, mut bytes) = (0, 0);
        for &loan in loans {
            let slot = ledger.slot(loan).unwrap_or_else(|| tampered(0));
            let word = slot.word().load();
            insist(!word.is_in_use(), slot.span().start);
            self.seals()
                .of(slot)
                .pass(Custody::Pool(word), Custody::Ledger);
            (pool, bytes) = (slot.bag().enrolment().pool, bytes + slot.span().len);
        }
        self.line(ledger).give(pool, loans, bytes);
    }

    fn has_surplus(&self, ledger: &mut Ledger) -> bool {
        self.line(ledger).has_surplus()
    }

    fn release(&self, ledger: &mut Ledger, urge: Urge, lent: &mut SlotSet) -> Option<BagId> {
        let id = self.line(ledger).release(urge, lent)?;
        for slot in ledger
            .bag(id)?
            .slots()
            .filter(|slot| !lent.contains(slot.index()))
        {
            insist(!slot.word().load().is_in_use(), slot.span().start);
        }
        Some(id)
    }

    fn dismiss(&self, ledger: &mut Ledger, bag: &'static Bag) -> Option<()> {
        let mut seals = bag.slots().map(|slot| self.seals().of(slot));
        let is_idle = seals.all(|seal| seal.shows(Some(Custody::Ledger)) || seal.shows(None));
        insist(is_idle, bag.span().start);
        self.line(ledger).dismiss(bag.enrolment().bag)?;
        bag.slots().for_each(|slot| self.seals().of(slot).set(None));
        Some(())
    }

    fn digest(&self, feed: &dyn Fn(&mut dyn Hasher)) -> u64 {
        self.seals().digest(feed)
    }

    fn object(&self, address: usize) -> ! {
        tampered(address)
    }
}
