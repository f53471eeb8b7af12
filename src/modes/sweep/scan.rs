//! Looking for pointers to what is due in all of the program's private memory, a step at a time.

use super::marks::Marks;
use crate::heap::{Heap, Owner};
use crate::scan::{Reader, Scanner};
use crate::sys::pages::Span;
use crate::sys::{Errno, memory};

/// A step ends when it has read this much, which takes a millisecond if every word is a pointer.
const STEP_BYTES: usize = 512 << 10;
/// How much of the sweeping thread's own stack is read again, as a round begins and ends.
const STACK_BYTES: usize = 256 << 10;

pub(super) struct Scan<'a> {
    pub heap: &'a Heap,
    pub marks: Marks,
    /// The held blocks to which the round has found a pointer.
    pub found: &'a mut usize,
}

impl Scan<'_> {
    pub fn begin(&mut self, scanner: &mut Scanner) -> Result<(), Errno> {
        *self.found = 0;
        scanner.check_files()?;
        scanner.rewind();
        self.read_own_thread(scanner)
    }

    /// True once all has been read.
    pub fn step(&mut self, scanner: &mut Scanner) -> Result<bool, Errno> {
        scanner.check_files()?;
        let enough = scanner.cost + STEP_BYTES;
        while scanner.cost < enough {
            if !scanner.advance(self)? {
                return self.read_own_thread(scanner).map(|()| true);
            }
        }
        Ok(false)
    }

    /// Pointers move fastest through the registers and the stack.
    #[inline(never)]
    fn read_own_thread(&mut self, scanner: &mut Scanner) -> Result<(), Errno> {
        let registers = memory::preserved_registers();
        *self.found += self.marks.note(self.heap, &registers);
        let start = core::hint::black_box(&raw const registers) as usize;
        scanner.read(Span::between(start, start + STACK_BYTES), self)
    }
}

impl Reader for Scan<'_> {
    const READS_SHARED: bool = false;

    /// Not if it is in a bag and has no block. Counting such pages would put off the next round,
    /// and so make more of them.
    fn wants(&self, page: Span) -> bool {
        let Owner::Slot(slot) = self.heap.owner(page.start) else {
            return true;
        };
        let mut slots = slot.bag().slots_in(page);
        !slot.bag().is_mapped() || !slots.all(|slot| slot.state().load().history().is_some())
    }

    fn read(&mut self, words: &mut [usize]) {
        *self.found += self.marks.note(self.heap, self.marks.sift(words));
    }
}
