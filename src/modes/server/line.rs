//! The program's side: the calls of a `Book`, made without waiting wherever that can be done.
//!
//! Slots are ordered ahead of need, and stay in read-only memory until they are taken. Slots that
//! go back are posted in bulk, and the server is woken only when many have gathered.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU64, fence};
use core::time::Duration;

use super::channel::{Channel, Counter, Patience, RING_WORDS, Ring, TRAY_SLOTS, TRAYS};
use super::message::{self, LONGEST_BODY, MOST_LOANS, Message, Objection};
use crate::diagnose;
use crate::heap::ledger::{BagId, Enrolment, Loan, Lot, PoolId, SlotSet, Urge};
use crate::sys::shared;

const STOCKS: usize = TRAYS / 2;
/// The most bytes of slots in one order, and the most that go back unannounced.
const BULK_BYTES: usize = 256 << 10;
/// A pool that has used up this many trays gets its next bag before it needs it.
const TRAYS_BEFORE_BUSY: u32 = 8;
/// How soon a waiting program notices that its server has died.
const PULSE_INTERVAL: Duration = Duration::from_millis(20);

/// What the program remembers of one line. It starts as zero.
pub(super) struct Desk {
    unannounced_bytes: usize,
    patience: Patience,
    stocks: [Stock; STOCKS],
}

/// A pair of trays, and the pool that has them for now.
#[derive(Clone, Copy, Default)]
struct Stock {
    pool: PoolId,
    /// Trays collected. Its lowest bit tells which of the two is being taken from.
    rounds: u32,
    /// The slots of that tray that are left.
    next: u32,
    len: u32,
    /// How many slots are ordered for the other tray, and where that message ends.
    ordered: u32,
    due: u32,
    /// The slots that the pool has gained less those ordered: all it has, once it `ran_dry`.
    gained: u32,
    ran_dry: bool,
}

impl Stock {
    /// Each order is twice the last, up to `most`.
    fn next_order(&self, least: usize, most: usize) -> u32 {
        most.min(least << self.rounds.min(TRAY_SLOTS.ilog2())) as u32
    }

    /// Whether the pool is busy, and could not fill an order of `count`.
    fn needs_bag(&self, count: u32) -> bool {
        self.rounds >= TRAYS_BEFORE_BUSY && self.ran_dry && self.gained < count
    }
}

/// One book of the server, in the hands of one thread.
pub(crate) struct Line<'a> {
    channel: Channel,
    ring: &'a Ring,
    counter: &'a Counter,
    desk: &'a mut Desk,
}

impl<'a> Line<'a> {
    #[inline]
    pub(super) fn new(channel: Channel, number: usize, desk: &'a mut Desk) -> Self {
        let line = Self {
            channel,
            ring: &channel.requests.lines[number],
            counter: &channel.replies.lines[number],
            desk,
        };
        line.feel_pulse();
        line
    }

    pub fn enrol(&mut self, new: Enrolment, usable: &SlotSet) {
        let words = new.slots.div_ceil(64) as usize;
        self.post(Message::Enrol(new, &usable.0[..words]));
        self.gain(
            new.pool,
            usable.0.iter().map(|word| word.count_ones()).sum(),
        );
    }

    /// As `Book::take`. `None` asks for a new bag, which a busy pool does while it has slots left.
    pub fn take(&mut self, pool: PoolId, slot_size: usize, out: &mut [u16]) -> Option<Lot> {
        let place = pool as usize % STOCKS;
        if self.desk.stocks[place].pool != pool {
            self.clear(place);
            self.desk.stocks[place].pool = pool;
        }
        let most = (BULK_BYTES / slot_size).min(TRAY_SLOTS).max(out.len());
        if self.on_tray(place).is_empty() && self.desk.stocks[place].ordered > 0 {
            self.collect(place);
        }
        let stock = &self.desk.stocks[place];
        let next_order = stock.next_order(out.len(), most);
        if stock.ordered == 0 && stock.needs_bag(next_order) {
            return None;
        }
        if self.on_tray(place).is_empty() {
            self.order(place, next_order);
            self.collect(place);
        }

        let loans = self.on_tray(place).iter().map(|word| word.load(Relaxed));
        let bag = message::unpack(loans.clone().next()?).bag;
        let run = loans
            .map(message::unpack)
            .take_while(|loan| loan.bag == bag);
        let taken = out.iter_mut().zip(run);
        let count = taken.map(|(out, loan)| *out = loan.index as u16).count();

        let stock = &mut self.desk.stocks[place];
        stock.next += count as u32;
        // A pool that has only just got the trays may soon lose them to another.
        if stock.ordered == 0 && stock.rounds > 1 {
            self.order(place, next_order);
        }
        Some(Lot { bag, count })
    }

    /// `loans` are `bytes` in all. If one was not lent, a later call stops the program.
    pub fn give(&mut self, pool: PoolId, loans: &[Loan], bytes: usize) {
        self.gain(pool, loans.len() as u32);
        self.post_loans(loans.iter().copied().map(message::pack));
        self.desk.unannounced_bytes += bytes;
        if self.desk.unannounced_bytes >= BULK_BYTES || self.backlog() > RING_WORDS / 2 {
            self.announce();
        }
    }

    /// As of the last message that the server has read.
    #[inline]
    pub fn has_surplus(&self) -> bool {
        self.counter.has_surplus.load(Relaxed)
    }

    pub fn release(&mut self, urge: Urge, lent: &mut SlotSet) -> Option<BagId> {
        if urge != Urge::Surplus {
            (0..STOCKS).for_each(|place| self.clear(place));
        }
        let bag = self.ask(Message::Release(urge))?;
        lent.0 = self.counter.lent.each_ref().map(|word| word.load(Relaxed));
        Some(bag)
    }

    pub fn dismiss(&mut self, bag: BagId) -> Option<()> {
        self.ask(Message::Dismiss(bag)).map(drop)
    }

    fn gain(&mut self, pool: PoolId, slots: u32) {
        let stock = &mut self.desk.stocks[pool as usize % STOCKS];
        if stock.pool == pool {
            stock.gained = stock.gained.saturating_add(slots);
        }
    }

    /// The slots that are left on the tray in use.
    #[inline]
    fn on_tray(&self, place: usize) -> &'a [AtomicU64] {
        let stock = self.desk.stocks[place];
        let tray = &self.counter.trays[tray_number(place, stock.rounds)];
        let left = tray.loans.get(stock.next as usize..stock.len as usize);
        left.unwrap_or_default()
    }

    /// Has the other tray filled.
    fn order(&mut self, place: usize, count: u32) {
        let Stock { pool, rounds, .. } = self.desk.stocks[place];
        let tray = tray_number(place, rounds.wrapping_add(1)) as u32;
        let due = self.post(Message::Order { pool, tray, count });
        let stock = &mut self.desk.stocks[place];
        (stock.ordered, stock.due) = (count, due);
        stock.gained = stock.gained.saturating_sub(count);
        self.announce();
    }

    /// Turns to the other tray, once it is filled.
    fn collect(&mut self, place: usize) {
        self.wait_for(self.desk.stocks[place].due);
        let stock = &mut self.desk.stocks[place];
        stock.rounds = stock.rounds.wrapping_add(1);
        let tray = &self.counter.trays[tray_number(place, stock.rounds)];
        (stock.next, stock.len) = (0, tray.len.load(Relaxed));
        stock.ran_dry |= stock.len < core::mem::take(&mut stock.ordered);
    }

    /// Gives back all that is on a pair of trays, or on order for it.
    fn clear(&mut self, place: usize) {
        loop {
            self.post_loans(self.on_tray(place).iter().map(|word| word.load(Relaxed)));
            if self.desk.stocks[place].ordered == 0 {
                break;
            }
            self.collect(place);
        }
        self.desk.stocks[place] = Stock::default();
    }

    #[inline]
    fn post_loans(&mut self, mut loans: impl ExactSizeIterator<Item = u64>) {
        let mut batch = [0; MOST_LOANS];
        while let len @ 1.. = loans.len().min(MOST_LOANS) {
            batch[..len].fill_with(|| loans.next().unwrap_or_default());
            self.post(Message::Give(&batch[..len]));
        }
    }

    fn ask(&mut self, question: Message) -> Option<BagId> {
        let due = self.post(question);
        self.wait_for(due);
        self.counter.bag.load(Relaxed).checked_sub(1)
    }

    /// Returns the position at which the message ends.
    fn post(&mut self, message: Message) -> u32 {
        let mut end = self.ring.posted.load(Relaxed);
        if self.backlog() + LONGEST_BODY >= RING_WORDS {
            self.wait_for(end);
        }
        message.write(|word| {
            self.ring.word(end).store(word, Relaxed);
            end = end.wrapping_add(1);
        });
        self.ring.posted.store(end, Release);
        end
    }

    /// The words that the server has yet to deal with.
    #[inline]
    fn backlog(&self) -> usize {
        let posted = self.ring.posted.load(Relaxed);
        posted.wrapping_sub(self.counter.served.load(Acquire)) as usize
    }

    fn announce(&mut self) {
        self.desk.unannounced_bytes = 0;
        self.channel.wake_server();
    }

    /// Returns when the messages up to `position` have been dealt with.
    fn wait_for(&mut self, position: u32) {
        let later = self.ring.posted.load(Relaxed).wrapping_sub(position) as usize;
        if self.backlog() <= later {
            return;
        }
        self.announce();
        let mut patience = self.desk.patience;
        let prompt = patience.spin_until(|| self.backlog() <= later);
        self.desk.patience = patience;
        if prompt {
            return;
        }
        self.ring.waiting.store(true, Relaxed);
        fence(SeqCst);
        while let served = self.counter.served.load(Acquire)
            && self.backlog() > later
        {
            self.feel_pulse();
            shared::wait(&self.counter.served, served, PULSE_INTERVAL);
        }
        self.ring.waiting.store(false, Relaxed);
    }

    #[inline]
    fn feel_pulse(&self) {
        let replies = self.channel.replies;
        if !replies.pulse.beats() {
            let reason = Objection::explain(replies.objection.load(Acquire));
            diagnose::stop(format_args!("{reason}"));
        }
    }
}

fn tray_number(place: usize, round: u32) -> usize {
    2 * place + round as usize % 2
}
