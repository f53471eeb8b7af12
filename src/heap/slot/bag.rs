//! A bag is a run of equal slots. Its record lies in the arena, far from them.
//!
//! ```text
//! | Bag | a state for each slot | unless they are tiny, a place for each | room for a mode |
//! ```

use core::ops::Range;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64};

use super::bytes;
use super::state::{Filter, State, StateCell};
use crate::heap::Block;
use crate::heap::class::{ALIGN, CANARY_LEN, MAX_BAG_BYTES, SizeClass, footprint};
use crate::heap::space::Entry;
use crate::sys::pages::Span;

/// Names a pool. Addresses never pass from one partition to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PoolKey {
    pub class: SizeClass,
    /// Zero for the ordinary one.
    pub partition: u32,
}

impl PoolKey {
    pub fn packed(self) -> u32 {
        (self.partition << 6) | self.class.index() as u32
    }
}

#[repr(C, align(64))]
pub(crate) struct Bag {
    start: usize,
    pub key: PoolKey,
    is_mapped: AtomicBool,
    /// Whether its guards are in place, or only chosen.
    pub is_guarded: AtomicBool,
    /// How many of its guards cost mappings.
    pub protected_guards: AtomicU16,
    /// A bit for each 4 KiB that is ready for blocks: guarded, and in a bag of small slots, resident.
    pub warm: AtomicU16,
    /// A bit for each page that is a guard.
    guards: [AtomicU64; MAX_BAG_BYTES / 4096 / 64],
}

const _: () = assert!(size_of::<Bag>() == 64);

impl Bag {
    /// The bytes of a record, without a mode's room.
    #[inline(always)]
    pub fn record_len(class: SizeClass) -> usize {
        let places = usize::from(!class.is_tiny()) * class.slots_in_bag();
        size_of::<Self>() + class.states_len() + places * size_of::<AtomicU32>()
    }

    /// # Safety
    /// `home` is aligned, zero for `record_len` bytes, exposed, and the bag's for good.
    pub unsafe fn new(home: *mut Self, key: PoolKey, start: usize) -> &'static Self {
        // SAFETY: the caller's promise.
        unsafe {
            ((*home).start, (*home).key) = (start, key);
            &*home
        }
    }

    /// Where the bag is, or was before it was unmapped.
    #[inline(always)]
    pub fn span(&self) -> Span {
        let (start, len) = (self.start, self.key.class.bag_len());
        Span { start, len }
    }

    pub fn slot_count(&self) -> usize {
        self.key.class.slots_in_bag()
    }

    fn states(&self) -> usize {
        ptr::from_ref(self).addr() + size_of::<Self>()
    }

    /// Where the room of a mode begins.
    pub fn record_end(&self) -> usize {
        ptr::from_ref(self).addr() + Self::record_len(self.key.class)
    }

    pub fn is_mapped(&self) -> bool {
        self.is_mapped.load(Acquire)
    }

    /// # Safety
    /// It is true, and stays so until the next call.
    pub unsafe fn set_mapped(&self, is_mapped: bool) {
        self.is_guarded.store(false, Relaxed);
        self.warm.store(0, Relaxed);
        self.is_mapped.store(is_mapped, Release);
    }

    /// Whether there is memory behind the slots.
    pub fn has_bytes(&self) -> bool {
        self.key.class != SizeClass::EMPTY
    }

    /// The bit of `warm` for `address`.
    pub fn warm_bit(address: usize) -> u16 {
        1 << (address / 4096 % 16)
    }

    /// The word and the bit of `guards` for each page of `span`, which is a part of the bag.
    fn guard_bits(&self, span: Span, page: usize) -> impl Iterator<Item = (&AtomicU64, u64)> {
        span.outer_pages(page).pages(page).map(move |it| {
            let number = (it.start - self.start) >> page.trailing_zeros();
            (&self.guards[number / 64 % 4], 1 << (number % 64))
        })
    }

    pub fn has_guard_in(&self, span: Span, page: usize) -> bool {
        (self.guard_bits(span, page)).any(|(word, bit)| word.load(Relaxed) & bit != 0)
    }

    /// # Safety
    /// Every slot that touches `span` is skipped, or has no bytes.
    pub unsafe fn add_guard(&self, span: Span, page: usize) {
        (self.guard_bits(span, page)).for_each(|(word, bit)| _ = word.fetch_or(bit, Relaxed));
    }

    #[inline(always)]
    pub fn slot(&'static self, index: usize) -> Option<Slot> {
        let class = self.key.class;
        // SAFETY: the index is below the count.
        (index < self.slot_count())
            .then(|| unsafe { Slot::new(self, class, index, class.slot_start(self.start, index)) })
    }

    pub fn slots(&'static self) -> impl Iterator<Item = Slot> {
        (0..).map_while(|index| self.slot(index))
    }

    /// The indices of the slots that `span`, a part of the bag, touches.
    pub fn indices_in(&self, span: Span) -> Range<usize> {
        self.key.class.locate(span.start).0..self.key.class.locate(span.end() - 1).0 + 1
    }

    pub fn slots_in(&'static self, span: Span) -> impl Iterator<Item = Slot> {
        self.indices_in(span).map_while(|index| self.slot(index))
    }

    /// The slots that pass `filter`, from the group of eight with slot `first`. A state may change
    /// while it is read.
    #[inline(always)]
    pub fn find(&'static self, first: usize, filter: Filter) -> impl Iterator<Item = Slot> {
        let (class, start, count) = (self.key.class, self.start, self.slot_count());
        let (mut next_group, mut found) = (first & !7, 0_u64);
        core::iter::from_fn(move || {
            while found == 0 {
                (next_group < count).then_some(())?;
                // SAFETY: the states fill whole groups.
                found = filter(unsafe { bytes::load_u64(self.states() + next_group) });
                (found, next_group) = (found & 0x8080_8080_8080_8080, next_group + 8);
            }
            let index = next_group - 8 + found.trailing_zeros() as usize / 8;
            found &= found - 1;
            // SAFETY: the index is below the count.
            (index < count)
                .then(|| unsafe { Slot::new(self, class, index, class.slot_start(start, index)) })
        })
    }
}

/// Where the latest block of a slot that is not tiny lies: its size, above its offset.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Place(u32);

impl Place {
    const SIZE_SHIFT: u32 = 14;
    const OFFSET: u32 = 0x3ff0;

    /// A big block `is_cold` if the slot's pages were not mapped when it was handed out.
    pub fn new(offset: usize, size: usize, is_cold: bool) -> Self {
        Self((size as u32) << Self::SIZE_SHIFT | offset as u32 | u32::from(is_cold))
    }

    pub fn is_cold(self) -> bool {
        self.0 & 1 != 0
    }
}

/// One slot of one bag. It gives no right to the slot's bytes: the types in `life` do.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub(super) state: &'static StateCell,
    pub(super) index: usize,
    pub(super) class: SizeClass,
    pub(super) start: usize,
}

impl Slot {
    /// # Safety
    /// `bag` is of `class`, and has a slot `index`, which lies at `start`.
    #[inline(always)]
    unsafe fn new(bag: &Bag, class: SizeClass, index: usize, start: usize) -> Self {
        Self {
            // SAFETY: a state follows the record for each slot.
            state: unsafe { &*ptr::with_exposed_provenance(bag.states() + index) },
            index,
            class,
            start,
        }
    }

    /// The slot at `address`, found without reading the bag's record.
    ///
    /// # Safety
    /// `entry` is that of `address`, and names a bag of `class`.
    #[inline(always)]
    pub unsafe fn at(entry: Entry, class: SizeClass, address: usize) -> Self {
        let (index, offset) = class.locate(address);
        // SAFETY: the caller's promise.
        unsafe { Self::new(entry.record(), class, index, address.wrapping_sub(offset)) }
    }

    /// As `at`, but `None` if no block can start at `address`.
    #[inline(always)]
    pub unsafe fn of_block(entry: Entry, class: SizeClass, address: usize) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            match class.is_tiny() {
                true => Some(Self::new(
                    entry.record(),
                    class,
                    class.tiny_slot_at(address)?,
                    address,
                )),
                false => Some(Self::at(entry, class, address)),
            }
        }
    }

    #[inline(always)]
    pub fn bag(self) -> &'static Bag {
        let states = ptr::from_ref(self.state).addr() - self.index;
        // SAFETY: the states follow the record.
        unsafe { &*ptr::with_exposed_provenance(states - size_of::<Bag>()) }
    }

    pub fn index(self) -> usize {
        self.index
    }

    pub fn class(self) -> SizeClass {
        self.class
    }

    /// As for its bag, without reading the record.
    pub fn record_end(self) -> usize {
        ptr::from_ref(self.bag()).addr() + Bag::record_len(self.class)
    }

    #[inline(always)]
    pub fn span(self) -> Span {
        let (start, len) = (self.start, self.class.slot_size());
        Span { start, len }
    }

    pub fn state(self) -> &'static StateCell {
        self.state
    }

    /// `None` for a tiny slot.
    #[inline(always)]
    pub(super) fn place_cell(self) -> Option<&'static AtomicU32> {
        let address = self.bag().states() + self.class.states_len() + 4 * self.index;
        // SAFETY: in such a bag, a place follows the states for each slot.
        (!self.class.is_tiny()).then(|| unsafe { &*ptr::with_exposed_provenance(address) })
    }

    pub(super) fn place(self) -> Option<Place> {
        self.place_cell().map(|cell| Place(cell.load(Relaxed)))
    }

    /// The caller has made the slot busy.
    pub(super) fn set_place(self, place: Place) {
        self.place_cell().inspect(|it| it.store(place.0, Relaxed));
    }

    /// The bits of a state that tell the `size` of a tiny slot's block. They are also where its canary
    /// ends, in the slot's last 16 bytes.
    pub(super) fn size_bits(size: usize) -> usize {
        size.wrapping_add(CANARY_LEN - 1) % ALIGN
    }

    /// The latest block, given the slot's `state`. It lies within the slot, whatever that is.
    #[inline(always)]
    pub fn block(self, state: State) -> Block {
        let block = self.block_in_use(state);
        let size = block.size.cast_signed().max(0).cast_unsigned();
        Block { size, ..block }
    }

    /// As `block`, for a slot that has one.
    #[inline(always)]
    pub(super) fn block_in_use(self, state: State) -> Block {
        let (offset, size) = match self.place() {
            Some(Place(place)) => (place & Place::OFFSET, (place >> Place::SIZE_SHIFT) as usize),
            None => (
                0,
                (self.span().len + state.size_bits()).wrapping_sub(ALIGN + CANARY_LEN - 1),
            ),
        };
        let start = self.start.wrapping_add(offset as usize);
        Block { start, size }
    }

    /// Whether those bytes are all of a block that is in use.
    #[inline(always)]
    pub fn holds(self, address: usize, len: usize) -> bool {
        let state = self.state.load();
        state.is_in_use() && self.block_in_use(state).holds(address, len)
    }

    /// The bytes that its `block` and the canary take.
    #[inline(always)]
    pub(super) fn footprint(self, block: Block) -> usize {
        match self.class.is_tiny() {
            true => self.span().len,
            false => footprint(block.size),
        }
    }

    /// The slot that lies `distance` slots further on in the bag.
    #[inline(always)]
    pub fn beside(self, distance: isize) -> Option<Self> {
        let (class, index) = (self.class, self.index.wrapping_add_signed(distance));
        let start = (self.start).wrapping_add_signed(distance * class.slot_size() as isize);
        // SAFETY: the index is below the count.
        (index < class.slots_in_bag())
            .then(|| unsafe { Self::new(self.bag(), class, index, start) })
    }

    /// Whether all of the slot lies in its bag, and outside its guards.
    pub fn is_accessible(self, page: usize) -> bool {
        let is_whole = self.index > 0 && self.span().end() <= self.bag().span().end();
        is_whole && !self.bag().has_guard_in(self.span(), page)
    }
}
