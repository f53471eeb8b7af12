//! Which slots are lent out. Decides, but never touches a program's memory.

mod allowance;
mod book;
mod list;
mod slot_set;

pub(crate) use allowance::Allowance;
pub(crate) use book::{BagId, Book, Enrolment, Loan, Lot, PoolId, Urge};
pub(crate) use slot_set::{MAX_SLOTS, SlotSet};
