//! From any address to its owner, in two loads.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicUsize};

use super::{Arena, GRANULE};
use crate::heap::class::SizeClass;
use crate::sys::pages::Span;

/// Two levels of this many, and a granule, make 48 bits.
const FAN_OUT: usize = 1 << 16;

type Leaf = [AtomicUsize; FAN_OUT];

/// The address of a granule's record, above the flags and the number of a size class.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Entry(pub usize);

impl Entry {
    pub const NOBODY: Self = Self(0);
    pub const BAG: usize = 1 << 8;
    /// A bag that has been unmapped.
    pub const FORMER_BAG: usize = 1 << 9;
    pub const LARGE: usize = 1 << 10;
    /// The whole granule is mapped, as part of a region.
    pub const IN_REGION: usize = 1 << 11;

    pub fn new<T>(record: &'static T, tags: usize) -> Self {
        Self((core::ptr::from_ref(record).expose_provenance() << 16) | tags)
    }

    /// # Safety
    /// The entry has the flag for a `T`.
    pub unsafe fn record<T>(self) -> &'static T {
        // SAFETY: the entry was made from such a record, and records last as the heap does.
        unsafe { &*core::ptr::with_exposed_provenance(self.0 >> 16) }
    }

    /// That of a mapped bag, and otherwise the one for empty blocks.
    pub fn class(self) -> SizeClass {
        SizeClass::numbered(self.0)
    }

    pub fn has(self, flag: usize) -> bool {
        self.0 & flag != 0
    }
}

/// An entry for each granule of the address space. Anyone reads it, and only `Regions` writes it.
#[derive(Clone, Copy)]
pub(crate) struct AddressMap(&'static [AtomicPtr<Leaf>; FAN_OUT]);

impl AddressMap {
    pub fn new(arena: &Arena) -> Option<Self> {
        let root = arena.allocate(size_of::<Leaf>())?;
        // SAFETY: arena memory lasts as long as the heap, and its zeroes are null pointers.
        Some(Self(unsafe { root.cast().as_ref() }))
    }

    #[inline(always)]
    pub fn cell(self, address: usize) -> Option<&'static AtomicUsize> {
        let leaf = self.0.get(address / GRANULE / FAN_OUT)?.load(Acquire);
        // SAFETY: the pointer is null, or to a leaf in the arena.
        Some(&unsafe { leaf.as_ref() }?[(address as u32 / GRANULE as u32) as usize])
    }

    /// `None` far from any address that has an owner.
    pub fn find(self, address: usize) -> Option<Entry> {
        Some(Entry(self.cell(address)?.load(Acquire)))
    }

    pub fn get(self, address: usize) -> Entry {
        self.find(address).unwrap_or(Entry::NOBODY)
    }

    /// As `get`, for an address that is about to be used. That fails anyway if its top bits are wrong.
    #[inline(always)]
    pub fn glance(self, address: usize) -> Entry {
        self.get(address % (GRANULE * FAN_OUT * FAN_OUT))
    }

    /// # Safety
    /// `address` has an entry.
    pub unsafe fn get_known(self, address: usize) -> Entry {
        // SAFETY: the caller's promise.
        Entry(unsafe { self.cell(address).unwrap_unchecked() }.load(Relaxed))
    }

    pub fn all(self, span: Span, holds: impl Fn(Entry) -> bool) -> bool {
        (span.pages(GRANULE)).all(|granule| holds(self.get(granule.start)))
    }

    /// Makes the leaves that `span` needs, so that `set` cannot fail.
    pub(super) fn prepare(self, span: Span, arena: &Arena) -> Option<()> {
        let leaf_of = |address| address / GRANULE / FAN_OUT;
        for leaf in self.0.get(leaf_of(span.start)..=leaf_of(span.end() - 1))? {
            if leaf.load(Relaxed).is_null() {
                leaf.store(arena.allocate(size_of::<Leaf>())?.cast().as_ptr(), Release);
            }
        }
        Some(())
    }

    /// Returns how many bytes of `span` had an owner.
    pub(super) fn set(self, span: Span, entry: Entry) -> usize {
        let cells = (span.pages(GRANULE)).filter_map(|granule| self.cell(granule.start));
        cells.fold(0, |owned, cell| {
            let before = cell.load(Relaxed);
            cell.store(entry.0, Release);
            owned + usize::from(before != 0) * GRANULE
        })
    }
}
