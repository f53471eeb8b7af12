//! The live blocks, and which of them pointers lead to.

use core::{mem, slice};

use crate::heap::{Heap, Owner};
use crate::scan::{Reader, Scanner};
use crate::sys::pages::Span;
use crate::sys::tags::untagged;
use crate::sys::{Errno, Scratch};

#[derive(Clone, Copy)]
pub(super) struct Node {
    pub block: Span,
    /// Whether the present walk has come to it.
    pub is_seen: bool,
    /// Whether it is lost only because another block is.
    pub is_indirect: bool,
    /// The same for blocks that are reported together.
    pub group: usize,
    pub group_bytes: usize,
    /// The next node that has been seen and not yet read, or [`NONE`].
    next: usize,
}

const NONE: usize = usize::MAX;

pub(super) struct Graph<'a> {
    heap: &'a Heap,
    /// In the order of their addresses, while pointers are followed.
    pub nodes: &'a mut [Node],
    /// The first node that has been seen and not yet read.
    unread: usize,
}

/// Each block, and whether a call is at work on it. The contents of such a block are roots.
fn blocks(heap: &Heap) -> impl Iterator<Item = (Span, bool)> {
    let slots = heap.bags().flat_map(|bag| bag.slots());
    let small = slots.filter_map(|slot| match slot.state().load() {
        state if state.is_in_use() => Some((slot.block(state).span(), false)),
        state if state.is_busy() && slot.bag().has_bytes() => Some((slot.span(), true)),
        _ => None,
    });
    let large = (heap.large_records().iter()).filter(|record| record.phase().is_in_use());
    small.chain(large.map(|record| (record.block().span(), false)))
}

impl<'a> Graph<'a> {
    /// The other threads have stopped. `room` gets the memory of the nodes.
    pub fn new(heap: &'a Heap, room: &'a mut Option<Scratch>) -> Option<Self> {
        let count = blocks(heap).count();
        let bytes = room
            .insert(Scratch::new((count + 1) * size_of::<Node>())?)
            .bytes();
        // SAFETY: the mapping is aligned, is long enough, and its zeroes make valid nodes.
        let nodes = unsafe { slice::from_raw_parts_mut(bytes.as_mut_ptr().cast::<Node>(), count) };
        for (node, found) in nodes.iter_mut().zip(blocks(heap)) {
            (node.block, node.is_seen) = found;
        }
        let unread = NONE;
        Some(Self {
            heap,
            nodes,
            unread,
        })
    }

    /// One function for every order, since each copy of a sort takes kilobytes of code.
    #[inline(never)]
    pub fn sort(&mut self, key: fn(&Node) -> (bool, usize, usize)) {
        self.nodes.sort_unstable_by_key(key);
    }

    /// Begins a walk, from the nodes that are marked as seen.
    pub fn begin(&mut self) {
        self.sort(|node| (false, node.block.start, 0));
        for index in 0..self.nodes.len() {
            if self.nodes[index].is_seen {
                self.see(index);
            }
        }
    }

    /// Follows the pointers in all memory outside the heap, but for `dead_stack`.
    pub fn read_roots(&mut self, scanner: &mut Scanner, dead_stack: Span) -> Result<(), Errno> {
        // This thread's stack may itself be a block, or share a page with its dead part.
        let top = dead_stack.end();
        self.follow(top);
        scanner.read(
            Span::between(top, top.next_multiple_of(self.heap.page)),
            self,
        )?;
        let (start, len) = (self.nodes.as_ptr() as usize, size_of_val(self.nodes));
        let mut roots = Roots {
            graph: self,
            left_out: [Span { start, len }, dead_stack],
        };
        while scanner.advance(&mut roots)? {}
        Ok(())
    }

    /// Ends the walk, and drops every node that it has come to.
    pub fn drop_reached(&mut self, scanner: &mut Scanner) -> Result<(), Errno> {
        self.read_seen(scanner, |_| {})?;
        let mut kept = 0;
        for index in 0..self.nodes.len() {
            self.nodes[kept] = self.nodes[index];
            kept += usize::from(!self.nodes[kept].is_seen);
        }
        self.nodes = &mut mem::take(&mut self.nodes)[..kept];
        Ok(())
    }

    /// Leaves the fewest nodes direct from which all others can be reached, such as one of a cycle.
    ///
    /// After the first pass, only a later direct node can lead to an earlier one. So the second
    /// goes backwards.
    pub fn find_indirect(&mut self, scanner: &mut Scanner) -> Result<(), Errno> {
        let count = self.nodes.len();
        for is_backwards in [false, true] {
            self.nodes.iter_mut().for_each(|node| node.is_seen = false);
            for index in (0..count).map(|it| if is_backwards { count - 1 - it } else { it }) {
                if !self.nodes[index].is_indirect {
                    self.see(index);
                    self.read_seen(scanner, |node| node.is_indirect = true)?;
                    self.nodes[index].is_indirect = false;
                }
            }
        }
        Ok(())
    }

    fn see(&mut self, index: usize) {
        self.nodes[index].is_seen = true;
        self.nodes[index].next = mem::replace(&mut self.unread, index);
    }

    /// Reads the blocks that have been seen, and all that they lead to.
    fn read_seen(&mut self, scanner: &mut Scanner, each: fn(&mut Node)) -> Result<(), Errno> {
        const LEAST_PAGE: usize = 4096;
        while let Some(node) = self.nodes.get_mut(self.unread) {
            each(node);
            self.unread = node.next;
            let block = node.block;
            if block.len >= LEAST_PAGE || block.start.is_multiple_of(LEAST_PAGE) {
                scanner.read(block, self)?;
                continue;
            }
            for word in block.inner_pages(8).pages(8) {
                // SAFETY: the block has no page of its own that the program could have protected.
                // Nobody frees it: the other threads have stopped, or have no pointer to it.
                self.follow(unsafe { *(word.start as *const usize) });
            }
        }
        Ok(())
    }

    /// The last node that starts at or before `address`.
    fn before(&self, address: usize) -> Option<usize> {
        let count = self
            .nodes
            .partition_point(|node| node.block.start <= address);
        count.checked_sub(1)
    }

    /// A pointer just past a block leads to it. So does one to any other part of its slot, which may
    /// be all that a thread has that was stopped inside `malloc` or `free`.
    fn follow(&mut self, word: usize) {
        let word = untagged(word);
        let room = match self.heap.owner(word) {
            Owner::Nobody => return,
            Owner::Slot(slot) => slot.span(),
            Owner::Large(record) => Span::between(record.block().start, record.block().end() + 1),
        };
        if room.contains(word)
            && let Some(index) = self.before(room.end() - 1)
            && room.contains(self.nodes[index].block.start)
            && !self.nodes[index].is_seen
        {
            self.see(index);
        }
    }
}

impl Reader for Graph<'_> {
    const READS_SHARED: bool = true;

    fn wants(&self, _: Span) -> bool {
        true
    }

    fn read(&mut self, words: &mut [usize]) {
        words.iter().for_each(|&word| self.follow(word));
    }
}

/// Reads every page that has no block. The rest of the heap is erased, and so points nowhere.
struct Roots<'g, 'a> {
    graph: &'g mut Graph<'a>,
    left_out: [Span; 2],
}

impl Reader for Roots<'_, '_> {
    const READS_SHARED: bool = true;

    fn wants(&self, page: Span) -> bool {
        let block = (self.graph.before(page.end() - 1)).map(|it| self.graph.nodes[it].block);
        let touches = |span: &Span| span.start < page.end() && page.start < span.end();
        !block.iter().chain(&self.left_out).any(touches)
    }

    fn read(&mut self, words: &mut [usize]) {
        self.graph.read(words);
    }
}
