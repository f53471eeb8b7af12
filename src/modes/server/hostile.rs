//! For tests and the fuzzer: a program that sends its server anything at all.
//!
//! The clerk must not crash or hang, lend a slot twice, or take back one that it had not lent.

use core::sync::atomic::Ordering::Relaxed;
use std::boxed::Box;
use std::collections::BTreeSet;
use std::vec::Vec;

use super::channel::{Counter, Ring};
use super::clerk::Clerk;
use super::message::{self, Message, Objection};
use crate::heap::crypto::Random;
use crate::heap::ledger::{Book, Enrolment, Loan, Urge};
use crate::heap::space::Arena;

/// A book has room for every number below the highest it was told, so valid ones are kept low.
const LOW_OR_INVALID: u64 = 0xff00_1fff_ff00_1fff;

/// Sends the messages that `script` spells, until the clerk objects to one.
pub fn send_messages(script: &[u8]) {
    let arena = Arena::new(Random::new([0; 32]), None).unwrap();
    // SAFETY: both hold only atomics.
    let (ring, counter) = unsafe {
        let zeroed = |size| arena.allocate_aligned(size, 128).unwrap();
        let ring = zeroed(size_of::<Ring>()).cast().as_ref();
        (ring, zeroed(size_of::<Counter>()).cast().as_ref())
    };
    let mut session = Box::new(Session {
        clerk: Clerk::new(Book::new(arena)),
        ring,
        counter,
        available: BTreeSet::new(),
        lent: BTreeSet::new(),
    });
    let _ = (script.as_chunks().0.iter()).try_for_each(|step| session.step(step));
    // SAFETY: the session is over.
    unsafe { Arena::destroy(arena) };
}

/// A clerk, and what its book should say of each slot, as packed loans.
struct Session {
    clerk: Clerk,
    ring: &'static Ring,
    counter: &'static Counter,
    available: BTreeSet<u64>,
    lent: BTreeSet<u64>,
}

impl Session {
    /// Four bytes spell a plausible message, two say whether and where to spoil it, and eight how.
    fn step(&mut self, step: &[u8; 14]) -> Result<(), Objection> {
        let [kind, a, b, c, spoil, place, noise @ ..] = *step;
        let noise = u64::from_le_bytes(noise);
        let mut words = self.compose(kind, [a, b, c].map(u32::from), noise);
        let (start, place) = (self.ring.posted.load(Relaxed), usize::from(place));
        let mut claimed = words.len() as u32;
        match spoil {
            0..=249 => {}
            250..=253 => words[place % claimed as usize] ^= noise & LOW_OR_INVALID,
            254 => claimed = noise as u32,
            255 => claimed = place as u32,
        }
        for (&word, position) in words.iter().zip(start..) {
            self.ring.word(position).store(word, Relaxed);
        }
        self.ring.posted.store(start.wrapping_add(claimed), Relaxed);
        self.clerk.serve(self.ring, self.counter)?;

        // Anything else was read as no message or as several, whose answers are gone.
        let (kind, len) = message::split(words[0]);
        let one_message = claimed == len + 1 && claimed as usize == words.len();
        one_message.then_some(()).ok_or(Objection::Malformed)?;
        self.judge(Message::read(kind, &words[1..]).unwrap());
        Ok(())
    }

    fn compose(&self, kind: u8, [a, b, c]: [u32; 3], noise: u64) -> Vec<u64> {
        let some_lent = self
            .lent
            .iter()
            .skip(a as usize)
            .step_by(b as usize % 4 + 1);
        let some_lent: Vec<u64> = some_lent.copied().take(c as usize % 65).collect();
        let in_book = |bag| self.slots_of(bag).next().is_some();
        let enrolment = Enrolment {
            bag: (a % 8..).find(|&bag| !in_book(bag)).unwrap(),
            pool: b % 3,
            slots: 1 + c * (b / 16 + 1),
            bytes: a << 12,
        };
        let usable: Vec<u64> = (0..b % 65)
            .map(|turn| noise.rotate_left(turn) | 1)
            .collect();
        let message = match kind % 12 {
            0 | 1 => Message::Enrol(enrolment, &usable),
            2..=4 => Message::Order {
                pool: a % 4,
                tray: b % 32,
                count: c * (a / 32 + 1),
            },
            5..=8 => Message::Give(&some_lent),
            9 | 10 => Message::Release([Urge::Surplus, Urge::Pages, Urge::Space][a as usize % 3]),
            _ => Message::Dismiss(a % 16),
        };
        let mut words = Vec::new();
        message.write(|word| words.push(word));
        words
    }

    /// Holds the clerk to what it did with a message that it accepted.
    fn judge(&mut self, message: Message) {
        let answer = self.counter.bag.load(Relaxed).checked_sub(1);
        match message {
            Message::Enrol(new, usable) => {
                assert_eq!(self.slots_of(new.bag).next(), None, "enrolled twice");
                let slots = (0..new.slots).filter(|&index| has(usable, index));
                let bag = new.bag;
                (self.available).extend(slots.map(|index| message::pack(Loan { bag, index })));
            }
            Message::Order { tray, count, .. } => {
                let tray = &self.counter.trays[tray as usize];
                assert!(tray.len.load(Relaxed) <= count);
                for word in &tray.loans[..tray.len.load(Relaxed) as usize] {
                    let loan = message::pack(message::unpack(word.load(Relaxed)));
                    assert!(self.available.remove(&loan), "lent what it did not have");
                    self.lent.insert(loan);
                }
            }
            Message::Give(words) => {
                for loan in words
                    .iter()
                    .map(|&word| message::pack(message::unpack(word)))
                {
                    assert!(self.lent.remove(&loan), "took back what it had not lent");
                    self.available.insert(loan);
                }
            }
            Message::Release(_) => {
                let told = self.counter.lent.each_ref().map(|word| word.load(Relaxed));
                for loan in answer.into_iter().flat_map(|bag| self.slots_of(bag)) {
                    let index = message::unpack(loan).index;
                    assert_eq!(has(&told, index), self.lent.contains(&loan));
                }
            }
            Message::Dismiss(bag) if answer.is_some() => {
                let is_other = |loan: &u64| message::unpack(*loan).bag != bag;
                assert!(self.lent.iter().all(is_other), "dismissed a bag in use");
                self.available.retain(is_other);
            }
            Message::Dismiss(_) => {}
        }
    }

    fn slots_of(&self, bag: u32) -> impl Iterator<Item = u64> {
        let all = self.available.iter().chain(&self.lent).copied();
        all.filter(move |&loan| message::unpack(loan).bag == bag)
    }
}

fn has(set: &[u64], index: u32) -> bool {
    (set.get(index as usize / 64)).is_some_and(|word| (word >> (index % 64)) & 1 != 0)
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(proptest::prelude::ProptestConfig {
        cases: 32,
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn no_message_misleads_the_clerk(script in proptest::collection::vec(0..=255_u8, 0..1400)) {
        send_messages(&script);
    }
}
