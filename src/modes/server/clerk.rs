//! The server's side: it copies each message out of shared memory, and only then judges it.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::fence;
use core::time::Duration;

use super::channel::{Channel, Counter, LINES, Patience, RING_WORDS, Ring, TRAY_SLOTS, Tray};
use super::message::{self, LONGEST_BODY, MOST_LOANS, Message, Objection};
use crate::heap::ledger::{BagId, Book, Loan, PoolId, SlotSet};
use crate::sys::companion::Lifeline;
use crate::sys::shared;

/// An idle server looks whether its program is gone after this, and then ever less often.
const SHORTEST_SLEEP: Duration = Duration::from_millis(2);
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

/// Serves until the program is gone, or sends what a sound one would not.
pub(super) fn run(channel: Channel, books: [Book; LINES], lifeline: &Lifeline) {
    let (rings, counters) = (&channel.requests.lines, &channel.replies.lines);
    let mut clerks = books.map(Clerk::new);
    let (mut patience, mut sleep) = (Patience::default(), SHORTEST_SLEEP);
    loop {
        let has_work = || (clerks.iter().zip(rings)).any(|(clerk, ring)| clerk.has_work(ring));
        if !patience.spin_until(has_work) {
            while channel.sleep(sleep, has_work) {
                if !lifeline.holds() {
                    return;
                }
                sleep = LONGEST_SLEEP.min(2 * sleep);
            }
            sleep = SHORTEST_SLEEP;
        }
        for ((clerk, ring), counter) in clerks.iter_mut().zip(rings).zip(counters) {
            if let Err(objection) = clerk.serve(ring, counter) {
                return channel.replies.objection.store(objection as u32, Release);
            }
        }
    }
}

/// Keeps one book, and answers one line.
pub(super) struct Clerk {
    book: Book,
    served: u32,
}

impl Clerk {
    pub fn new(book: Book) -> Self {
        Self { book, served: 0 }
    }

    fn has_work(&self, ring: &Ring) -> bool {
        ring.posted.load(Relaxed) != self.served
    }

    /// Deals with every message that has been posted.
    pub fn serve(&mut self, ring: &Ring, counter: &Counter) -> Result<(), Objection> {
        let posted = ring.posted.load(Acquire);
        let mut copy = [0; LONGEST_BODY];
        while let pending @ 1.. = posted.wrapping_sub(self.served) {
            let (kind, len) = message::split(ring.word(self.served).load(Relaxed));
            let whole = len < pending && pending as usize <= RING_WORDS;
            let body = copy.get_mut(..len as usize).filter(|_| whole);
            let body = body.ok_or(Objection::Malformed)?;
            for (word, place) in body.iter_mut().zip(1..) {
                *word = ring.word(self.served.wrapping_add(place)).load(Relaxed);
            }
            let message = Message::read(kind, body).ok_or(Objection::Malformed)?;
            self.obey(message, counter)?;

            self.served = self.served.wrapping_add(1 + len);
            counter.has_surplus.store(self.book.has_surplus(), Relaxed);
            counter.served.store(self.served, Release);
            fence(SeqCst);
            if self.served == posted && ring.waiting.load(Relaxed) {
                shared::wake(&counter.served);
            }
        }
        Ok(())
    }

    fn obey(&mut self, message: Message, counter: &Counter) -> Result<(), Objection> {
        let answer = |bag: Option<BagId>| counter.bag.store(bag.map_or(0, |id| id + 1), Relaxed);
        let mut slots = SlotSet::EMPTY;
        match message {
            Message::Enrol(new, usable) => {
                slots.0[..usable.len()].copy_from_slice(usable);
                self.book.enrol(new, &slots).ok_or(Objection::NotEnrolled)?;
            }
            Message::Order { pool, tray, count } => {
                let tray = counter.trays.get(tray as usize);
                let tray = tray.filter(|_| count as usize <= TRAY_SLOTS);
                self.fill(tray.ok_or(Objection::Malformed)?, pool, count as usize);
            }
            Message::Give(words) => {
                let mut loans = [Loan::default(); MOST_LOANS];
                for (loan, &word) in loans.iter_mut().zip(words) {
                    *loan = message::unpack(word);
                }
                let given = self.book.give(&loans[..words.len()]);
                given.map_err(|_| Objection::NotLent)?;
            }
            Message::Release(urge) => {
                answer(self.book.release(urge, &mut slots));
                for (word, lent) in counter.lent.iter().zip(slots.0) {
                    word.store(lent, Relaxed);
                }
            }
            Message::Dismiss(bag) => answer(self.book.dismiss(bag).map(|()| bag)),
        }
        Ok(())
    }

    fn fill(&mut self, tray: &Tray, pool: PoolId, count: usize) {
        let (mut indices, mut len) = ([0; TRAY_SLOTS], 0);
        while len < count
            && let Some(lot) = self.book.take(pool, None, &mut indices[..count - len])
        {
            for (place, &index) in tray.loans[len..].iter().zip(&indices[..lot.count]) {
                let (bag, index) = (lot.bag, index.into());
                place.store(message::pack(Loan { bag, index }), Relaxed);
            }
            len += lot.count;
        }
        tray.len.store(len as u32, Relaxed);
    }
}
