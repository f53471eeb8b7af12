//! Random choices from ChaCha8, sixteen bits at a time.

use rand_chacha::ChaCha8Core;
use rand_chacha::rand_core::SeedableRng;
use rand_chacha::rand_core::block::Generator;

use crate::settings::Ratio;

const DRAWS: usize = 128;

pub(crate) struct Random {
    unused: usize,
    draws: [u16; DRAWS],
    core: ChaCha8Core,
}

/// Sixteen random bits, as a fraction.
pub(crate) struct Draw(u16);

impl Draw {
    /// A number below `bound`. What is left of the fraction serves for another.
    #[inline(always)]
    pub fn below(&mut self, bound: usize) -> usize {
        let scaled = usize::from(self.0) * bound;
        self.0 = scaled as u16;
        scaled >> 16
    }
}

impl Random {
    pub fn new(seed: [u8; 32]) -> Self {
        Self {
            unused: 0,
            draws: [0; DRAWS],
            core: ChaCha8Core::from_seed(seed),
        }
    }

    /// A generator that says nothing of this one.
    pub fn split(&mut self) -> Self {
        Self::new(self.bytes())
    }

    /// A draw, if one is at hand. Makes no call.
    #[inline(always)]
    pub fn try_draw(&mut self) -> Option<Draw> {
        let last = self.unused.wrapping_sub(1);
        let draw = Draw(*self.draws.get(last)?);
        self.unused = last;
        Some(draw)
    }

    #[inline(always)]
    pub fn draw(&mut self) -> Draw {
        self.top_up();
        self.unused -= 1;
        Draw(self.draws[self.unused % DRAWS])
    }

    /// Sees that a draw is at hand.
    #[inline(always)]
    pub fn top_up(&mut self) {
        if self.unused == 0 {
            self.refill();
        }
    }

    #[inline(never)]
    fn refill(&mut self) {
        let mut words = [0; DRAWS / 2];
        self.core.generate(&mut words);
        for (pair, word) in self.draws.as_chunks_mut().0.iter_mut().zip(words) {
            *pair = [word as u16, (word >> 16) as u16];
        }
        self.unused = DRAWS;
    }

    /// A number below `bound`, for one draw. No result is likelier than `1 / bound + 1 / 65536`.
    #[inline(always)]
    pub fn below(&mut self, bound: usize) -> usize {
        self.draw().below(bound)
    }

    /// A number below any `bound`.
    pub fn below_wide(&mut self, bound: usize) -> usize {
        ((u128::from(self.word()) * bound as u128) >> 64) as usize
    }

    pub fn word(&mut self) -> u64 {
        (0..4).fold(0, |word, _| (word << 16) | u64::from(self.draw().0))
    }

    pub fn bytes<const N: usize>(&mut self) -> [u8; N] {
        core::array::from_fn(|_| self.draw().0 as u8)
    }

    /// 64 independent bits, each set with probability `ratio`.
    pub fn mask(&mut self, ratio: Ratio) -> u64 {
        // From the ratio's lowest binary digit up, a fair word halves the chance so far, and
        // adds a half where the digit is one.
        let digits = ratio.per_65536();
        (digits.trailing_zeros()..16).fold(0, |mask, digit| match (digits >> digit) & 1 {
            0 => mask & self.word(),
            _ => mask | self.word(),
        })
    }
}
