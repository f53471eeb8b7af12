//! From the calling thread's stack to its counters. Each stack, location and mapping is written to
//! the record once, and known again by a 64-bit digest.
//!
//! A digest covers the path and build ID of any library that can be closed, so one that is then
//! loaded in its place is never taken for it.

use super::record::{Counters, Record};
use crate::sys::module::Module;
use crate::sys::unwind::Frame;

/// A deeper stack loses its outermost frames.
pub(super) const DEPTH: usize = 64;

/// Of a tree that branches on two bits of the digest at a time. It fills its pages in order, where
/// a hash table would touch them all.
#[derive(Default)]
pub(super) struct Node {
    digest: u64,
    value: u32,
    /// Zero for none, since the root is nobody's child.
    children: [u32; 4],
}

pub(super) struct Stacks {
    pub record: Record,
    nodes: &'static mut [Node],
    used: usize,
}

/// Fills `frames`, and returns their number and digest.
#[inline(never)]
pub(super) fn walk(start: Frame, frames: &mut [usize]) -> (usize, u64) {
    // `libguarder.so` is all ours. A viewer drops the frames of other builds by their names.
    let is_c_library = cfg!(all(feature = "serves-libc", not(feature = "malloc")));
    let ours = Module::containing(start.pc).filter(|it| is_c_library && it.path().is_some());
    let (mut modules, mut count, mut digest) = (Modules::default(), 0, 0);
    for address in start.walk().map(|frame| frame.instruction()) {
        if count == 0 && ours.is_some() && Module::containing(address) == ours {
            continue;
        }
        let build = modules.containing(address).map_or(0, |(_, build)| build);
        digest = mix(digest, mix(build, address as u64));
        frames[count] = address;
        count += 1;
        if count == frames.len() {
            break;
        }
    }
    (count, mix(digest, count as u64))
}

/// Remembers the last module's digest, since reading a build ID takes system calls.
#[derive(Default)]
pub(super) struct Modules(Option<(Module, u64)>);

impl Modules {
    #[inline(never)]
    pub fn containing(&mut self, address: usize) -> Option<(Module, u64)> {
        let module = Module::containing(address)?;
        if self.0.is_none_or(|(last, _)| last != module) {
            let mut digest = mix(module.bias as u64, module.unwind_index as u64);
            if !module.is_permanent() {
                let path = module.path().unwrap_or_default().to_bytes();
                let bytes = path.iter().chain(module.build_id().unwrap_or_default());
                digest = bytes.fold(digest, |digest, &byte| mix(digest, byte.into()));
            }
            self.0 = Some((module, digest));
        }
        self.0
    }
}

fn mix(digest: u64, word: u64) -> u64 {
    let product = u128::from(digest.rotate_left(23) ^ word) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

impl Stacks {
    /// The nodes are zero.
    pub fn new(record: Record, nodes: &'static mut [Node]) -> Self {
        let used = 1;
        Self {
            record,
            nodes,
            used,
        }
    }

    /// The counters of a stack that has been added.
    pub fn known(&self, digest: u64) -> Option<Counters> {
        self.find(digest).ok().map(Counters)
    }

    pub fn add(&mut self, digest: u64, locations: &[usize]) -> Option<Counters> {
        self.once(digest, |record| record.add_stack(locations).0)
            .map(Counters)
    }

    /// The id of the location of `address`.
    #[inline(never)]
    pub fn location(&mut self, address: usize, module: Option<(Module, u64)>) -> Option<u32> {
        let mut mapping = 0;
        if let Some((module, build)) = module
            && let Some((code, offset)) = module.segment_containing(address)
        {
            mapping = self.once(mix(build, code.start as u64), |record| {
                let path = module.path().map(|path| path.to_bytes());
                record.add_mapping((code, offset), path, module.build_id().unwrap_or_default())
            })?;
        }
        self.once(mix(mix(1, mapping.into()), address as u64), |record| {
            record.add_location(mapping, address)
        })
    }

    /// What `add` returned the first time that `digest` came. `None` if there is no room for it.
    fn once(&mut self, digest: u64, add: impl FnOnce(&mut Record) -> u32) -> Option<u32> {
        let (parent, branch) = match self.find(digest) {
            Ok(value) => return Some(value),
            Err(place) => place,
        };
        let node = self.nodes.get_mut(self.used);
        let node = node.filter(|_| self.record.has_room())?;
        let value = add(&mut self.record);
        (node.digest, node.value) = (digest, value);
        self.nodes[parent].children[branch] = self.used as u32;
        self.used += 1;
        Some(value)
    }

    /// The value of `digest`, or else the node and branch where it belongs.
    fn find(&self, digest: u64) -> Result<u32, (usize, usize)> {
        let (mut parent, mut path) = (0, digest);
        loop {
            let branch = path as usize % 4;
            let child = self.nodes[parent].children[branch] as usize;
            if child == 0 {
                return Err((parent, branch));
            } else if self.nodes[child].digest == digest {
                return Ok(self.nodes[child].value);
            }
            (parent, path) = (child, path >> 2);
        }
    }
}

#[cfg(test)]
mod tests {
    use core::sync::atomic::AtomicU64;
    use std::vec::Vec;

    use super::*;

    #[test]
    fn a_full_table_refuses_new_stacks_and_still_knows_the_old() {
        for (words, nodes) in [(4096, 10_000), (40_000, 100)] {
            let words = Vec::from_iter((0..words).map(|_| AtomicU64::new(0))).leak();
            let nodes = Vec::from_iter((0..nodes).map(|_| Node::default())).leak();
            let mut stacks = Stacks::new(Record::new(words, 2), nodes);
            let digests = || (0..10_000).map(|number| mix(1, number));
            let added = digests().map_while(|digest| stacks.add(digest, &[1; DEPTH]));
            let added: Vec<_> = added.map(|counters| counters.0).collect();
            assert!((99..300).contains(&added.len()) && added.is_sorted_by(|a, b| a < b));
            let known = digests().filter_map(|digest| stacks.known(digest));
            assert!(known.map(|counters| counters.0).eq(added));
        }
    }
}
