//! The ledger in a process of its own, after Heap Server (Kharbutli et al., ASPLOS 2006).
//!
//! ```text
//!  program                                       server
//!  `Line` --- requests, which it writes -------> `Clerk` -> `Book`
//!         <-- replies, which it can only read --
//! ```
//!
//! What the program must keep for itself is authenticated: see `seals`.

#![allow(unsafe_code)]

mod channel;
mod clerk;
#[cfg(any(test, fuzzing))]
pub(crate) mod hostile;
mod keeper;
mod line;
mod link;
mod message;
mod seals;

pub(crate) use keeper::Server;
