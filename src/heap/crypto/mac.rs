//! AES-CMAC (RFC 4493) of exactly one block: one encryption of the block XOR subkey K1.

#![allow(unsafe_code)]

use aes::Aes128Enc;
use aes::cipher::{BlockCipherEncrypt, KeyInit};

#[cfg(target_arch = "x86_64")]
use super::aes_ni::RoundKeys;

/// A 128-bit tag, as two little-endian halves.
pub(crate) type Tag = [u64; 2];

pub(crate) struct MacKey {
    #[cfg(target_arch = "x86_64")]
    round_keys: Option<RoundKeys>,
    cipher: Aes128Enc,
    subkey: u128,
}

/// A key in use.
#[derive(Clone, Copy)]
pub(crate) struct Mac<'a> {
    key: &'a MacKey,
    /// On x86-64, whether the key has its round keys.
    fastest: bool,
}

impl MacKey {
    pub fn new(key: [u8; 16]) -> Self {
        let cipher = Aes128Enc::new(&key.into());
        let mut encrypted_zero = aes::Block::default();
        cipher.encrypt_block(&mut encrypted_zero);
        let encrypted_zero = u128::from_be_bytes(encrypted_zero.into());
        let subkey = ((encrypted_zero << 1) ^ ((encrypted_zero >> 127) * 0x87)).to_be_bytes();
        Self {
            #[cfg(target_arch = "x86_64")]
            round_keys: RoundKeys::new(key, subkey),
            cipher,
            subkey: u128::from_le_bytes(subkey),
        }
    }

    pub fn mac(&self) -> Mac<'_> {
        #[cfg(target_arch = "x86_64")]
        let fastest = self.round_keys.is_some();
        #[cfg(not(target_arch = "x86_64"))]
        let fastest = true;
        Mac { key: self, fastest }
    }

    /// As `mac`, but with `tag` compiled in the fastest form alone.
    ///
    /// # Safety
    /// That MAC `is_fastest`.
    #[inline(always)]
    pub unsafe fn fastest_mac(&self) -> Mac<'_> {
        let fastest = true;
        Mac { key: self, fastest }
    }

    #[inline(never)]
    fn tag(&self, first: usize, second: usize) -> Tag {
        let message = first as u128 | ((second as u128) << 64);
        let mut block = (message ^ self.subkey).to_le_bytes().into();
        self.cipher.encrypt_block(&mut block);
        let tag = u128::from_le_bytes(block.into());
        [tag as u64, (tag >> 64) as u64]
    }
}

impl Mac<'_> {
    /// Whether the processor allows the fastest form of `tag`.
    pub fn is_fastest(self) -> bool {
        self.fastest
    }

    #[inline(always)]
    pub fn tag(self, first: usize, second: usize) -> Tag {
        #[cfg(target_arch = "x86_64")]
        if self.fastest {
            // SAFETY: `fastest` is set only with round keys.
            let keys = unsafe { self.key.round_keys.as_ref().unwrap_unchecked() };
            return keys.encrypt([first as u64, second as u64]);
        }
        self.key.tag(first, second)
    }
}

#[cfg(test)]
#[path = "tests.rs"]
mod tests;
