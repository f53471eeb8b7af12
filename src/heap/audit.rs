//! For the model: comparing the ledger with the words.

use super::slot::State;
use super::{Cache, Heap};

impl Heap {
    /// Takes back all that is idle, and returns the bytes of the slots that are on loan even so,
    /// and vacant. Every cache but `cache` is idle. A keeper's books are not looked at.
    pub fn audit(&self, cache: &mut Cache) -> usize {
        self.reclaim(cache);
        let mut vacant_bytes = 0;
        for bag in self.bags() {
            let ledger = self.ledger(bag.key.class);
            for slot in bag.slots() {
                let (word, start) = (slot.word().load(), slot.span().start);
                let is_settled = word.state() != State::Busy && !word.is_pinned();
                assert!(is_settled, "slot {start:#x} was left as {word:x?}");
                match ledger.is_lent(slot) {
                    Some(false) => assert!(!word.is_in_use(), "slot {start:#x} is not on loan"),
                    Some(true) if word.is_vacant() => vacant_bytes += slot.span().len,
                    _ => {}
                }
            }
        }
        vacant_bytes
    }
}
