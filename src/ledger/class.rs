//! Size classes, and which one a request gets.

use crate::settings::Ratio;
use crate::sys::pages::{round_down, round_up};

/// Every block, slot and offset is a multiple of this.
pub(crate) const ALIGN: usize = 16;
pub(crate) const CANARY_LEN: usize = 8;
/// The largest size, and the largest offset, that a slot word holds.
pub(crate) const MAX_SMALL: usize = (1 << 18) - 1;
pub(crate) const MAX_OFFSET: usize = (1 << 14) - ALIGN;
/// A slot of this size may hold a whole page, which a program may protect.
pub(crate) const BIG_SLOT: usize = 4096;
pub(crate) const CLASS_COUNT: usize = 64;

/// Steps of 16 bytes to 256, of 32 to 512, then four to a doubling. Class 0 is for empty blocks.
static SLOT_SIZES: [u32; CLASS_COUNT] = {
    let mut sizes = [ALIGN as u32; CLASS_COUNT];
    let mut class = 2;
    while class < CLASS_COUNT {
        let below = sizes[class - 1];
        sizes[class] = match below {
            0..256 => below + 16,
            256..512 => below + 32,
            // Buffers of one or two pages are common, and would just miss these sizes.
            4096 | 8192 => below + below / 8 + 64,
            _ => (below + 1).next_multiple_of((1 << below.ilog2()) / 4),
        };
        class += 1;
    }
    assert!(sizes[CLASS_COUNT - 1] as usize >= MAX_SMALL + CANARY_LEN + ALIGN + MAX_OFFSET);
    sizes
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SizeClass(u8);

impl SizeClass {
    /// For `malloc(0)`: distinct addresses with no memory behind them.
    pub const EMPTY: Self = Self(0);

    #[inline(always)]
    pub fn index(self) -> usize {
        let index = self.0.into();
        #[allow(unsafe_code)]
        // SAFETY: only this module makes classes, and always from an index of `SLOT_SIZES`.
        unsafe {
            core::hint::assert_unchecked(index < CLASS_COUNT);
        }
        index
    }

    #[inline]
    pub fn slot_size(self) -> usize {
        SLOT_SIZES[self.index()] as usize
    }
}

/// Where blocks of one footprint go, if their slots are not big.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fit {
    pub class: SizeClass,
    /// How many offsets the block has to choose from.
    pub offsets: u8,
}

/// The choice of class under one offset reserve.
pub(crate) struct Classes {
    /// In steps of `ALIGN`.
    by_footprint: [Fit; BIG_SLOT / ALIGN],
    largest_in_table: usize,
    offset_limit: usize,
    common_rooms: [u16; CLASS_COUNT],
    reserve: Ratio,
}

impl Classes {
    pub fn new(reserve: Ratio) -> Self {
        let mut classes = Self {
            by_footprint: [Fit::default(); BIG_SLOT / ALIGN],
            largest_in_table: 0,
            offset_limit: if reserve == Ratio::ZERO {
                0
            } else {
                MAX_OFFSET
            },
            common_rooms: [0; CLASS_COUNT],
            reserve,
        };
        let mut class = SizeClass(1);
        for (step, footprint) in (ALIGN..=BIG_SLOT).step_by(ALIGN).enumerate() {
            while class.slot_size() < classes.with_reserve(footprint) {
                class.0 += 1;
            }
            if class.slot_size() < BIG_SLOT {
                let room = (class.slot_size() - footprint).min(classes.offset_limit);
                let offsets = (room / ALIGN + 1) as u8;
                classes.by_footprint[step] = Fit { class, offsets };
                classes.largest_in_table = footprint - CANARY_LEN;
            }
        }
        classes.common_rooms =
            SLOT_SIZES.map(|slot| classes.find_common_room(slot as usize) as u16);
        classes
    }

    /// The bytes that a block and its canary take.
    #[inline(always)]
    pub const fn footprint(size: usize) -> usize {
        round_up(size + CANARY_LEN, ALIGN)
    }

    fn with_reserve(&self, footprint: usize) -> usize {
        footprint + round_down(self.reserve.of(footprint), ALIGN).min(MAX_OFFSET)
    }

    /// `None` if `size` is zero, or needs a big slot.
    #[inline(always)]
    pub fn fit(&self, size: usize) -> Option<Fit> {
        let step = (size.wrapping_add(CANARY_LEN - 1) / ALIGN) % self.by_footprint.len();
        (size.wrapping_sub(1) < self.largest_in_table).then(|| self.by_footprint[step])
    }

    /// The smallest class that holds `footprint` bytes and their offset reserve.
    pub fn of_footprint(&self, footprint: usize) -> Option<SizeClass> {
        let needed = self.with_reserve(footprint);
        let class = 1 + SLOT_SIZES[1..].partition_point(|&size| (size as usize) < needed);
        (class < CLASS_COUNT).then_some(SizeClass(class as u8))
    }

    /// The largest offset that any block may have.
    #[inline(always)]
    pub fn offset_limit(&self) -> usize {
        self.offset_limit
    }

    /// The largest offset that every request in `class` can take.
    #[inline]
    pub fn common_room(&self, class: SizeClass) -> usize {
        self.common_rooms[class.index()].into()
    }

    fn find_common_room(&self, slot: usize) -> usize {
        let (mut fits, mut too_large) = (1, slot / ALIGN + 1);
        while too_large - fits > 1 {
            match (fits + too_large) / 2 {
                steps if self.with_reserve(steps * ALIGN) <= slot => fits = steps,
                steps => too_large = steps,
            }
        }
        (slot - fits * ALIGN).min(self.offset_limit())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_gets_a_class_with_the_common_room() {
        for reserve in [Ratio::ZERO, Ratio::new(1, 8), Ratio::new(1, 2)] {
            let classes = Classes::new(reserve);
            for size in (1..5000).chain((5000..=MAX_SMALL).rev().step_by(7)) {
                let footprint = Classes::footprint(size);
                let class = classes.of_footprint(footprint).unwrap();
                assert!(footprint + classes.common_room(class) <= class.slot_size());
                let common = (class.slot_size() < BIG_SLOT).then_some(class);
                assert_eq!(classes.fit(size).map(|fit| fit.class), common, "{size}");
            }
            assert!(classes.fit(0).is_none());
        }
    }
}
