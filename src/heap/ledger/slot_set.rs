//! A set of the slots of one bag.

use core::ops::Range;

/// The most slots that a bag has.
pub(crate) const MAX_SLOTS: usize = 4096;

#[derive(Clone)]
#[repr(transparent)]
pub(crate) struct SlotSet(pub [u64; MAX_SLOTS / 64]);

impl SlotSet {
    pub const EMPTY: Self = Self([0; MAX_SLOTS / 64]);

    /// Makes the set hold just `slots`.
    pub fn reset_to(&mut self, slots: Range<usize>) {
        self.0.fill(0);
        Self::masks(slots).for_each(|(word, mask)| self.0[word] = mask);
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    #[inline]
    pub fn insert(&mut self, slot: usize) {
        self.0[slot % MAX_SLOTS / 64] |= 1 << (slot % 64);
    }

    #[inline]
    pub fn contains(&self, slot: usize) -> bool {
        (self.0.get(slot / 64)).is_some_and(|word| (word >> (slot % 64)) & 1 != 0)
    }

    pub fn remove(&mut self, slots: Range<usize>) {
        Self::masks(slots).for_each(|(word, mask)| self.0[word] &= !mask);
    }

    pub fn has_any(&self, slots: Range<usize>) -> bool {
        Self::masks(slots).any(|(word, mask)| self.0[word] & mask != 0)
    }

    /// Each word that `slots` touches, with their bits in it.
    fn masks(slots: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
        let Range { start, end } = slots;
        let below = |bit: usize| u64::MAX.checked_shl(bit as u32).map_or(u64::MAX, |m| !m);
        (start / 64..end.min(MAX_SLOTS).div_ceil(64)).map(move |word| {
            let first = word * 64;
            (
                word,
                below(end - first) & !below(start.saturating_sub(first)),
            )
        })
    }
}
