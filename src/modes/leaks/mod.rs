//! `leaks`: at exit, reports the blocks that no chain of pointers leads to.
//!
//! All memory outside the heap is a root. The other threads stop while pointers are followed.

#![allow(unsafe_code)]

mod graph;
mod suppressions;

use self::graph::{Graph, Node};
pub(crate) use self::suppressions::Suppressions;
use crate::diagnose::{Entry, Leak, LeakTotal, Trace, hash, log};
use crate::heap::Heap;
use crate::scan::Scanner;
use crate::settings::{Leaks, Options, Wipe};
use crate::sys::pages::Span;
use crate::sys::{Errno, threads};

/// The largest groups are reported, and the rest only counted.
const MOST_GROUPS: usize = 100;

/// Sets the options that a check needs, and reads its suppressions.
pub(crate) fn prepare(options: &mut Options) -> Option<Suppressions> {
    (options.leaks != Leaks::Off).then_some(())?;
    // A pointer left in a freed block would hide a leak.
    options.wipe = Wipe::All;
    let suppressions = Suppressions::read(options.leak_suppressions.as_file()?)?;
    // They name functions, so every block needs its stack.
    options.sample = 1;
    Some(suppressions)
}

pub(crate) struct Check<'a> {
    pub heap: &'a Heap,
    pub suppressions: Option<&'a Suppressions>,
    /// Where the block at an address was allocated.
    pub stack_of: &'a dyn Fn(usize) -> Option<Trace>,
    /// The part of this thread's stack below the program's frames and registers.
    pub dead_stack: Span,
}

impl Check<'_> {
    /// Returns whether it reported any leak.
    pub fn run(&self) -> Result<bool, Errno> {
        let (no_memory, mut room) = (Errno(libc::ENOMEM), None);
        let mut scanner = Scanner::new(self.heap.arena).ok_or(no_memory)?;
        scanner.check_files()?;

        let others = threads::stop_others()?;
        let mut graph = Graph::new(self.heap, &mut room).ok_or(no_memory)?;
        graph.begin();
        graph.read_roots(&mut scanner, self.dead_stack)?;
        graph.drop_reached(&mut scanner)?;
        // Naming functions takes the loader's lock, which one of them may have.
        drop(others);

        for node in graph.nodes.iter_mut() {
            node.group = self.group_of(node.block);
        }
        if let Some(suppressions) = self.suppressions {
            self.suppress(&mut graph, suppressions);
            graph.begin();
            graph.drop_reached(&mut scanner)?;
        }
        graph.find_indirect(&mut scanner)?;
        self.report(&mut graph);
        Ok(!graph.nodes.is_empty())
    }

    /// A hash of the block's stack if it has one, and otherwise its size.
    fn group_of(&self, block: Span) -> usize {
        (self.stack_of)(block.start).map_or(block.len, |stack| hash(1, stack.frames()))
    }

    /// A suppressed block counts as reached, and so does all that it points to.
    fn suppress(&self, graph: &mut Graph, suppressions: &Suppressions) {
        graph.sort(|node| (false, node.group, 0));
        for group in graph.nodes.chunk_by_mut(are_alike) {
            let stack = (self.stack_of)(group[0].block.start);
            if stack.is_some_and(|stack| stack.has_name(&|name| suppressions.cover(name))) {
                group.iter_mut().for_each(|node| node.is_seen = true);
            }
        }
    }

    /// Direct leaks come first, since mending those ends the rest.
    fn report(&self, graph: &mut Graph) {
        graph.sort(|node| (node.is_indirect, node.group, 0));
        let mut total = LeakTotal::default();
        for group in graph.nodes.chunk_by_mut(are_alike) {
            let bytes = group.iter().map(|node| node.block.len).sum();
            group.iter_mut().for_each(|node| node.group_bytes = bytes);
            (total.blocks, total.bytes) = (total.blocks + group.len(), total.bytes + bytes);
        }
        graph.sort(|node| (node.is_indirect, !node.group_bytes, node.group));
        let mut groups = graph.nodes.chunk_by(are_alike);
        for group in groups.by_ref().take(MOST_GROUPS) {
            let leak = Leak {
                blocks: group.len(),
                bytes: group[0].group_bytes,
                is_indirect: group[0].is_indirect,
                allocated: (self.stack_of)(group[0].block.start),
            };
            total.lacks_stacks |= leak.allocated.is_none();
            log::write(Entry::Leak(&leak));
        }
        total.not_shown = groups.map(<[Node]>::len).sum();
        if total.blocks > 0 {
            log::write(Entry::Leaked(total));
        }
    }
}

fn are_alike(one: &Node, other: &Node) -> bool {
    (one.is_indirect, one.group) == (other.is_indirect, other.group)
}
