//! How slots pass between the ledger and a buffer, in batches.

use super::Heap;
use super::pools::Use;
use crate::cache::{Buffer, Local, MAX_BATCH};
use crate::diagnose::{Fault, FaultKind};
use crate::ledger::{Loan, SizeClass};
use crate::server::Custody;
use crate::slot::{PoolKey, Ticket, Word};

impl Heap {
    /// Borrows from the ledger until `buffer` can be drawn from.
    #[inline(never)]
    pub(super) fn refill(
        &self,
        buffer: &mut Buffer,
        local: &mut Local,
        key: PoolKey,
        usage: Use,
    ) -> Option<()> {
        let shard = self.shared.pools.shard(key.class);
        let spare = if usage == Use::Own { buffer.batch() } else { 1 };
        let incomplete = buffer.missing_candidates() > 0;
        let mut indices = [0; 4 * MAX_BATCH];
        local.draining[key.class.index()] = false;
        while !buffer.can_draw() {
            let wanted = buffer.shortfall(spare).min(indices.len());
            let lot = self.ledger(shard).take(
                key.class,
                buffer.pool,
                buffer.claim,
                &mut indices[..wanted],
            );
            let Some(lot) = lot else {
                buffer.claim = Some(self.add_bag(buffer, key, &mut local.random)?);
                continue;
            };
            let bag = *shard.bags.get(lot.bag as usize)?;
            buffer.claim = Some(lot.bag);
            let (indices, ticket) = (&indices[..lot.count], bag.tickets());
            if bag.is_forgetful() {
                // So that the fast path can trust a word that says its slot was never used.
                let words = indices.iter().map(|&index| ticket(index).slot().word());
                let zero = words.filter(|word| word.load().unpinned() == Word::FRESH);
                zero.for_each(|word| word.publish(Word::FORGOTTEN));
            }
            if let Some(seals) = self.seals() {
                for slot in indices.iter().map(|&index| ticket(index).slot()) {
                    let word = slot.word().load();
                    seals.of(slot).pass(Custody::Ledger, Custody::Buffer(word));
                }
            }
            if usage == Use::Own {
                self.place_guards(bag, &mut local.random);
                if let Some(&last) = indices.last() {
                    self.populate_through(ticket(last).slot());
                }
                // They will be drawn in no order that the processor could foresee.
                indices
                    .iter()
                    .for_each(|&index| ticket(index).slot().prefetch());
            }
            buffer.stock(indices, ticket);
        }
        if incomplete {
            buffer.choose_next(&mut local.random);
        }
        Some(())
    }

    /// Returns to the ledger a batch of slots of one class. False if there were none.
    #[inline(never)]
    pub(super) fn give_batch(
        &self,
        local: &mut Local,
        tickets: impl Iterator<Item = Ticket>,
    ) -> bool {
        let (mut loans, mut count, mut last) = ([Loan::default(); MAX_BATCH], 0, None);
        for (loan, ticket) in loans.iter_mut().zip(tickets) {
            (*loan, count, last) = (ticket.loan(), count + 1, Some(ticket));
        }
        last.inspect(|last| self.give(local, last.slot().bag.key.class, &loans[..count]))
            .is_some()
    }

    pub(super) fn give(&self, local: &mut Local, class: SizeClass, loans: &[Loan]) {
        let shard = self.shared.pools.shard(class);
        let mut ledger = self.ledger(shard);
        if let Err(loan) = ledger.give(class, loans) {
            let address = shard.slot(loan).map_or(0, |slot| slot.start);
            local.record(Fault::new(FaultKind::MetadataCorruption, address, None));
        }
        while ledger.has_surplus() && self.release_next_bag(local, &mut ledger) {}
    }
}
