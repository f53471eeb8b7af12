//! Reading the memory in which a program may keep pointers, for the modes that look for them.
//!
//! The kernel copies each page, so one that has vanished or is protected costs an error and no fault.

#![allow(unsafe_code)]

use crate::heap::space::{Arena, GRANULE};
use crate::sys::Errno;
use crate::sys::memory::{self, Mappings, PageMap, Run, SURVEYED};
use crate::sys::pages::{self, Span, round_down};
use crate::sys::tags::untagged;

// Work is counted in bytes copied. This is what other work counts for.

/// A byte of the list of mappings, with its share of the survey that passes over each mapping.
const LIST_COST: usize = 32;
/// A page that the kernel looks up.
const LOOK_COST: usize = 16;
/// A page that the reader does not want.
const UNWANTED_COST: usize = 256;
/// A page that the kernel would not copy.
const REFUSAL_COST: usize = 4 << 10;

/// Whoever looks for pointers.
pub(crate) trait Reader {
    /// Whether to read shared memory too, and pages that are as they are in their file.
    const READS_SHARED: bool;

    fn wants(&self, page: Span) -> bool;

    /// The words are a copy, which the reader may overwrite.
    fn read(&mut self, words: &mut [usize]);
}

/// Holds addresses, and so lies in the arena, which no scan reads.
struct Buffers {
    words: [usize; 8 << 10],
    runs: [Run; SURVEYED],
    states: [usize; SURVEYED],
}

pub(crate) struct Scanner {
    /// The work done since `rewind`.
    pub cost: usize,
    arena: &'static Arena,
    mappings: Mappings,
    page_map: PageMap,
    buffers: &'static mut Buffers,
    /// What is to be read next, and the mapping after that.
    queue: &'static mut [Span; 2],
}

impl Scanner {
    /// Opens its files at once, since the program may later be unable to.
    pub fn new(arena: &'static Arena) -> Option<Self> {
        let memory = arena.allocate(size_of::<([u8; 16 << 10], Buffers)>())?;
        // SAFETY: the memory is new and lasts as the heap does. Zeroes are valid, and cost no page.
        let (text, buffers) = unsafe { memory.cast::<([u8; 16 << 10], Buffers)>().as_mut() };
        let mut scanner = Self {
            cost: 0,
            arena,
            mappings: Mappings::new(text),
            page_map: PageMap::default(),
            buffers,
            queue: arena.keep(Default::default())?,
        };
        _ = scanner.check_files();
        Some(scanner)
    }

    /// Opens the files again if they are a parent's, or the program has closed them. This comes
    /// before any reading, whenever the program has run in between.
    pub fn check_files(&mut self) -> Result<(), Errno> {
        if self.page_map.is_stale() {
            self.close_files();
        }
        if !self.mappings.is_open() {
            if !self.page_map.is_open() {
                self.page_map = PageMap::open();
            }
            self.mappings.open(!self.page_map.is_open())?;
        }
        Ok(())
    }

    pub fn close_files(&mut self) {
        self.mappings.close();
        self.page_map = PageMap::default();
    }

    /// Goes back to the lowest address.
    pub fn rewind(&mut self) {
        self.mappings.rewind();
        (self.cost, *self.queue) = (0, Default::default());
    }

    /// Reads the next part of the program's memory, of at most 128 pages. False once all is read.
    pub fn advance<R: Reader>(&mut self, reader: &mut R) -> Result<bool, Errno> {
        if self.queue[0].len == 0 {
            self.find_next(R::READS_SHARED)?;
        }
        let mut rest = self.queue[0];
        if rest.len == 0 {
            return Ok(false);
        }
        self.read_some(&mut rest, reader)?;
        self.queue[0] = rest;
        Ok(true)
    }

    /// Queues the next mappings that lie close together, so that many small ones take few surveys.
    /// The arena's guards keep it out of any such group.
    #[inline(never)]
    fn find_next(&mut self, with_shared: bool) -> Result<(), Errno> {
        let widest_gap = if self.page_map.is_open() {
            GRANULE / 2
        } else {
            0
        };
        let (done, mut group) = (self.queue[0].start, core::mem::take(&mut self.queue[1]));
        loop {
            let offset = self.mappings.offset();
            let mapping = match self.mappings.next() {
                // The thread that opened the list has exited.
                Err(Errno(libc::ESRCH)) => {
                    self.mappings.open(!self.page_map.is_open())?;
                    continue;
                }
                outcome => outcome?,
            };
            self.cost += LIST_COST * (self.mappings.offset() - offset);
            let Some(mapping) = mapping else { break };
            // A list that was opened again repeats itself.
            let from = mapping.span.start.max(done).max(group.end());
            let span = Span::between(from, mapping.span.end());
            if !mapping.may_have_data
                || (mapping.is_shared && !with_shared)
                || span.len == 0
                || self.arena.contains(span.start)
            {
                continue;
            } else if group.len == 0 {
                group = span;
            } else if span.start - group.end() <= widest_gap && group.len < 256 * GRANULE {
                group = Span::between(group.start, span.end());
            } else {
                self.queue[1] = span;
                break;
            }
        }
        if group.len > 0 {
            self.queue[0] = group;
        }
        Ok(())
    }

    /// Reads the whole words of `span`, as far as its pages have contents.
    pub fn read(&mut self, mut span: Span, reader: &mut impl Reader) -> Result<(), Errno> {
        // A stack may be a tagged block.
        span.start = untagged(span.start);
        span = Span::between(span.start.next_multiple_of(8), round_down(span.end(), 8));
        while span.len > 0 {
            self.read_some(&mut span, reader)?;
        }
        Ok(())
    }

    /// Reads from the start of `rest`, and takes that off it.
    #[inline(never)]
    fn read_some<R: Reader>(&mut self, rest: &mut Span, reader: &mut R) -> Result<(), Errno> {
        let (
            Buffers {
                words,
                runs,
                states,
            },
            page,
        ) = (&mut *self.buffers, pages::page_size());
        let mut pages = rest.outer_pages(page);
        let (runs, looked_up) = self.page_map.survey(&mut pages, runs, states);
        self.cost += looked_up * LOOK_COST;
        for run in runs {
            if run.is_blank() || (run.is_shared() && !R::READS_SHARED) {
                continue;
            }
            let (mut next, end) = (
                run.span().start.max(rest.start),
                run.span().end().min(rest.end()),
            );
            while next < end {
                let first = round_down(next, page);
                let ahead = Span::between(first, end.min(first + size_of_val(words)));
                let ahead = ahead.outer_pages(page).pages(page);
                let wanted = ahead.take_while(|&page| reader.wants(page)).count();
                let len = Span::between(next, end.min(first + wanted * page)).len;
                let (count, skip_cost) = match len {
                    0 => (0, UNWANTED_COST),
                    _ => (memory::read(next, &mut words[..len / 8])?, REFUSAL_COST),
                };
                reader.read(&mut words[..count]);
                (next, self.cost) = match count {
                    0 => (first + page, self.cost + skip_cost),
                    _ => (next + 8 * count, self.cost + 8 * count),
                };
            }
        }
        *rest = Span::between(pages.start, rest.end());
        Ok(())
    }
}
