//! Random choices from ChaCha8, sixteen bits at a time.

use rand_chacha::ChaCha8Core;
use rand_chacha::rand_core::SeedableRng;
use rand_chacha::rand_core::block::Generator;

use crate::settings::Ratio;

const WORDS: usize = 64;

pub(crate) struct Random {
    /// In halves of a word.
    unused: usize,
    words: [u32; WORDS],
    core: ChaCha8Core,
}

impl Random {
    pub fn new(seed: [u8; 32]) -> Self {
        Self {
            unused: 0,
            words: [0; WORDS],
            core: ChaCha8Core::from_seed(seed),
        }
    }

    /// A generator that says nothing of this one.
    pub fn split(&mut self) -> Self {
        Self::new(self.bytes())
    }

    /// As `*self = Self::new(seed)`, on little stack.
    pub fn reseed(&mut self, seed: [u8; 32]) {
        (self.unused, self.core) = (0, ChaCha8Core::from_seed(seed));
    }

    #[inline(always)]
    fn draw(&mut self) -> u16 {
        if self.unused == 0 {
            self.refill();
        }
        self.unused -= 1;
        self.halves()[self.unused % (2 * WORDS)]
    }

    #[allow(unsafe_code)]
    fn halves(&self) -> &[u16; 2 * WORDS] {
        // SAFETY: the words are twice as many halves, and any bits are a valid half.
        unsafe { &*(&raw const self.words).cast() }
    }

    #[inline(never)]
    fn refill(&mut self) {
        self.core.generate(&mut self.words);
        self.unused = 2 * WORDS;
    }

    /// A number below `bound`, for one draw. No result is likelier than `1 / bound + 1 / 65536`.
    pub fn below(&mut self, bound: usize) -> usize {
        (usize::from(self.draw()) * bound) >> 16
    }

    /// A number below any `bound`.
    pub fn below_wide(&mut self, bound: usize) -> usize {
        ((u128::from(self.word()) * bound as u128) >> 64) as usize
    }

    /// As `below`, for a loop: up to `most` numbers, and at least one.
    #[inline(always)]
    pub fn many_below(
        &mut self,
        bound: usize,
        most: usize,
    ) -> impl ExactSizeIterator<Item = usize> {
        if self.unused == 0 {
            self.refill();
        }
        let used = self.unused.saturating_sub(most)..self.unused;
        self.unused = used.start;
        self.halves()[used]
            .iter()
            .map(move |&half| (usize::from(half) * bound) >> 16)
    }

    /// A number from 1 up, whose mean is `mean`.
    pub fn around(&mut self, mean: usize) -> usize {
        1 + self.below(2 * mean - 1)
    }

    #[inline(always)]
    pub fn word(&mut self) -> u64 {
        (0..4).fold(0, |word, _| (word << 16) | u64::from(self.draw()))
    }

    pub fn bytes<const N: usize>(&mut self) -> [u8; N] {
        core::array::from_fn(|_| self.draw() as u8)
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
