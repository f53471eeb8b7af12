//! Random addresses for mappings.

use crate::heap::crypto::Random;
use crate::sys::pages::{Span, round_down};

const LEAST_LEN: usize = 2 << 30;
/// After this many guesses, the program must have mapped something over the window.
const GUESSES: usize = 36;

/// Mappings lie at random in a window that itself lies at random. So they share page tables and
/// leaves of the address map.
pub(super) struct Window {
    start: usize,
    pub random: Random,
}

impl Window {
    pub fn new(mut random: Random) -> Self {
        Self {
            start: random_start(&mut random),
            random,
        }
    }

    /// Where mappings will lie for as long as they come to a few hundred megabytes.
    pub fn near_part(&self) -> Span {
        let (start, len) = (self.start, 4 * LEAST_LEN);
        Span { start, len }
    }

    /// Random room for `len` bytes, in a window four times as long as what it has to hold.
    pub fn guess(&mut self, len: usize, align: usize, taken: usize) -> Span {
        let window = (4 * (taken + len + align)).clamp(LEAST_LEN, 1 << 46);
        let start = round_down(self.start + self.random.below_wide(window), align);
        Span { start, len }
    }

    /// The first guess that `try_at` says yes to. `None` if it gives up, or never does.
    pub fn search(
        &mut self,
        (len, align): (usize, usize),
        taken: usize,
        mut try_at: impl FnMut(Span) -> Option<bool>,
    ) -> Option<Span> {
        for attempt in 0..2 * GUESSES {
            if attempt == GUESSES {
                self.start = random_start(&mut self.random);
            }
            // Short mappings can leave no gap for a long one, so the window widens.
            let widening = attempt % GUESSES / 4 * (taken + len).max(LEAST_LEN / 4);
            let span = self.guess(len, align, taken + widening);
            if try_at(span)? {
                return Some(span);
            }
        }
        None
    }
}

/// The stack is near the top, which tells how wide addresses are. Staying in the lower half, and
/// off its bottom, leaves the kernel's and other runtimes' favourite places to them.
/// Under Valgrind a thread's stack lies low, but no address space is that narrow.
fn random_start(random: &mut Random) -> usize {
    let half = 1_usize << (&raw const random as usize).ilog2().clamp(35, 46);
    half / 8 + random.below_wide(half / 4 * 3)
}
