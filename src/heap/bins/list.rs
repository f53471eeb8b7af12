//! What a bin knows of each bag, and the lists that are threaded through that.

use core::cell::Cell;
use core::ptr;

use crate::heap::slot::Bag;

/// Which list a bag is on. A pool borrows from the first that has any.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Tier {
    /// In use, with slots that came back.
    Partial,
    /// Half its slots have come back, so it counts as idle.
    Sparse,
    /// All have.
    Empty,
    /// The same, but it could not be unmapped, and gave up only its pages.
    Bare,
    /// In use, but its vacant slots cost page faults.
    Released,
    Unmapped,
    /// A pool is borrowing from it, or it has so few vacant slots that each would cost a pool a page.
    /// Another pool turns to it only at a limit.
    Reserved,
    /// On no list.
    #[default]
    Full,
}

/// Lies just before its bag's record, and is used only under the lock of its bin.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Listing {
    /// The bags before and after it, in each of two circles.
    links: [[Cell<Option<&'static Bag>>; 2]; 2],
    pub tier: Cell<Tier>,
    /// How many slots are not skipped, and how many of those are in pools, in use or lost.
    pub usable: Cell<u32>,
    pub out: Cell<u32>,
    /// Cutting this each time bounds how often one bag is released.
    pub sparse_at: Cell<u32>,
    /// With no more than this out, it may belong in another tier.
    pub refile_at: Cell<u32>,
    /// No slot before this one is in the bag.
    pub first_vacant: Cell<usize>,
}

impl Listing {
    pub fn nearly_all(&self) -> u32 {
        self.usable.get() - self.usable.get() / 16
    }

    /// How many slots are in the bag.
    pub fn vacant(&self) -> usize {
        self.usable.get().saturating_sub(self.out.get()) as usize
    }

    /// # Safety
    /// The caller holds the lock of the bag's bin for as long as it uses the result.
    pub unsafe fn of(bag: &Bag) -> &'static Self {
        // SAFETY: every bag's record is made with a listing before it.
        unsafe { &*ptr::with_exposed_provenance(ptr::from_ref(bag).addr() - size_of::<Self>()) }
    }
}

/// Bags, oldest first, that are linked in circle number `CIRCLE`.
#[derive(Clone, Copy, Default)]
pub(super) struct List<const CIRCLE: usize> {
    pub first: Option<&'static Bag>,
}

impl<const CIRCLE: usize> List<CIRCLE> {
    /// # Safety
    /// As for `Listing::of`, here and below.
    unsafe fn join(before: Option<&'static Bag>, after: Option<&'static Bag>) {
        // SAFETY: the caller's promise.
        unsafe {
            before.inspect(|it| Listing::of(it).links[CIRCLE][1].set(after));
            after.inspect(|it| Listing::of(it).links[CIRCLE][0].set(before));
        }
    }

    /// Moves `bag` from one of `lists` to the end of another. A number beyond them stands for none.
    pub unsafe fn pass(lists: &mut [Self], bag: &'static Bag, from: usize, to: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(list) = lists.get_mut(from) {
                let [before, after] = Listing::of(bag).links[CIRCLE].each_ref().map(Cell::get);
                Self::join(before, after);
                if list.first.is_some_and(|first| ptr::eq(first, bag)) {
                    list.first = after.filter(|&after| !ptr::eq(after, bag));
                }
            }
            if let Some(list) = lists.get_mut(to) {
                let last = list.first.map(|it| Listing::of(it).links[CIRCLE][0].get());
                Self::join(last.flatten(), Some(bag));
                Self::join(Some(bag), Some(list.first.get_or_insert(bag)));
            }
        }
    }
}
