//! For tests and the fuzzer: a program that sends its server anything at all.
//!
//! The server must not crash or hang, and must object to exactly the first message that is wrong.

use core::sync::atomic::Ordering::Relaxed;
use std::collections::BTreeSet;

use super::channel::{Message, Objection, RING_WORDS, Ring};
use super::ledger::Ledger;
use crate::heap::Passage;
use crate::heap::class::ALIGN;
use crate::heap::crypto::Random;
use crate::heap::space::Arena;

/// Sends the messages that `script` spells, until the server objects to one.
pub fn send_messages(script: &[u8]) {
    let arena = Arena::new(Random::new([0; 32]), None).unwrap();
    let ring = arena.allocate_aligned(size_of::<Ring>(), 128).unwrap();
    // SAFETY: a ring holds only atomics.
    let ring: &Ring = unsafe { ring.cast().as_ref() };
    let (mut ledger, mut out, mut served) = (Ledger::new(arena), BTreeSet::new(), u32::MAX - 20);
    for &[place, spoil, ref noise @ ..] in script.as_chunks::<10>().0 {
        let (address, noise) = (
            1 << 40 | usize::from(place) << 9,
            u64::from_le_bytes(*noise),
        );
        let passage = match out.contains(&(address / ALIGN)) != (spoil == 252) {
            true => Passage::Back,
            false => Passage::Out,
        };
        let word = Message { address, passage }.pack()
            ^ [0, noise >> (place % 64)][usize::from(spoil > 252)];
        let count = if spoil == 251 {
            RING_WORDS + 1 + u32::from(place)
        } else {
            1
        };
        ring.word(served).store(word, Relaxed);
        ring.posted.store(served.wrapping_add(count), Relaxed);

        let expected = match Message::unpack(word).map(|it| (it.address / ALIGN, it.passage)) {
            _ if count > 1 || word >> 49 != 0 => Err(Objection::Malformed),
            Some((slot, Passage::Out)) if !out.insert(slot) => Err(Objection::InUse),
            Some((slot, Passage::Back)) if !out.remove(&slot) => Err(Objection::NotInUse),
            _ => Ok(served.wrapping_add(1)),
        };
        assert_eq!(ledger.read(ring, served), expected);
        let Ok(next) = expected else { break };
        served = next;
    }
    // SAFETY: the ring and the ledger are not used again.
    unsafe { Arena::destroy(arena) };
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(proptest::prelude::ProptestConfig {
        cases: 64,
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn no_message_misleads_the_server(script in proptest::collection::vec(0..=255_u8, 0..2000)) {
        send_messages(&script);
    }
}
