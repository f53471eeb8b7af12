//! Reading all of the program's private memory that is in use, a step at a time.
//!
//! The kernel copies each page, so one that has vanished or is protected costs an error and no fault.

use super::marks::Marks;
use crate::heap::Heap;
use crate::heap::space::{Arena, Stack};
use crate::sys::Errno;
use crate::sys::memory::{self, PageMap};
use crate::sys::pages::Span;

const BUFFER_WORDS: usize = 8 << 10;
/// A step ends when it has read this much. A page that it skips counts for `SKIP_COST` bytes.
const STEP_BYTES: usize = 2 << 20;
const SKIP_COST: usize = 16;
/// How much of the sweeping thread's own stack is read again, as a round begins and ends.
const STACK_BYTES: usize = 256 << 10;

pub(super) struct Scan {
    /// What is left to read.
    spans: Stack<Span>,
    buffer: &'static mut [usize; BUFFER_WORDS],
    page_states: &'static mut [u64; 512],
    cost: usize,
}

impl Scan {
    pub fn new(arena: &Arena) -> Option<Self> {
        Some(Self {
            spans: Stack::default(),
            buffer: arena.keep_array(|_| 0)?,
            page_states: arena.keep_array(|_| 0)?,
            cost: 0,
        })
    }

    /// Of the latest round.
    pub fn bytes_read(&self) -> usize {
        self.cost
    }

    pub fn begin(&mut self, heap: &Heap, marks: &Marks) -> Result<(), Errno> {
        self.spans.drain().for_each(drop);
        self.cost = 0;
        memory::private_mappings(self.buffer, |span| {
            if !heap.arena.contains(span.start) {
                self.spans
                    .make_room(heap.arena)
                    .ok_or(Errno(libc::ENOMEM))?
                    .put(span);
            }
            Ok(())
        })?;
        self.read_own_thread(heap, marks)
    }

    /// True once all has been read.
    pub fn step(&mut self, heap: &Heap, marks: &Marks) -> Result<bool, Errno> {
        let (page_map, enough) = (PageMap::open(), self.cost + STEP_BYTES);
        while self.cost < enough {
            let Some(rest) = self.spans.last_mut() else {
                return self.read_own_thread(heap, marks).map(|()| true);
            };
            let Some(part) = rest.take(rest.len.min(self.page_states.len() * heap.page).max(1))
            else {
                self.spans.pop();
                continue;
            };
            let count = part.len / heap.page;
            self.cost += count * SKIP_COST;
            page_map.read(part.start / heap.page, &mut self.page_states[..count]);
            let mut first = 0;
            while first < count {
                let states = self.page_states[first..count].iter();
                let used = states.take_while(|&&state| PageMap::is_used(state)).count();
                let (start, len) = (part.start + first * heap.page, used * heap.page);
                self.read(heap, marks, Span { start, len })?;
                first += used + 1;
            }
        }
        Ok(false)
    }

    /// Pointers move fastest through the registers and the stack.
    #[inline(never)]
    fn read_own_thread(&mut self, heap: &Heap, marks: &Marks) -> Result<(), Errno> {
        let registers = memory::preserved_registers();
        marks.note(heap, &registers);
        let (start, len) = (
            core::hint::black_box(&raw const registers) as usize,
            STACK_BYTES,
        );
        let mut rest = Span { start, len };
        while let read @ 1.. = self.read_once(heap, marks, rest)? {
            rest.take(read);
        }
        Ok(())
    }

    fn read(&mut self, heap: &Heap, marks: &Marks, mut rest: Span) -> Result<(), Errno> {
        while rest.len > 0 {
            let read = self.read_once(heap, marks, rest)?;
            rest.take(read.max(heap.page));
        }
        Ok(())
    }

    /// Reads from the start of `span`, and returns how much of it could be read.
    fn read_once(&mut self, heap: &Heap, marks: &Marks, span: Span) -> Result<usize, Errno> {
        let words = &mut self.buffer[..BUFFER_WORDS.min(span.len / 8)];
        let count = memory::read(span.start, words)?;
        marks.note(heap, &words[..count]);
        self.cost += 8 * count;
        Ok(8 * count)
    }
}
