//! Which blocks are sampled, and how many others each stands for.
//!
//! Lay a thread's blocks end to end, and mark points on that line at random gaps. Every byte is
//! marked with the same chance, one in `interval`, so a block that counts for `interval` bytes
//! for each of its marks counts for its own size on average, whatever came before it.

use crate::heap::crypto::Random;

/// What a sampled block adds to the profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Weight {
    pub blocks: usize,
    pub bytes: usize,
}

impl Weight {
    pub const NONE: Self = Self {
        blocks: 0,
        bytes: 0,
    };
}

pub(super) struct Sampler {
    interval: usize,
    pub random: Random,
}

impl Sampler {
    pub fn new(interval: usize, random: Random) -> Self {
        Self { interval, random }
    }

    /// Takes a block off `left`: the bytes up to the next mark, or zero in a new thread.
    #[inline(never)]
    pub fn weigh(&mut self, size: usize, left: &mut usize) -> Weight {
        let (interval, random) = (self.interval, &mut self.random);
        // No gap is this long, so such a block always comes here, and needs no estimate.
        if size >= 2 * interval {
            let (blocks, bytes) = (1, size);
            return Weight { blocks, bytes };
        }
        let mut up_to = |most| 1 + random.below_wide(most);
        if *left == 0 {
            // A thread starts somewhere within a gap. This is how far the end of one then is.
            *left = up_to(2 * interval - 1).min(up_to(2 * interval));
        }
        let mut bytes = 0;
        while *left <= size {
            *left += up_to(2 * interval - 1);
            bytes += interval;
        }
        *left -= size;
        // Rounded up or down by chance, so that this too is right on average.
        let blocks = (bytes + random.below_wide(size)) / size.max(1);
        Weight { blocks, bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes repeat in step with the interval, which would mislead a sampler with fixed gaps.
    #[test]
    fn every_block_counts_for_itself_on_average_even_in_a_short_thread() {
        const SIZES: [usize; 6] = [64, 1000, 8, 3000, 5000, 3216];
        const ROUNDS: usize = 200_000;
        let mut sampler = Sampler::new(2048, Random::new([7; 32]));
        for rounds_in_a_thread in [1, ROUNDS] {
            let (mut totals, mut left) = ([Weight::NONE; SIZES.len()], 0);
            for round in 0..ROUNDS {
                if round % rounds_in_a_thread == 0 {
                    left = 0;
                }
                for (total, size) in totals.iter_mut().zip(SIZES) {
                    let weight = sampler.weigh(size, &mut left);
                    total.blocks += weight.blocks;
                    total.bytes += weight.bytes;
                }
            }
            for (total, size) in totals.into_iter().zip(SIZES) {
                let error = 6.0 / ((ROUNDS * size / 2048) as f64).sqrt();
                for estimate in [total.blocks as f64, total.bytes as f64 / size as f64] {
                    let ratio = estimate / ROUNDS as f64;
                    assert!((ratio - 1.0).abs() < error, "{size}: {ratio}");
                }
            }
        }
    }
}
