//! A bag is a run of equal slots. Its record and their words live in the arena, far from them.

use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, AtomicUsize};

use super::{Word, WordCell};
use crate::heap::Block;
use crate::heap::class::{MAX_BAG_BYTES, SizeClass};
use crate::heap::ledger::{BagId, Enrolment, PoolId};
use crate::heap::space::Arena;
use crate::sys::pages::Span;
use crate::sys::prefetch;

/// Names a pool. Addresses never pass from one partition to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PoolKey {
    pub class: SizeClass,
    /// Zero for the ordinary one.
    pub partition: u32,
}

impl PoolKey {
    #[inline(always)]
    pub fn packed(self) -> u32 {
        (self.partition << 6) | self.class.index() as u32
    }
}

/// A set of the pages of one bag.
#[derive(Default)]
pub(crate) struct PageSet([AtomicU64; MAX_BAG_BYTES / 4096 / 64]);

impl PageSet {
    pub fn has_any(&self, mut pages: Range<usize>) -> bool {
        pages.any(|page| (self.word_of(page).load(Relaxed) >> (page % 64)) & 1 != 0)
    }

    pub fn insert(&self, pages: Range<usize>) {
        pages.for_each(|page| _ = self.word_of(page).fetch_or(1 << (page % 64), Relaxed));
    }

    pub fn clear(&self) {
        self.0.iter().for_each(|word| word.store(0, Relaxed));
    }

    fn word_of(&self, page: usize) -> &AtomicU64 {
        &self.0[page / 64 % self.0.len()]
    }
}

/// A word for each slot follows the record, and after those any room that a mode has asked for.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Bag {
    start: AtomicUsize,
    pub key: PoolKey,
    id: BagId,
    pool: PoolId,
    slot_count: u16,
    is_mapped: AtomicBool,
    /// Whether its guards are in place, or only drawn.
    pub is_guarded: AtomicBool,
    /// How many of its guards cost mappings.
    pub protected_guards: AtomicU16,
    /// Of a bag of small slots, a bit for each page that is known to be resident.
    pub populated: AtomicU16,
    pub guards: PageSet,
}

const _: () = assert!(size_of::<Bag>() == 64);

impl Bag {
    /// A bag with no address yet, and with `spare` bytes after its words.
    pub fn new(
        key: PoolKey,
        (id, pool): (BagId, PoolId),
        spare: usize,
        arena: &Arena,
    ) -> Option<&'static Self> {
        let words = key.class.slots_in_bag() * size_of::<WordCell>();
        let home = arena.allocate(size_of::<Self>() + words + spare)?;
        // The words are reached by address, since a reference to the record does not cover them.
        let home = home.as_ptr().expose_provenance() as *mut Self;
        // SAFETY: `home` is fresh, large enough and aligned.
        unsafe {
            home.write(Self {
                key,
                id,
                pool,
                slot_count: key.class.slots_in_bag() as u16,
                ..Self::default()
            });
            Some(&*home)
        }
    }

    #[inline(always)]
    pub fn slot_count(&self) -> usize {
        self.slot_count.into()
    }

    #[inline(always)]
    pub(super) fn start(&self) -> usize {
        self.start.load(Relaxed)
    }

    /// The bit of `populated` for `address`.
    #[inline(always)]
    pub fn page_bit(address: usize) -> u16 {
        1 << (address / 4096 % 16)
    }

    pub fn is_all_populated(&self) -> bool {
        self.populated.load(Relaxed) == u16::MAX
    }

    pub fn is_populated(&self, page: Span) -> bool {
        self.populated.load(Relaxed) & Self::page_bit(page.start) != 0
    }

    pub fn note_released(&self, pages: Span) {
        let bits = (pages.pages(4096)).fold(0, |bits, page| bits | Self::page_bit(page.start));
        self.populated.fetch_and(!bits, Relaxed);
    }

    /// Where the bag is, or last was.
    #[inline(always)]
    pub fn span(&self) -> Span {
        Span {
            start: self.start.load(Relaxed),
            len: self.key.class.bag_len(),
        }
    }

    #[inline(always)]
    pub fn enrolment(&self) -> Enrolment {
        Enrolment {
            bag: self.id,
            pool: self.pool,
            slots: self.slot_count() as u32,
            bytes: self.span().len as u32,
        }
    }

    pub fn is_mapped(&self) -> bool {
        self.is_mapped.load(Acquire)
    }

    /// Makes an unmapped bag as new, at `start`.
    ///
    /// # Safety
    /// Its span there is mapped, and its own until `unsettle`.
    pub unsafe fn settle(&'static self, start: usize) {
        let words = self.slots().map(Slot::word);
        let used = words.filter(|word| word.load() != Word::FRESH);
        used.for_each(|word| word.publish(Word::FRESH));
        self.start.store(start, Relaxed);
        self.is_guarded.store(false, Relaxed);
        self.populated.store(0, Relaxed);
        self.guards.clear();
        self.is_mapped.store(true, Release);
    }

    pub fn unsettle(&self) {
        self.is_mapped.store(false, Release);
    }

    /// Whether there is memory behind the slots.
    #[inline(always)]
    pub fn has_bytes(&self) -> bool {
        self.key.class != SizeClass::EMPTY
    }

    /// `span` is a part of the bag.
    pub fn has_guard_in(&self, span: Span, page: usize) -> bool {
        self.guards.has_any(self.pages_in(span, page))
    }

    /// Where the words are.
    #[inline(always)]
    pub fn words(&self) -> Span {
        Span {
            start: self as *const Self as usize + size_of::<Self>(),
            len: self.slot_count() * size_of::<WordCell>(),
        }
    }

    #[inline(always)]
    pub fn slot(&'static self, index: usize) -> Option<Slot> {
        // SAFETY: the index is below the count.
        (index < self.slot_count()).then(|| unsafe { self.slot_unchecked(index) })
    }

    /// # Safety
    /// The bag has a slot `index`.
    #[inline(always)]
    pub(super) unsafe fn slot_unchecked(&'static self, index: usize) -> Slot {
        let span = self.key.class.slots()(self.start(), index);
        Slot {
            bag: self,
            index,
            span,
        }
    }

    pub fn slots(&'static self) -> impl Iterator<Item = Slot> {
        (0..).map_while(|index| self.slot(index))
    }

    /// The indices of the slots that `span`, a part of the bag, touches.
    pub fn indices_in(&self, span: Span) -> Range<usize> {
        self.key.class.index_of(span.start)..self.key.class.index_of(span.end() - 1) + 1
    }

    pub fn slots_in(&'static self, span: Span) -> impl Iterator<Item = Slot> {
        self.indices_in(span).map_while(|index| self.slot(index))
    }

    /// The numbers of the pages that `span`, a part of the bag, touches.
    pub fn pages_in(&self, span: Span, page: usize) -> Range<usize> {
        let shift = page.trailing_zeros();
        let (span, start) = (span.outer_pages(page), self.span().start);
        (span.start - start) >> shift..(span.end() - start) >> shift
    }
}

/// One slot of one bag. It gives no right to the slot's bytes: the types in `life` do.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub(super) bag: &'static Bag,
    pub(super) index: usize,
    pub(super) span: Span,
}

impl Slot {
    /// The slot at `address`, found without reading the bag's record.
    ///
    /// # Safety
    /// `bag` is of `class`.
    #[inline(always)]
    pub unsafe fn at(bag: &'static Bag, class: SizeClass, address: usize) -> Self {
        let (index, offset) = class.locate(address);
        let (start, len) = (address.wrapping_sub(offset), class.slot_size());
        let span = Span { start, len };
        Self { bag, index, span }
    }

    #[inline(always)]
    pub fn bag(self) -> &'static Bag {
        self.bag
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        self.index
    }

    #[inline(always)]
    pub fn span(self) -> Span {
        self.span
    }

    #[inline(always)]
    pub fn word(self) -> &'static WordCell {
        // SAFETY: a slot's index is below its bag's count of words.
        unsafe { &*(self.bag.words().start as *const WordCell).add(self.index) }
    }

    /// The slot that lies `distance` slots further on in the bag.
    #[inline(always)]
    pub fn beside(self, distance: isize) -> Option<Self> {
        let index = self.index.wrapping_add_signed(distance);
        let start = (self.span.start).wrapping_add_signed(distance * self.span.len as isize);
        let span = Span { start, ..self.span };
        (index < self.bag.slot_count()).then_some(Self {
            index,
            span,
            ..self
        })
    }

    /// Whether all of the slot lies in its bag, and outside its guards.
    pub fn is_accessible(self, page: usize) -> bool {
        let is_whole = self.index > 0 && self.span.end() <= self.bag.span().end();
        is_whole && !self.bag.has_guard_in(self.span, page)
    }

    /// Starts loading its word, its two ends and its middle.
    #[inline(always)]
    pub fn prefetch(self) {
        prefetch(self.word() as *const WordCell as usize);
        prefetch(self.span.start);
        prefetch(self.span.start + self.span.len / 2);
        prefetch(self.span.end() - 1);
    }

    #[inline(always)]
    pub fn prefetch_neighbours(self) {
        prefetch(self.word() as *const WordCell as usize);
        for distance in [-2, -1, 1, 2, 3] {
            prefetch((self.span.start - 1).wrapping_add_signed(distance * self.span.len as isize));
        }
    }

    /// The block that `word` describes.
    #[inline(always)]
    pub fn block(self, word: Word) -> Block {
        Block {
            start: self.span.start.wrapping_add(word.offset()),
            size: word.size(),
        }
    }
}
