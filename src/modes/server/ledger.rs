//! The server's side: it checks each message against its own record of what is out of the pools.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::time::Duration;

use super::channel::{Channel, LINES, Message, Objection, RING_WORDS, Ring};
use crate::heap::Passage;
use crate::heap::class::ALIGN;
use crate::heap::crypto::Random;
use crate::heap::space::{Arena, Directory, GRANULE};
use crate::sys::companion::Lifeline;
use crate::sys::{entropy, shared};

/// The server looks for messages after this, and ever less often while there are none.
const SHORTEST_SLEEP: Duration = Duration::from_millis(4);
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

/// Serves until the program is gone, or sends what a sound one would not.
pub(super) fn serve(
    channel: Channel,
    ledgers: Option<[Ledger; LINES]>,
    lifeline: &Lifeline,
) -> Result<(), Objection> {
    let (mut ledgers, mut sleep) = (ledgers.ok_or(Objection::NoMemory)?, SHORTEST_SLEEP);
    let lines = || channel.requests.rings.iter().zip(&channel.replies.served);
    let backlogs = || lines().map(|(ring, served)| ring.backlog(served.load(Relaxed)));
    loop {
        channel.sleep(sleep, || backlogs().any(|words| words >= RING_WORDS / 2));
        if backlogs().any(|words| words > 0) {
            sleep = SHORTEST_SLEEP;
        } else if lifeline.holds() {
            sleep = LONGEST_SLEEP.min(2 * sleep);
        } else {
            return Ok(());
        }
        for (ledger, (ring, served)) in ledgers.iter_mut().zip(lines()) {
            let before = served.load(Relaxed);
            let after = ledger.read(ring, before)?;
            served.store(after, Release);
            // Only a ring that was nearly full can have a thread waiting, and that one looks again soon.
            if ring.backlog(before) > RING_WORDS / 4 * 3 {
                shared::wake(served);
            }
        }
    }
}

impl Ring {
    fn backlog(&self, served: u32) -> u32 {
        self.posted.load(Acquire).wrapping_sub(served)
    }
}

/// Two bits for each 16 bytes of a granule.
#[derive(Default)]
struct Bitmap([[u64; 32]; GRANULE / ALIGN / 32 / 32]);

const IN_A_POOL: u64 = 0;
const OUT: u64 = 1;
/// A forked child cannot tell whether a vacant slot was in a pool, or in a thread's list.
const EITHER: u64 = 3;

/// What is out of the pools of one line's classes.
pub(super) struct Ledger {
    arena: &'static Arena,
    granules: Directory<Bitmap>,
}

impl Ledger {
    pub fn new(arena: &'static Arena) -> Self {
        let granules = Directory::default();
        Self { arena, granules }
    }

    pub fn new_set() -> Option<[Self; LINES]> {
        let arena = Arena::new(Random::new(entropy::seed()), None)?;
        Some(core::array::from_fn(|_| Self::new(arena)))
    }

    /// Notes a block that the program had before this server, or a slot that it may have had.
    pub fn inherit(&mut self, address: usize, is_certain: bool) -> Option<u64> {
        self.replace(address, if is_certain { OUT } else { EITHER })
            .ok()
    }

    /// Deals with the messages from position `served` on, and returns the position after them.
    pub fn read(&mut self, ring: &Ring, served: u32) -> Result<u32, Objection> {
        let count = Some(ring.backlog(served)).filter(|&count| count <= RING_WORDS);
        let count = count.ok_or(Objection::Malformed)?;
        let words = (0..count).map(|age| ring.word(served.wrapping_add(age)).load(Relaxed));
        for Message { address, passage } in words.filter_map(Message::unpack) {
            match passage {
                Passage::Out if self.replace(address, OUT)? == OUT => return Err(Objection::InUse),
                Passage::Back if self.replace(address, IN_A_POOL)? == IN_A_POOL => {
                    return Err(Objection::NotInUse);
                }
                _ => {}
            }
        }
        Ok(served.wrapping_add(count))
    }

    fn replace(&mut self, address: usize, bits: u64) -> Result<u64, Objection> {
        let granule = u32::try_from(address / GRANULE).or(Err(Objection::Malformed))?;
        let bitmap = self.granules.entry(granule, self.arena);
        let words = bitmap.ok_or(Objection::NoMemory)?.0.as_flattened_mut();
        let place = address % GRANULE / ALIGN;
        let (word, shift) = (&mut words[place / 32], 2 * (place % 32));
        let before = (*word >> shift) & 3;
        *word ^= (before ^ bits) << shift;
        Ok(before)
    }
}
