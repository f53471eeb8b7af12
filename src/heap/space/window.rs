//! Random addresses for mappings.

use crate::heap::crypto::Random;
use crate::sys::pages::{self, Access, Span, round_down};

const LEAST_LEN: usize = 2 << 30;
/// Short mappings can leave no gap for a long one, so guesses move on to the next window's length.
const TIERS: usize = 3;
const GUESSES_IN_A_TIER: usize = 12;
const GUESSES: usize = TIERS * GUESSES_IN_A_TIER;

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
        let (start, len) = (self.start, (TIERS + 1) * LEAST_LEN);
        Span { start, len }
    }

    /// Random room for `len` bytes, in a window four times as long as what it has to hold.
    pub fn guess(&mut self, len: usize, align: usize, taken: usize) -> Span {
        self.guess_in_tier(0, (len, align), taken)
    }

    fn guess_in_tier(&mut self, tier: usize, (len, align): (usize, usize), taken: usize) -> Span {
        let window = (taken + len + align)
            .saturating_mul(4)
            .clamp(LEAST_LEN, 1 << 46);
        let offset = (tier * window + self.random.below_wide(window)) % (1 << 46);
        let start = round_down(self.start + offset, align);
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
                // The program has mapped something over the window.
                self.start = random_start(&mut self.random);
            }
            let span = self.guess_in_tier(attempt / GUESSES_IN_A_TIER % TIERS, (len, align), taken);
            if try_at(span)? {
                return Some(span);
            }
        }
        None
    }

    /// Maps `len` bytes where `is_free` agrees.
    pub fn map(
        &mut self,
        (len, align): (usize, usize),
        taken: usize,
        access: Access,
        is_free: impl Fn(Span) -> bool,
    ) -> Option<Span> {
        let try_at = |span| Some(is_free(span) && pages::map_at(span, access).ok()?);
        self.search((len, align), taken, try_at)
    }
}

/// The stack is near the top, which tells how wide addresses are. Staying in the lower half, and
/// off its bottom, leaves the kernel's and other runtimes' favourite places to them.
/// Under Valgrind a thread's stack lies low, but no address space is that narrow.
fn random_start(random: &mut Random) -> usize {
    let half = 1_usize << (&raw const random as usize).ilog2().clamp(35, 46);
    half / 8 + random.below_wide(half / 4 * 3)
}
