//! What a program asks of its server, and how that is written.
//!
//! A message is a head of kind and length, then that many words. A word holds two numbers.

use crate::heap::ledger::{BagId, Enrolment, Loan, MAX_SLOTS, PoolId, Urge};

pub(super) const MOST_LOANS: usize = 64;
pub(super) const LONGEST_BODY: usize = 2 + MAX_SLOTS / 64;

const ENROL: u32 = 1;
const ORDER: u32 = 2;
const GIVE: u32 = 3;
const RELEASE: u32 = 4;
const DISMISS: u32 = 5;

/// Each stands for a method of `Book`.
#[derive(Clone, Copy)]
pub(super) enum Message<'a> {
    /// With the words of its set of usable slots.
    Enrol(Enrolment, &'a [u64]),
    /// Takes up to `count` slots, and leaves them on a tray.
    Order {
        pool: PoolId,
        tray: u32,
        count: u32,
    },
    Give(&'a [u64]),
    Release(Urge),
    Dismiss(BagId),
}

/// Why a server leaves a program that is still running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Objection {
    Malformed = 1,
    NotLent,
    NotEnrolled,
}

impl Objection {
    pub fn explain(code: u32) -> &'static str {
        match code {
            0 => "the ledger's server has died",
            _ if code == Self::Malformed as u32 => {
                "metadata corruption: the ledger's server was sent a malformed message"
            }
            _ if code == Self::NotLent as u32 => {
                "metadata corruption: the ledger's server was given a slot that it had not lent"
            }
            _ => "the ledger's server could not record a bag: no memory, or metadata corruption",
        }
    }
}

impl<'a> Message<'a> {
    /// Passes each word to `put`.
    #[inline]
    pub fn write(self, put: impl FnMut(u64)) {
        let (kind, fields, rest): (_, &[u64], &[u64]) = match self {
            Self::Enrol(new, usable) => {
                let fields = [join(new.bag, new.pool), join(new.slots, new.bytes)];
                (ENROL, &{ fields }, usable)
            }
            Self::Order { pool, tray, count } => (ORDER, &[pool.into(), join(tray, count)], &[]),
            Self::Give(loans) => (GIVE, &[], loans),
            Self::Release(urge) => (RELEASE, &[urge as u64], &[]),
            Self::Dismiss(bag) => (DISMISS, &[bag.into()], &[]),
        };
        let head = [join(kind, (fields.len() + rest.len()) as u32)];
        head.iter().chain(fields).chain(rest).copied().for_each(put);
    }

    pub fn read(kind: u32, body: &'a [u64]) -> Option<Self> {
        Some(match (kind, body) {
            (ENROL, &[names, sizes, ref usable @ ..]) => {
                let ((bag, pool), (slots, bytes)) = (split(names), split(sizes));
                let new = Enrolment {
                    bag,
                    pool,
                    slots,
                    bytes,
                };
                Self::Enrol(new, usable)
            }
            (ORDER, &[pool, wish]) => {
                let (pool, (tray, count)) = (pool.try_into().ok()?, split(wish));
                Self::Order { pool, tray, count }
            }
            (GIVE, loans) if loans.len() <= MOST_LOANS => Self::Give(loans),
            (RELEASE, &[urge]) => {
                Self::Release(*[Urge::Surplus, Urge::Pages, Urge::Space].get(urge as usize)?)
            }
            (DISMISS, &[bag]) => Self::Dismiss(bag.try_into().ok()?),
            _ => return None,
        })
    }
}

#[inline]
fn join(low: u32, high: u32) -> u64 {
    u64::from(low) | (u64::from(high) << 32)
}

#[inline]
pub(super) fn split(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

#[inline]
pub(super) fn pack(loan: Loan) -> u64 {
    join(loan.bag, loan.index)
}

#[inline]
pub(super) fn unpack(word: u64) -> Loan {
    let (bag, index) = split(word);
    Loan { bag, index }
}
