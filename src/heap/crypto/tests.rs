//! The MAC, against its standard and against another implementation.

use cmac::{Cmac, Mac as _};
use proptest::proptest;

use super::*;

impl MacKey {
    /// The halves of the subkey, and of the key itself where the cipher starts with that.
    pub fn secrets(&self) -> [u64; 4] {
        // SAFETY: a cipher starts with a round key.
        let [low, high] = unsafe { (&raw const self.cipher).cast::<[u64; 2]>().read_unaligned() };
        [self.subkey as u64, (self.subkey >> 64) as u64, low, high]
    }
}

/// The tag of a big-endian message, by each of the two routes.
fn tags(key: u128, message: u128) -> [u128; 2] {
    let key = MacKey::new(key.to_be_bytes());
    let message = message.swap_bytes();
    let (first, second) = (message as usize, (message >> 64) as usize);
    [key.mac().tag(first, second), key.tag(first, second)]
        .map(|[low, high]| (u128::from(low) | (u128::from(high) << 64)).swap_bytes())
}

#[test]
fn matches_example_2_of_rfc_4493() {
    let key = 0x2b7e1516_28aed2a6_abf71588_09cf4f3c;
    let message = 0x6bc1bee2_2e409f96_e93d7e11_7393172a;
    let tag = 0x070a16b4_6b4d4144_f79bdd9d_d04a287c;
    assert_eq!(tags(key, message), [tag; 2]);
}

proptest! {
    #[test]
    fn matches_the_cmac_crate(key: u128, message: u128) {
        let reference = Cmac::<aes::Aes128>::new(&key.to_be_bytes().into());
        let tag = reference.chain_update(message.to_be_bytes()).finalize().into_bytes();
        assert_eq!(tags(key, message), [u128::from_be_bytes(tag.into()); 2]);
    }
}
