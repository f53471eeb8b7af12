//! Size classes: which one a request gets, and where its slots lie in a bag.
//!
//! ```text
//! slot:  | margin | random offset | block | canary, margin | rest of the room |
//! ```

use super::space::GRANULE;
use crate::settings::Ratio;
use crate::sys::pages::{Span, round_down, round_up};

/// Every block, slot and offset is a multiple of this.
pub(crate) const ALIGN: usize = 16;
pub(crate) const CANARY_LEN: usize = 8;
/// The largest block in a slot. glibc may map a longer one, which a program may then free with its
/// pages altered.
pub(crate) const MAX_SMALL: usize = (124 << 10) - 1;
/// The largest offset that a slot's word holds.
pub(crate) const MAX_OFFSET: usize = (1 << 14) - ALIGN;
/// A slot of this size may hold a whole page, which a program may protect.
pub(crate) const BIG_SLOT: usize = 4096;
pub(crate) const CLASS_COUNT: usize = 64;
pub(crate) const MAX_BAG_BYTES: usize = 1 << 20;
/// Offsets stay within a page, so that a slot's blocks keep to the same few pages.
const MOST_ROOM: usize = 4096 - ALIGN;
/// Wide enough that multiplying divides exactly, for any slot of any bag.
const RECIPROCAL_BITS: u32 = 40;

/// What no option changes about a class.
#[derive(Clone, Copy)]
#[repr(align(32))]
struct Geometry {
    size: usize,
    reciprocal: usize,
    /// A bag's length is a power of two and its start a multiple of that, so an address alone
    /// gives its slot.
    bag_mask: usize,
    /// Slot 0 starts this far before its bag, and is never used. What lies inside the bag gives
    /// slot 1 a byte before it.
    skew: usize,
}

/// Steps of 16 bytes to 256, of 32 to 512, then four to a doubling. Class 0 is for empty blocks.
static GEOMETRY: [Geometry; CLASS_COUNT] = {
    let mut table = [Geometry::of(ALIGN); CLASS_COUNT];
    let mut class = 2;
    while class < CLASS_COUNT {
        let below = table[class - 1].size;
        table[class] = Geometry::of(match below {
            0..256 => below + 16,
            256..512 => below + 32,
            // Buffers of one or two pages are common, and would just miss these sizes.
            4096 | 8192 => below + below / 8 + 64,
            _ => (below + 1).next_multiple_of((1 << below.ilog2()) / 4),
        });
        class += 1;
    }
    table
};

impl Geometry {
    const fn of(size: usize) -> Self {
        let bag_len = match (6 * size).next_power_of_two() {
            ..GRANULE => GRANULE,
            MAX_BAG_BYTES.. => MAX_BAG_BYTES,
            len => len,
        };
        Self {
            size,
            reciprocal: (1 << RECIPROCAL_BITS) / size + 1,
            bag_mask: bag_len - 1,
            skew: size.saturating_sub(64),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SizeClass(u8);

impl SizeClass {
    /// For `malloc(0)`: distinct addresses with no memory behind them.
    pub const EMPTY: Self = Self(0);

    pub const SMALLEST: Self = Self(1);
    pub const LARGEST: Self = Self(CLASS_COUNT as u8 - 1);

    /// The class that the low bits of `number` name.
    #[inline(always)]
    pub const fn numbered(number: usize) -> Self {
        Self((number % CLASS_COUNT) as u8)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..CLASS_COUNT).map(Self::numbered)
    }

    #[inline(always)]
    pub const fn index(self) -> usize {
        self.0 as usize % CLASS_COUNT
    }

    #[inline(always)]
    pub fn slot_size(self) -> usize {
        GEOMETRY[self.index()].size
    }

    #[inline(always)]
    pub fn is_big(self) -> bool {
        self.slot_size() >= BIG_SLOT
    }

    /// Whether its slots have memory, and are not big.
    #[inline(always)]
    pub fn is_small(self) -> bool {
        self != Self::EMPTY && !self.is_big()
    }

    pub fn bag_len(self) -> usize {
        GEOMETRY[self.index()].bag_mask + 1
    }

    /// The slots that a bag holds, in whole or in part.
    pub fn slots_in_bag(self) -> usize {
        self.index_of(usize::MAX) + 1
    }

    /// How many slots fit in `bytes`, which are fewer than a bag's.
    #[inline(always)]
    pub fn slots_in(self, bytes: usize) -> usize {
        (bytes * GEOMETRY[self.index()].reciprocal) >> RECIPROCAL_BITS
    }

    /// The number of the slot at `address` in its bag.
    #[inline(always)]
    pub fn index_of(self, address: usize) -> usize {
        self.locate(address).0
    }

    /// The number of the slot at `address`, and how far into it that lies.
    #[inline(always)]
    pub fn locate(self, address: usize) -> (usize, usize) {
        let geometry = &GEOMETRY[self.index()];
        let position = (address & geometry.bag_mask) + geometry.skew;
        let index = (position * geometry.reciprocal) >> RECIPROCAL_BITS;
        (index, position - index * geometry.size)
    }

    /// A function from the start of a bag and an index to that slot, for a loop to keep.
    #[inline(always)]
    pub fn slots(self) -> impl Fn(usize, usize) -> Span + Copy {
        let Geometry { size, skew, .. } = GEOMETRY[self.index()];
        move |bag: usize, index| Span {
            start: (bag + index * size).wrapping_sub(skew),
            len: size,
        }
    }
}

/// The bytes that a block and its canary take.
#[inline(always)]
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
    small: [SizeClass; BIG_SLOT / ALIGN],
    largest_small: usize,
    /// The largest block of each class. It leaves room for every offset.
    capacities: [u32; CLASS_COUNT],
    offsets: [u16; CLASS_COUNT],
}

impl Classes {
    pub fn new(reserve: Ratio) -> Self {
        let mut classes = Self {
            small: [SizeClass::EMPTY; _],
            largest_small: 0,
            capacities: [0; _],
            offsets: [1; _],
        };
        for class in SizeClass::all().skip(1) {
            let (before, after) = margins(class.slot_size());
            let rest = class.slot_size() - before - round_down(after, ALIGN);
            let capacity = largest_footprint(rest, reserve).saturating_sub(after % ALIGN);
            classes.capacities[class.index()] = capacity as u32;
            if capacity > 0 {
                let room = class.slot_size() - before - capacity - after;
                classes.offsets[class.index()] = (room / ALIGN + 1) as u16;
            }
            // A step of the table must fit whole.
            let steps = (capacity + CANARY_LEN) / ALIGN;
            if !class.is_big() && steps * ALIGN > classes.largest_small + CANARY_LEN {
                classes.small[(classes.largest_small + CANARY_LEN) / ALIGN..steps].fill(class);
                classes.largest_small = steps * ALIGN - CANARY_LEN;
            }
        }
        classes
    }

    /// `None` if `size` is zero, or needs a big slot.
    #[inline(always)]
    pub fn small(&self, size: usize) -> Option<SizeClass> {
        let step = (size.wrapping_add(CANARY_LEN - 1) / ALIGN) % self.small.len();
        (size.wrapping_sub(1) < self.largest_small).then(|| self.small[step])
    }

    /// The smallest class that holds `size` bytes.
    #[inline]
    pub fn holding(&self, size: usize) -> Option<SizeClass> {
        self.small(size).or_else(|| {
            let class = (self.capacities).partition_point(|&capacity| (capacity as usize) < size);
            (class < CLASS_COUNT).then_some(SizeClass(class as u8))
        })
    }

    /// How many offsets a block of `class` has to choose from.
    #[inline]
    pub fn offsets(&self, class: SizeClass) -> usize {
        self.offsets[class.index()].into()
    }
}

/// The largest footprint that leaves its share of `bytes` for an offset.
fn largest_footprint(bytes: usize, reserve: Ratio) -> usize {
    // A quarter asks for as much as S2malloc, which shifts even the smallest blocks.
    let least = usize::from(reserve.of(4) > 0) * ALIGN;
    let room = |footprint| round_down(reserve.of(footprint), ALIGN).clamp(least, MOST_ROOM);
    let mut footprint = bytes.saturating_sub(room(bytes));
    while footprint + ALIGN + room(footprint + ALIGN) <= bytes {
        footprint += ALIGN;
    }
    footprint
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_fits_its_class_at_every_offset() {
        for reserve in [0, 1, 2, 4].map(|eighths| Ratio::new(eighths, 8)) {
            let classes = Classes::new(reserve);
            for size in (1..5000).chain((5000..=MAX_SMALL).rev().step_by(7)) {
                let class = classes.holding(size).unwrap();
                let (before, after) = margins(class.slot_size());
                let last_offset = before + (classes.offsets(class) - 1) * ALIGN;
                assert!(last_offset + size + after <= class.slot_size(), "{size}");
                assert!(size < 1024 || before.min(after) >= 32, "{size}");
                assert!(reserve.of(4) == 0 || classes.offsets(class) > 1, "{size}");
            }
            assert!(classes.small(0).is_none());
        }
    }

    #[test]
    fn every_address_of_a_bag_lies_in_the_slot_that_it_gives() {
        for class in SizeClass::all() {
            for address in (7 << 20..).take(class.bag_len()).step_by(5) {
                let (index, bag) = (class.index_of(address), 7 << 20);
                assert!(class.slots()(bag, index).contains(address));
                assert!(index < class.slots_in_bag());
            }
        }
    }
}
