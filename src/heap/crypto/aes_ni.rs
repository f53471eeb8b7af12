//! AES-128 encryption that can be inlined into code built for any x86-64 processor.
//!
//! The `aes` crate picks its back end behind a call, which costs as much again as the cipher.

#![allow(unsafe_code)]

use core::arch::asm;
use core::arch::x86_64::{
    __m128i, _mm_aeskeygenassist_si128, _mm_set1_epi32, _mm_shuffle_epi32, _mm_slli_si128,
    _mm_xor_si128,
};
use core::mem::transmute;

/// Exists only on a processor with AES-NI.
pub(super) struct RoundKeys([__m128i; 11]);

impl RoundKeys {
    /// Keys for encrypting `block ^ mask`, with the mask folded into the first round.
    pub fn new(key: [u8; 16], mask: [u8; 16]) -> Option<Self> {
        // SAFETY: the processor has AES-NI, and any 16 bytes are a valid vector.
        aes::hardware_accelerated().then(|| unsafe {
            let [key, mask] = transmute::<[[u8; 16]; 2], [__m128i; 2]>([key, mask]);
            Self::expand(key, mask)
        })
    }

    #[target_feature(enable = "aes")]
    fn expand(mut key: __m128i, mask: __m128i) -> Self {
        let mut keys = [_mm_xor_si128(key, mask); 11];
        let round_constants = [1, 2, 4, 8, 16, 32, 64, 128, 0x1b, 0x36];
        for (round_key, constant) in keys[1..].iter_mut().zip(round_constants) {
            let substituted = _mm_shuffle_epi32::<0xff>(_mm_aeskeygenassist_si128::<0>(key));
            key = _mm_xor_si128(key, _mm_slli_si128::<4>(key));
            key = _mm_xor_si128(key, _mm_slli_si128::<8>(key));
            key = _mm_xor_si128(key, _mm_xor_si128(substituted, _mm_set1_epi32(constant)));
            *round_key = key;
        }
        Self(keys)
    }

    #[inline(always)]
    pub fn encrypt(&self, block: [u64; 2]) -> [u64; 2] {
        // SAFETY: `self` proves AES-NI and holds the 11 aligned keys that are read; any 16 bytes
        // are a valid vector, and the reverse.
        unsafe {
            let mut block = transmute::<[u64; 2], __m128i>(block);
            asm!(
                "pxor {block}, [{keys}]",
                ".irp round, 1, 2, 3, 4, 5, 6, 7, 8, 9",
                "aesenc {block}, [{keys} + 16 * \\round]",
                ".endr",
                "aesenclast {block}, [{keys} + 160]",
                block = inout(xmm_reg) block,
                keys = in(reg) &self.0,
                options(nostack, pure, readonly, preserves_flags),
            );
            transmute::<__m128i, [u64; 2]>(block)
        }
    }
}
