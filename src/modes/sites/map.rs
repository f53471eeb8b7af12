//! A map that only grows, for any number of threads and across `fork`.
//!
//! It is a trie: a key's low bits choose a root, and each further bit a child.
//! One compare-and-swap publishes a node and nothing ever moves, so no reader or writer waits.
//! Nodes lie side by side, so a short-lived process touches few pages.

#![allow(unsafe_code)]

use core::ptr;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::heap::space::Arena;

const ROOT_BITS: u32 = 12;
/// Return addresses are at least four bytes apart, with few exceptions, so these bits come last.
const DULL_BITS: u32 = 2;

type Link<V> = AtomicPtr<Node<V>>;

#[repr(C)]
struct Node<V> {
    key: u64,
    value: V,
    children: [Link<V>; 2],
}

pub(super) struct Map<V: 'static> {
    roots: &'static [Link<V>; 1 << ROOT_BITS],
    arena: &'static Arena,
}

impl<V: Sync> Map<V> {
    pub fn new(arena: &'static Arena) -> Option<Self> {
        let roots = arena.allocate(size_of::<Link<V>>() << ROOT_BITS)?;
        // SAFETY: the arena's memory is aligned, never freed, and zero, which is a null link.
        let roots = unsafe { roots.cast().as_ref() };
        Some(Self { roots, arena })
    }

    #[inline(always)]
    pub fn get(&self, key: u64) -> Option<&V> {
        let root = Self::follow(self.root(key))?;
        if root.key == key {
            return Some(&root.value);
        }
        rarely();
        self.find(key).ok()
    }

    /// Some value that is `wanted`, by looking at every one.
    pub fn search(&self, wanted: &dyn Fn(&V) -> bool) -> Option<&V> {
        Self::search_below(self.roots, wanted)
    }

    fn search_below<'a>(links: &'a [Link<V>], wanted: &dyn Fn(&V) -> bool) -> Option<&'a V> {
        links.iter().find_map(|link| {
            let node = Self::follow(link)?;
            (wanted(&node.value).then_some(&node.value))
                .or_else(|| Self::search_below(&node.children, wanted))
        })
    }

    #[inline(always)]
    fn follow(link: &Link<V>) -> Option<&Node<V>> {
        // SAFETY: a link is null, or points to a finished node that is never freed.
        unsafe { link.load(Acquire).as_ref() }
    }

    #[inline(always)]
    fn root(&self, key: u64) -> &Link<V> {
        &self.roots[(key >> DULL_BITS) as usize % self.roots.len()]
    }

    /// The key's value, or else the empty link where it belongs.
    #[inline(always)]
    fn find(&self, key: u64) -> Result<&V, &Link<V>> {
        let mut link = self.root(key);
        let mut used = DULL_BITS + ROOT_BITS;
        loop {
            let node = Self::follow(link).ok_or(link)?;
            if node.key == key {
                return Ok(&node.value);
            }
            link = &node.children[key.rotate_right(used) as usize & 1];
            used += 1;
        }
    }

    /// Returns `value`, or that of a thread which came first. `None` if the arena is exhausted.
    pub fn insert(&self, key: u64, value: V) -> Option<&V> {
        let children = Default::default();
        let node = ptr::from_mut(self.arena.keep(Node {
            key,
            value,
            children,
        })?);
        loop {
            match self.find(key) {
                Ok(value) => return Some(value),
                Err(link) => _ = link.compare_exchange(ptr::null_mut(), node, AcqRel, Acquire),
            }
        }
    }
}

/// Keeps a branch off the straight path.
#[cold]
#[inline]
pub(super) fn rarely() {}
