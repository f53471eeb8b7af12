//! Returning to the heap what a scan found no pointer to, a step at a time.
//!
//! A program may keep stale pointers for good, so a bag that is mostly held gives up its pages.

use super::marks::Marks;
use crate::heap::slot::{Bag, Vacant};
use crate::heap::space::{Arena, Stack};
use crate::heap::{Cache, Heap, readmit};

/// A step ends when it has cost this much. Looking at a mark costs one.
const STEP_COST: usize = 1 << 19;
/// A slot also costs a quarter for each of its bytes, which are verified if its pages go.
const SLOT_COST: usize = 128;
const LARGE_COST: usize = STEP_COST / 64;

pub(super) struct GiveBack {
    /// The next record to look at. After the bags come the large blocks.
    is_past_bags: bool,
    record: usize,
    batch: Stack<Vacant>,
}

impl GiveBack {
    pub fn new(arena: &Arena) -> Option<Self> {
        let (is_past_bags, record, mut batch) = (false, 0, Stack::default());
        batch.grow_to(64, arena)?;
        Some(Self {
            is_past_bags,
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
            if let Some(&bag) = heap.all_bags().get(index).filter(|_| !self.is_past_bags) {
                let ((count, held), class) = (self.empty(heap, cache, marks, bag), bag.key.class);
                bytes += count * class.slot_size();
                cost += class.slots_in_bag() + count * (SLOT_COST + class.slot_size() / 4);
                if 2 * held * class.slot_size() >= class.bag_len() {
                    let any = heap.trim_bag(&mut cache.local, bag);
                    cost += held * if any { class.slot_size() / 4 } else { 8 };
                }
            } else if !self.is_past_bags {
                (self.is_past_bags, self.record) = (true, 0);
            } else if let Some(record) = heap.large_records().get(index) {
                cost += 16;
                if marks.take(&record.mark) {
                    (cost, bytes) = (cost + LARGE_COST, bytes + record.block().size);
                    // SAFETY: the record was held, and its hold has just ended.
                    unsafe { heap.readmit_large(record) };
                }
            } else {
                (self.is_past_bags, self.record) = (false, 0);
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
                if let Some((room, slot)) = self.batch.room().zip(bag.slot(index)) {
                    // SAFETY: the mark stood for the value that `hold_slots` was given.
                    room.put(unsafe { Vacant::new(slot) });
                }
                if self.batch.room().is_none() {
                    // SAFETY: the slots are of the bag.
                    unsafe { readmit(heap, &mut cache.local, bag.key.class, &mut self.batch) };
                }
                count += 1;
            }
            held += usize::from(Marks::is_held(mark));
        }
        // SAFETY: the slots are of the bag.
        unsafe { readmit(heap, &mut cache.local, bag.key.class, &mut self.batch) };
        (count, held)
    }
}
