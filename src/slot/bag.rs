//! A bag is a run of equal slots. Its header and their words live in the arena, far from them.

use core::num::NonZeroUsize;
use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};

use super::{Word, WordCell};
use crate::diagnose::Block;
use crate::ledger::{BIG_SLOT, BagId, Enrolment, Loan, MAX_SLOTS, SizeClass};
use crate::space::{Arena, GRANULE};
use crate::sys::{self, pages::Span};

pub(crate) const MAX_BAG_BYTES: usize = 1 << 20;
/// Wide enough that multiplying divides exactly, for any slot of any bag.
const RECIPROCAL_BITS: u32 = 40;

/// Names a pool. Addresses never pass from one pool to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PoolKey {
    pub class: SizeClass,
    /// Zero, unless call sites are separated or the program named a partition.
    pub partition: u32,
}

impl PoolKey {
    #[inline]
    pub fn packed(self) -> u32 {
        (self.partition << 6) | self.class.index() as u32
    }
}

/// A set of the pages of one bag.
#[derive(Default)]
pub(crate) struct PageSet([AtomicU64; MAX_BAG_BYTES / 4096 / 64]);

impl PageSet {
    fn contains(&self, page: usize) -> bool {
        let word = self.0.get(page / 64);
        word.is_some_and(|word| (word.load(Relaxed) >> (page % 64)) & 1 != 0)
    }

    pub fn insert(&self, pages: Range<usize>) {
        pages.for_each(|page| _ = self.0[page / 64].fetch_or(1 << (page % 64), Relaxed));
    }

    fn clear(&self) {
        self.0.iter().for_each(|word| word.store(0, Relaxed));
    }
}

/// A word for each slot follows the header, and with a server, a seal for each follows those.
/// What the fast path reads comes first.
#[repr(C, align(64))]
pub(crate) struct Bag {
    /// Zero while the bag has no address space.
    start: AtomicUsize,
    reciprocal: u64,
    slot_size: u32,
    slots: u32,
    pub key: PoolKey,
    /// Set once its words were released: from then on any `Fresh` slot may have had a block.
    forgetful: AtomicBool,
    /// Whether the record has no address space, and is free to be taken.
    pub vacant: AtomicBool,
    /// Whether its guards are in place, or only drawn.
    pub guarded: AtomicBool,
    pub id: AtomicU32,
    pub pool: AtomicU32,
    bytes: u32,
    /// So many of its first bytes are resident, whether or not a block has used them.
    pub populated: AtomicU32,
    /// How many of its guards cost mappings.
    pub protected_guards: AtomicU16,
    pub guards: PageSet,
}

impl Bag {
    pub fn new(key: PoolKey, bytes: usize, sealed: bool, arena: &Arena) -> Option<&'static Self> {
        let slot_size = key.class.slot_size();
        let slots = (bytes / slot_size).min(MAX_SLOTS);
        let each = size_of::<WordCell>() + usize::from(sealed) * size_of::<AtomicU32>();
        let home = arena.allocate(size_of::<Self>() + slots * each)?;
        // The words are reached by address, since a reference to the header does not cover them.
        let home = home.as_ptr().expose_provenance() as *mut Self;
        // SAFETY: `home` is fresh, large enough and aligned.
        unsafe {
            home.write(Self {
                start: AtomicUsize::new(0),
                reciprocal: (1 << RECIPROCAL_BITS) / slot_size as u64 + 1,
                slot_size: slot_size as u32,
                slots: slots as u32,
                key,
                forgetful: AtomicBool::new(false),
                populated: AtomicU32::new(0),
                vacant: AtomicBool::new(false),
                guarded: AtomicBool::new(false),
                id: AtomicU32::new(0),
                pool: AtomicU32::new(0),
                bytes: bytes as u32,
                protected_guards: AtomicU16::new(0),
                guards: PageSet::default(),
            });
            Some(&*home)
        }
    }

    #[inline(always)]
    pub fn span(&self) -> Span {
        Span {
            start: self.start.load(Relaxed),
            len: self.bytes as usize,
        }
    }

    /// The address space that the bag owns, which may go on past its span.
    pub fn granules(&self) -> Span {
        self.span().outer_pages(GRANULE)
    }

    pub fn enrolment(&self) -> Enrolment {
        Enrolment {
            bag: self.id.load(Relaxed),
            pool: self.pool.load(Relaxed),
            slots: self.slots,
            bytes: self.bytes,
        }
    }

    pub fn is_mapped(&self) -> bool {
        self.span().start != 0
    }

    pub fn settle(&self, start: usize) {
        self.start.store(start, Relaxed);
    }

    /// Makes the bag as new, for another address. No thread has any of its slots.
    pub fn vacate(&'static self) {
        self.settle(0);
        self.forgetful.store(false, Relaxed);
        self.guarded.store(false, Relaxed);
        self.populated.store(0, Relaxed);
        self.guards.clear();
        let used = self
            .all_slots()
            .filter(|slot| slot.word().load() != Word::FRESH);
        used.for_each(|slot| slot.word().publish(Word::FRESH));
    }

    #[inline(always)]
    pub fn is_forgetful(&self) -> bool {
        self.forgetful.load(Relaxed)
    }

    pub fn become_forgetful(&self) {
        self.forgetful.store(true, Relaxed);
    }

    /// Whether there is memory behind the slots.
    #[inline(always)]
    pub fn has_bytes(&self) -> bool {
        self.key.class != SizeClass::EMPTY
    }

    /// `span` is a part of the bag.
    pub fn has_guard_in(&self, span: Span, page: usize) -> bool {
        self.pages_in(span, page)
            .any(|page| self.guards.contains(page))
    }

    #[inline(always)]
    pub fn slot_size(&self) -> usize {
        self.slot_size as usize
    }

    #[inline(always)]
    pub fn slot_count(&self) -> usize {
        self.slots as usize
    }

    /// Where the words are.
    #[inline(always)]
    pub fn words(&self) -> Span {
        Span {
            start: self as *const Self as usize + size_of::<Self>(),
            len: self.slot_count() * size_of::<WordCell>(),
        }
    }

    /// Where the seals are, if the bag has them.
    #[inline(always)]
    pub fn seals(&self) -> Span {
        Span {
            start: self.words().end(),
            len: self.slot_count() * size_of::<AtomicU32>(),
        }
    }

    #[inline(always)]
    pub fn slot(&'static self, index: usize) -> Option<Slot> {
        (index < self.slot_count()).then(|| Slot::new(self, index))
    }

    /// What makes a slot's ticket from its index. Any index gives a slot of this bag.
    #[inline(always)]
    pub fn tickets(&'static self) -> impl Fn(u16) -> Ticket + Copy {
        let last = self.slots as u16 - 1;
        move |index| Ticket::new(self, index.min(last).into())
    }

    pub fn all_slots(&'static self) -> impl Iterator<Item = Slot> {
        (0..self.slot_count()).map(move |index| Slot::new(self, index))
    }

    #[inline(always)]
    fn index_of(&self, address: usize) -> usize {
        let distance = address.wrapping_sub(self.span().start) as u64;
        (distance.wrapping_mul(self.reciprocal) >> RECIPROCAL_BITS) as usize
    }

    #[inline(always)]
    pub fn slot_at(&'static self, address: usize) -> Option<Slot> {
        self.slot(self.index_of(address))
    }

    /// The indices of the slots that `span`, a part of the bag, touches.
    pub fn slots_in(&self, span: Span) -> Range<usize> {
        self.index_of(span.start)..self.slot_count().min(self.index_of(span.end() - 1) + 1)
    }

    /// The numbers of the pages that `span`, a part of the bag, touches.
    pub fn pages_in(&self, span: Span, page: usize) -> Range<usize> {
        let shift = page.trailing_zeros();
        let (span, start) = (span.outer_pages(page), self.span().start);
        (span.start - start) >> shift..(span.end() - start) >> shift
    }
}

/// One slot of one bag.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub bag: &'static Bag,
    pub start: usize,
    len: usize,
    index: usize,
}

impl Slot {
    #[inline(always)]
    fn new(bag: &'static Bag, index: usize) -> Self {
        let len = bag.slot_size();
        let start = bag.span().start + index * len;
        Self {
            bag,
            start,
            len,
            index,
        }
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        self.index
    }

    #[inline(always)]
    pub fn span(self) -> Span {
        Span {
            start: self.start,
            len: self.len,
        }
    }

    #[inline(always)]
    pub fn is_big(self) -> bool {
        self.len >= BIG_SLOT
    }

    /// The slot that lies `distance` further on in the bag.
    #[inline(always)]
    pub fn beside(self, distance: isize) -> Option<Self> {
        let index = self.index.wrapping_add_signed(distance);
        let start = self.start.wrapping_add_signed(distance * self.len as isize);
        (index < self.bag.slot_count()).then_some(Self {
            start,
            index,
            ..self
        })
    }

    /// All that the checks of a block in this slot may read.
    #[inline]
    pub fn with_byte_before(self) -> Span {
        Span::between(self.start - 1, self.span().end())
    }

    pub fn touches_guard(self, page: usize) -> bool {
        self.bag.has_guard_in(self.span(), page)
    }

    #[inline(always)]
    pub fn prefetch(self) {
        sys::prefetch(self.word() as *const WordCell as usize);
        sys::prefetch(self.start);
        sys::prefetch(self.span().end() - 1);
    }

    /// Starts loading what `prefetch` leaves out, up to where the processor catches on.
    #[inline(always)]
    pub fn prefetch_middle(self) {
        for line in (64..self.len.min(1024)).step_by(64) {
            sys::prefetch(self.start + line);
        }
    }

    /// Starts loading the borders of the two slots on either side, where their canaries are.
    #[inline(always)]
    pub fn prefetch_neighbours(self) {
        for distance in [-2, -1, 2, 3] {
            sys::prefetch((self.start - 1).wrapping_add_signed(distance * self.len as isize));
        }
    }

    #[inline(always)]
    pub fn word(self) -> &'static WordCell {
        // SAFETY: a slot's index is below its bag's count of words.
        unsafe { &*(self.bag.words().start as *const WordCell).add(self.index) }
    }

    /// What `word`, this slot's, stands for: zero may be a word that was released.
    #[inline]
    pub fn recall(self, word: Word) -> Word {
        match word == Word::FRESH && self.bag.forgetful.load(Relaxed) {
            true => Word::FORGOTTEN,
            false => word,
        }
    }

    /// Only `Seals` calls this, and only a heap whose bags are sealed has those.
    #[inline(always)]
    pub fn seal(self) -> &'static AtomicU32 {
        // SAFETY: such a bag has as many seals as words.
        unsafe { &*(self.bag.seals().start as *const AtomicU32).add(self.index) }
    }

    /// The block that `word` describes.
    #[inline(always)]
    pub fn block(self, word: Word) -> Block {
        Block {
            start: self.start + word.offset(),
            size: word.size(),
        }
    }

    #[inline(always)]
    pub fn ticket(self) -> Ticket {
        Ticket::new(self.bag, self.index)
    }
}

/// A slot in eight bytes, as buffers hold it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Ticket(NonZeroUsize);

impl Ticket {
    #[inline(always)]
    fn new(bag: &'static Bag, index: usize) -> Self {
        let packed = ((bag as *const Bag as usize) << 16) | index;
        // SAFETY: the bag's address is not zero, and is below 2^48.
        Self(unsafe { NonZeroUsize::new_unchecked(packed) })
    }

    #[inline(always)]
    pub fn slot(self) -> Slot {
        let bag = (self.0.get() >> 16) as *mut Bag;
        // SAFETY: a ticket is made only from a slot, and bags last as long as the heap.
        Slot::new(
            unsafe { NonNull::new_unchecked(bag).as_ref() },
            self.0.get() & 0xffff,
        )
    }

    #[inline]
    pub fn loan(self) -> Loan {
        let slot = self.slot();
        Loan {
            bag: slot.bag.id.load(Relaxed) as BagId,
            index: slot.index as u32,
        }
    }
}
