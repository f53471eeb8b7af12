//! Reading all of the program's private memory that is in use, a step at a time.
//!
//! The kernel copies each page, so one that has vanished or is protected costs an error and no fault.

use super::marks::Marks;
use crate::heap::space::{Arena, Stack};
use crate::heap::{Heap, Owner};
use crate::sys::Errno;
use crate::sys::memory::{self, PageMap};
use crate::sys::pages::{Span, round_down};

const BUFFER_WORDS: usize = 8 << 10;
/// A step ends when it has read this much, which takes a few milliseconds if every word is a pointer.
const STEP_BYTES: usize = 512 << 10;
/// What a page that is skipped counts for.
const SKIP_COST: usize = 16;
/// What a page of vacant slots counts for.
const VACANCY_COST: usize = 256;
/// What a page counts for that the kernel would not copy.
const REFUSAL_COST: usize = 4 << 10;
/// How much of the sweeping thread's own stack is read again, as a round begins and ends.
const STACK_BYTES: usize = 256 << 10;

pub(super) struct Scan {
    /// What is left to read.
    spans: Stack<Span>,
    buffer: &'static mut [usize; BUFFER_WORDS],
    page_states: &'static mut [u64; STEP_BYTES / 4096],
    cost: usize,
    found: usize,
}

impl Scan {
    pub fn new(arena: &Arena) -> Option<Self> {
        // A scan at a limit on memory may not be able to grow this.
        let mut spans = Stack::default();
        spans.grow_to(1024, arena)?;
        Some(Self {
            spans,
            buffer: arena.keep_array(|_| 0)?,
            page_states: arena.keep_array(|_| 0)?,
            cost: 0,
            found: 0,
        })
    }

    /// Of the latest round.
    pub fn bytes_read(&self) -> usize {
        self.cost
    }

    /// The held blocks to which the latest round found a pointer.
    pub fn blocks_found(&self) -> usize {
        self.found
    }

    pub fn begin(&mut self, heap: &Heap, marks: Marks) -> Result<(), Errno> {
        self.spans.drain().for_each(drop);
        (self.cost, self.found) = (0, 0);
        memory::private_mappings(self.buffer, |span| {
            if !heap.arena.contains(span.start) {
                let room = self.spans.make_room(heap.arena);
                room.ok_or(Errno(libc::ENOMEM))?.put(span);
            }
            Ok(())
        })?;
        if self.spans.is_empty() {
            // Every process has a stack, so a sandbox has masked the list.
            return Err(Errno(libc::ENODATA));
        }
        self.read_own_thread(heap, marks, &PageMap::open())
    }

    /// True once all has been read.
    pub fn step(&mut self, heap: &Heap, marks: Marks) -> Result<bool, Errno> {
        let (page_map, enough) = (PageMap::open(), self.cost + STEP_BYTES);
        while self.cost < enough {
            let Some(rest) = self.spans.last_mut() else {
                return self.read_own_thread(heap, marks, &page_map).map(|()| true);
            };
            match rest.take(rest.len.clamp(1, STEP_BYTES)) {
                Some(part) => self.read_used(heap, marks, &page_map, part)?,
                None => _ = self.spans.pop(),
            }
        }
        Ok(false)
    }

    /// Pointers move fastest through the registers and the stack.
    #[inline(never)]
    fn read_own_thread(&mut self, heap: &Heap, marks: Marks, map: &PageMap) -> Result<(), Errno> {
        let registers = memory::preserved_registers();
        self.found += marks.note(heap, &registers);
        let top = core::hint::black_box(&raw const registers) as usize;
        let end = round_down(top + STACK_BYTES, heap.page);
        self.read_used(heap, marks, map, Span::between(top, end))
    }

    /// Reads what the program has written in `span`, which ends with a page. `page_states` has room
    /// for all its pages.
    fn read_used(
        &mut self,
        heap: &Heap,
        marks: Marks,
        map: &PageMap,
        span: Span,
    ) -> Result<(), Errno> {
        let pages = span.outer_pages(heap.page);
        let count = pages.len / heap.page;
        self.cost += count * SKIP_COST;
        map.read(pages.start / heap.page, &mut self.page_states[..count]);
        for (page, state) in pages.pages(heap.page).zip(self.page_states.iter_mut()) {
            if PageMap::is_used(*state) && is_vacant(heap, page) {
                (*state, self.cost) = (0, self.cost + VACANCY_COST);
            }
        }
        let mut first = 0;
        while first < count {
            let states = self.page_states[first..count].iter();
            let used = states.take_while(|&&state| PageMap::is_used(state)).count();
            let start = pages.start + first * heap.page;
            self.read(heap, marks, start.max(span.start), start + used * heap.page)?;
            first += used + 1;
        }
        Ok(())
    }

    /// Passes over any page that cannot be read.
    fn read(
        &mut self,
        heap: &Heap,
        marks: Marks,
        mut next: usize,
        end: usize,
    ) -> Result<(), Errno> {
        while next < end {
            let words = &mut self.buffer[..BUFFER_WORDS.min((end - next) / 8)];
            let count = memory::read(next, words)?;
            self.found += marks.note(heap, &words[..count]);
            (next, self.cost) = match count {
                0 => (
                    round_down(next, heap.page) + heap.page,
                    self.cost + REFUSAL_COST,
                ),
                _ => (next + 8 * count, self.cost + 8 * count),
            };
        }
        Ok(())
    }
}

/// Whether `page` is in a bag and has no block. Counting such pages would put off the next round, and
/// so make more of them.
fn is_vacant(heap: &Heap, page: Span) -> bool {
    let Owner::Slot(slot) = heap.owner(page.start) else {
        return false;
    };
    let mut slots = slot.bag().slots_in(page);
    slot.bag().is_mapped() && slots.all(|slot| slot.word().load().is_vacant())
}
