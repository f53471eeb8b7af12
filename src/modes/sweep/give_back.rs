//! Returning to the heap what a scan found no pointer to, a step at a time.
//!
//! A program may keep stale pointers for good, so a bag that is mostly held gives up its pages.

use super::marks::Marks;
use crate::heap::slot::{Bag, Vacant};
use crate::heap::space::{Arena, Stack};
use crate::heap::{BOOKS, Cache, Heap};

/// A step ends when it has cost this much. Looking at a mark costs one.
const STEP_COST: usize = 1 << 19;
/// A slot also costs a quarter for each of its bytes, which are verified if its pages go.
const SLOT_COST: usize = 128;
const LARGE_COST: usize = STEP_COST / 64;

pub(super) struct GiveBack {
    /// The next record to look at. After the last book's bags come the large blocks.
    book: usize,
    record: usize,
    batch: Stack<Vacant>,
}

impl GiveBack {
    pub fn new(arena: &Arena) -> Option<Self> {
        let (book, record, mut batch) = (0, 0, Stack::default());
        batch.grow_to(64, arena)?;
        Some(Self {
            book,
            record,
            batch,
        })
    }

    /// Returns how many bytes it gave back, and whether those were the last.
    pub fn step(&mut self, heap: &Heap, cache: &mut Cache, marks: Marks) -> (usize, bool) {
        let (mut cost, mut bytes) = (0, 0);
        while cost < STEP_COST {
            let index = self.record;
            self.record += 1;
            if self.book < BOOKS {
                let Some(&bag) = heap.bags_of(self.book).get(index) else {
                    (self.book, self.record) = (self.book + 1, 0);
                    continue;
                };
                let ((count, held), class) = (self.empty(heap, cache, marks, bag), bag.key.class);
                bytes += count * class.slot_size();
                cost += class.slots_in_bag() + count * (SLOT_COST + class.slot_size() / 4);
                if 2 * held * class.slot_size() >= class.bag_len() {
                    // SAFETY: only a round ends a hold, and this is the round.
                    let any =
                        unsafe { heap.release_held(&mut cache.local, bag, marks.held_in(bag)) };
                    cost += held * if any { class.slot_size() / 4 } else { 8 };
                }
            } else if let Some(record) = heap.large_records().get(index) {
                cost += 16;
                if marks.take(&record.mark) {
                    (cost, bytes) = (cost + LARGE_COST, bytes + record.block().size);
                    heap.readmit_large(record);
                }
            } else {
                (self.book, self.record) = (0, 0);
                return (bytes, true);
            }
        }
        (bytes, false)
    }

    /// Gives back the slots of `bag` that are due, and returns their number and that of those
    /// still held.
    fn empty(
        &mut self,
        heap: &Heap,
        cache: &mut Cache,
        marks: Marks,
        bag: &'static Bag,
    ) -> (usize, usize) {
        let (mut count, mut held) = (0, 0);
        for (index, mark) in marks.of(bag).iter().enumerate() {
            if marks.take(mark) {
                if let Some(room) = self.batch.room() {
                    // SAFETY: the mark stood for the value that `hold_slots` was given.
                    room.put(unsafe { Vacant::new(bag, index) });
                }
                if self.batch.room().is_none() {
                    heap.readmit_slots(&mut cache.local, &mut self.batch);
                }
                count += 1;
            }
            held += usize::from(Marks::is_held(mark));
        }
        heap.readmit_slots(&mut cache.local, &mut self.batch);
        (count, held)
    }
}
