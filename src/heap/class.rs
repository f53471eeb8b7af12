//! Size classes: which one a request gets, and where its slots lie in a bag.
//!
//! ```text
//! tiny slot:  | block | canary | up to 15 zeroes |
//! any other:  | margin | random offset | block | canary, margin | rest of the room |
//! ```
//!
//! Class 0 is for empty blocks, and the next eight are tiny. The others start again from 32 bytes, for
//! short blocks that need an offset.

use crate::settings::Ratio;
use crate::sys::pages::{round_down, round_up};

/// The unit in which address space is owned. No supported page is larger.
pub(crate) const GRANULE: usize = 64 << 10;
/// Every block, slot and offset is a multiple of this.
pub(crate) const ALIGN: usize = 16;
pub(crate) const CANARY_LEN: usize = 8;
/// The largest block in a slot. glibc may map a longer one, which a program may then free with its
/// pages altered.
pub(crate) const MAX_SMALL: usize = (124 << 10) - 1;
/// The largest offset that a slot's record holds.
pub(crate) const MAX_OFFSET: usize = (1 << 14) - ALIGN;
/// A slot of this size may hold a whole page, which a program may protect.
pub(crate) const BIG_SLOT: usize = 4096;
pub(crate) const CLASS_COUNT: usize = 64;
const LAST_TINY: usize = 8;
const FIRST_BIG: usize = 41;
pub(crate) const MAX_BAG_BYTES: usize = 1 << 20;
/// Offsets stay within a page, so that a slot's blocks keep to the same few pages.
const MOST_ROOM: usize = 4096 - 64;

/// What no option changes about a class.
#[derive(Clone, Copy)]
#[repr(align(32))]
struct Geometry {
    /// Of the size, in units of 2^-64.
    reciprocal: usize,
    size: u32,
    /// A bag's length is a power of two and its start a multiple of that, so an address alone
    /// gives its slot.
    bag_mask: u32,
    /// Slot 0 starts this far before its bag, and is never used. What lies inside the bag gives
    /// slot 1 a byte before it.
    skew: u32,
    /// The slots that a bag holds, in whole or in part, and that rounded up to eight.
    slots: u32,
    states_len: u32,
}

/// Steps of 16 bytes to 256, of 32 to 512, then four to a doubling.
static GEOMETRY: [Geometry; CLASS_COUNT] = {
    let mut table = [Geometry::of(2 * ALIGN); CLASS_COUNT];
    let mut class = 1;
    while class < CLASS_COUNT {
        let below = table[class - 1].size as usize;
        table[class] = Geometry::of(match below {
            _ if class == 1 => 16,
            _ if class == LAST_TINY + 1 => 32,
            64 | 96 if class > LAST_TINY => below + 32,
            0..256 => below + 16,
            256..512 => below + 32,
            // Buffers of one or two pages are common, and would just miss these sizes.
            4096 | 8192 => below + below / 8 + 64,
            _ => (below + 1).next_multiple_of((1 << below.ilog2()) / 4),
        });
        class += 1;
    }
    assert!(table[FIRST_BIG].size as usize == BIG_SLOT);
    table
};

impl Geometry {
    const fn of(size: usize) -> Self {
        let bag_len = match (6 * size).next_power_of_two() {
            ..GRANULE => GRANULE,
            len => len,
        };
        let skew = if size > LAST_TINY * ALIGN {
            size - 64
        } else {
            0
        };
        let slots = (bag_len + skew).div_ceil(size) as u32;
        Self {
            reciprocal: usize::MAX / size + 1,
            size: size as u32,
            bag_mask: bag_len as u32 - 1,
            skew: skew as u32,
            slots,
            states_len: slots.next_multiple_of(8),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(Rust, packed(4))]
pub(crate) struct SizeClass {
    /// Below `CLASS_COUNT`.
    index: usize,
    /// Follows from the index. Where it is a constant, the compiler drops the code for the other kind.
    is_tiny: bool,
}

impl SizeClass {
    /// For `malloc(0)`: distinct addresses with no memory behind them.
    pub const EMPTY: Self = Self::numbered(0);
    pub const LARGEST: Self = Self::numbered(CLASS_COUNT - 1);

    /// The class that the low bits of `number` name.
    #[inline(always)]
    pub const fn numbered(number: usize) -> Self {
        let index = number % CLASS_COUNT;
        let is_tiny = index.wrapping_sub(1) < LAST_TINY;
        Self { index, is_tiny }
    }

    /// The tiny class for `size`, if there is one. It serves unless every block is to have an offset.
    #[inline(always)]
    pub fn tiny(size: usize) -> Option<Self> {
        (size.wrapping_sub(1) < LAST_TINY * ALIGN - CANARY_LEN).then_some(())?;
        let (index, is_tiny) = (footprint(size) / ALIGN, true);
        Some(Self { index, is_tiny })
    }

    /// The same class with `is_tiny` as a constant, if that is right.
    pub fn known(self, is_tiny: bool) -> Option<Self> {
        (self.is_tiny == is_tiny).then_some(Self { is_tiny, ..self })
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..CLASS_COUNT).map(Self::numbered)
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    pub const fn index(self) -> usize {
        let most = if self.is_tiny {
            LAST_TINY
        } else {
            CLASS_COUNT - 1
        };
        // SAFETY: each way to make a class sees to that.
        unsafe { core::hint::assert_unchecked(self.index <= most) };
        self.index
    }

    fn geometry(self) -> &'static Geometry {
        &GEOMETRY[self.index()]
    }

    #[inline(always)]
    pub fn slot_size(self) -> usize {
        match self.is_tiny {
            true => self.index() * ALIGN,
            false => self.geometry().size as usize,
        }
    }

    /// Whether its blocks have no offset.
    pub fn is_tiny(self) -> bool {
        self.is_tiny
    }

    pub fn is_big(self) -> bool {
        self.index() >= FIRST_BIG
    }

    /// Whether its slots have memory, and are not big.
    pub fn is_small(self) -> bool {
        (1..FIRST_BIG).contains(&self.index())
    }

    pub fn bag_len(self) -> usize {
        self.geometry().bag_mask as usize + 1
    }

    pub fn slots_in_bag(self) -> usize {
        self.geometry().slots as usize
    }

    pub fn states_len(self) -> usize {
        self.geometry().states_len as usize
    }

    /// How many slots fit in `bytes`, which are fewer than a bag's.
    pub fn slots_in(self, bytes: usize) -> usize {
        ((bytes as u128 * self.geometry().reciprocal as u128) >> 64) as usize
    }

    /// The number of the slot at `address` in its bag, and how far into the slot that lies.
    #[inline(always)]
    pub fn locate(self, address: usize) -> (usize, usize) {
        let Geometry { bag_mask, skew, .. } = *self.geometry();
        let position = match self.is_tiny() {
            true => address % GRANULE,
            false => ((address as u32 & bag_mask) + skew) as usize,
        };
        let index = self.slots_in(position);
        (index, position - index * self.slot_size())
    }

    /// The number of the tiny slot that starts at `address`. What multiplying leaves below the number
    /// is less than the reciprocal only if there is no remainder.
    #[inline(always)]
    pub fn tiny_slot_at(self, address: usize) -> Option<usize> {
        let reciprocal = self.geometry().reciprocal;
        let product = (address % GRANULE) as u128 * reciprocal as u128;
        ((product as usize) < reciprocal).then_some((product >> 64) as usize)
    }

    pub fn slot_start(self, bag: usize, index: usize) -> usize {
        (bag + index * self.slot_size()).wrapping_sub(self.geometry().skew as usize)
    }

    /// The smallest class in which `size` bytes fit at some multiple of `align`.
    pub fn aligning(size: usize, align: usize) -> Option<Self> {
        let is_too_small = |class: &Geometry| {
            let (before, after) = margins(class.size as usize);
            (class.size as usize) < before + (align - ALIGN) + size + after
        };
        let class = LAST_TINY + 1 + GEOMETRY[LAST_TINY + 1..].partition_point(is_too_small);
        (class < CLASS_COUNT).then_some(Self::numbered(class))
    }
}

/// The bytes that a block and its canary take.
pub(crate) const fn footprint(size: usize) -> usize {
    round_up(size + CANARY_LEN, ALIGN)
}

/// The checked bytes that a slot keeps before its block, and after it with the canary.
#[inline(always)]
pub(crate) const fn margins(slot_size: usize) -> (usize, usize) {
    match slot_size {
        ..=1024 => (0, CANARY_LEN),
        _ => (32, 32),
    }
}

/// The choice of class under one offset reserve.
pub(crate) struct Classes {
    /// By footprint, in steps of `ALIGN`.
    small: [u8; BIG_SLOT / ALIGN],
    largest_small: usize,
    /// The largest block of each class. It leaves room for every offset.
    capacities: [u32; CLASS_COUNT],
    offsets: [u16; CLASS_COUNT],
}

impl Classes {
    pub fn new(reserve: Ratio) -> Self {
        let mut classes = Self {
            small: [0; _],
            largest_small: 0,
            capacities: [0; _],
            offsets: [1; _],
        };
        for class in SizeClass::all().skip(1) {
            let (before, after) = margins(class.slot_size());
            let rest = class.slot_size() - before - round_down(after, ALIGN);
            // A quarter asks for as much as S2malloc, which shifts even the smallest blocks.
            let least_room = usize::from(reserve.of(4) > 0) * ALIGN;
            let footprint = match class.is_tiny() {
                true if least_room > 0 => continue,
                true => rest,
                false => largest_footprint(rest, least_room, reserve),
            };
            let capacity = footprint - after % ALIGN;
            classes.capacities[class.index()] = capacity as u32;
            classes.offsets[class.index()] = ((rest - footprint) / ALIGN + 1) as u16;
            // A step of the table must fit whole.
            let steps = (capacity + CANARY_LEN) / ALIGN;
            if !class.is_big() && steps * ALIGN > classes.largest_small + CANARY_LEN {
                classes.small[(classes.largest_small + CANARY_LEN) / ALIGN..steps]
                    .fill(class.index() as u8);
                classes.largest_small = steps * ALIGN - CANARY_LEN;
            }
        }
        classes
    }

    /// `None` if `size` is zero, or needs a big slot.
    #[inline(always)]
    pub fn small(&self, size: usize) -> Option<SizeClass> {
        let step = (size.wrapping_add(CANARY_LEN - 1) / ALIGN) % self.small.len();
        (size.wrapping_sub(1) < self.largest_small)
            .then(|| SizeClass::numbered(self.small[step].into()))
    }

    /// The smallest class that holds `size` bytes.
    #[inline]
    pub fn holding(&self, size: usize) -> Option<SizeClass> {
        self.small(size).or_else(|| {
            let class = (self.capacities).partition_point(|&capacity| (capacity as usize) < size);
            (class < CLASS_COUNT).then_some(SizeClass::numbered(class))
        })
    }

    /// How many offsets a block of `class` has to choose from.
    pub fn offsets(&self, class: SizeClass) -> usize {
        self.offsets[class.index()].into()
    }
}

/// The largest footprint that leaves its share of `bytes` for an offset.
fn largest_footprint(bytes: usize, least: usize, reserve: Ratio) -> usize {
    let room = |footprint| round_down(reserve.of(footprint), ALIGN).clamp(least, MOST_ROOM);
    let mut footprint = bytes - room(bytes);
    while footprint + ALIGN + room(footprint + ALIGN) <= bytes {
        footprint += ALIGN;
    }
    footprint
}
