//! Names the call site of an allocation, so that the heap can keep sites apart.
//!
//! A site is the return address of the call, and those above it for as long as they lie in
//! wrappers. A wrapper is any call that has passed on two different sizes, so a wrong guess only
//! splits a site. Nothing here locks, apart from the arena when a table grows.

mod call;
mod map;
mod stride;

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicUsize};

use self::call::{Call, Verdict};
use self::map::Map;
use self::stride::Position;
use crate::diagnose::Partition;
use crate::heap::Rules;
use crate::heap::space::Arena;
use crate::settings::Sites;

/// How many wrappers are seen through, besides those that the entry point vouches for.
const DEPTH: u32 = 4;
/// Sites beyond this many share a number with each other, but not with an earlier site.
const MOST_EXACT: u32 = 1 << 20;

/// Where an allocation comes from. It points into the stack of the function that made it.
pub struct Caller {
    entry: Position,
    /// Frames above that of `entry` to step over without judging them.
    known_wrappers: u32,
}

impl Caller {
    /// The most frames between `GlobalAlloc` and the code that boxes a value or grows a `Vec`.
    pub const RUST_SHIMS: u32 = if cfg!(debug_assertions) { 10 } else { 4 };

    /// The caller of the function this is written in. The `wrappers` frames above that function are
    /// wrappers from their first call.
    ///
    /// # Safety
    /// That function does not return while the result is in use.
    ///
    /// ```
    /// let _caller = unsafe { guarder::raw::Caller::here(0) };
    /// ```
    ///
    /// ```compile_fail,E0133
    /// let _caller = guarder::raw::Caller::here(0);
    /// ```
    #[inline(always)]
    #[allow(unsafe_code)]
    pub unsafe fn here(wrappers: u32) -> Self {
        Self {
            entry: Position::here(),
            known_wrappers: wrappers,
        }
    }
}

/// Under `sites=exact` there are thousands of pools, and the fields of a slot's blocks line up.
pub(crate) fn adjust(rules: &mut Rules, sites: Sites) {
    if sites == Sites::Exact {
        (rules.fixed_offsets, rules.most_candidates) = (true, [8, 64]);
    }
}

/// Turns callers into numbers.
pub(crate) struct Classifier {
    numbering: Numbering,
    seed: u64,
    multiplier: u64,
    /// By return address.
    calls: Map<Call>,
    counts: &'static Counts,
}

enum Numbering {
    Buckets(u32),
    /// Each site, by its digest.
    Exact(Map<Site>),
}

struct Site {
    number: u32,
    /// The outermost.
    return_address: usize,
}

#[derive(Default)]
struct Counts {
    sites: AtomicU32,
    wrappers: AtomicUsize,
}

impl Classifier {
    pub fn new(sites: Sites, secret: [u64; 2], arena: &'static Arena) -> Option<Self> {
        Some(Self {
            numbering: match sites {
                Sites::Buckets(count) => Numbering::Buckets(count.into()),
                _ => Numbering::Exact(Map::new(arena)?),
            },
            seed: secret[0],
            multiplier: secret[1] | 1,
            counts: arena.keep(Counts::default())?,
            calls: Map::new(arena)?,
        })
    }

    /// The number of the caller's site or bucket, from 1. `None` if memory is exhausted.
    #[inline(always)]
    pub fn classify(&self, caller: &Caller, size: usize) -> Option<u32> {
        let known = self
            .recognise(caller, size)
            .and_then(|digest| self.number(digest));
        known.or_else(|| self.classify_anew(caller, size))
    }

    #[inline(always)]
    fn number(&self, digest: u64) -> Option<u32> {
        match &self.numbering {
            Numbering::Exact(sites) => Some(sites.get(digest)?.number),
            &Numbering::Buckets(count) => {
                // Under some keys, `mix` alone would put evenly spaced sites in few buckets.
                let stirred = digest.wrapping_mul(0xbf58_476d_1ce4_e5b9);
                let fraction = u64::from(self.mix(stirred ^ (stirred >> 29), 0) as u32);
                Some(1 + ((fraction * u64::from(count)) >> 32) as u32)
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn classify_anew(&self, caller: &Caller, size: usize) -> Option<u32> {
        let (digest, return_address) = self.explore(caller, size)?;
        match (self.number(digest), &self.numbering) {
            (None, Numbering::Exact(sites)) => {
                let number = self.next_number();
                let site = Site {
                    number,
                    return_address,
                };
                Some(sites.insert(digest, site)?.number)
            }
            (number, _) => number,
        }
    }

    /// What `classify` means by `number`.
    pub fn describe(&self, number: u32) -> Option<Partition> {
        let Numbering::Exact(sites) = &self.numbering else {
            return Some(Partition::Bucket(number));
        };
        let site = sites.search(&|site| site.number == number)?;
        Some(Partition::Site(site.return_address - 1))
    }

    /// Sites are counted only under `sites=exact`: buckets need no record of them.
    pub fn site_count(&self) -> usize {
        self.counts.sites.load(Relaxed) as usize
    }

    pub fn wrapper_count(&self) -> usize {
        self.counts.wrappers.load(Relaxed)
    }

    /// The digest that `explore` would give, if this stack has nothing new to teach.
    #[inline(always)]
    fn recognise(&self, caller: &Caller, size: usize) -> Option<u64> {
        let (mut digest, mut position) = (self.seed, caller.entry);
        let call_at = |position: Position| self.calls.get(position.return_address as u64);
        let mut in_doubt = false;
        let mut leave = |call: &Call, position| {
            let above = call.leave_as_before(position, &mut in_doubt)?;
            digest = self.mix(digest, above.return_address);
            Some(above)
        };
        position = leave(call_at(position)?, position)?;
        for _ in 0..caller.known_wrappers {
            position = leave(call_at(position)?, position)?;
        }
        for _ in 0..DEPTH {
            let call = call_at(position)?;
            if !call.is_wrapper() {
                return call.has_passed(size).then_some(digest);
            }
            position = leave(call, position)?;
        }
        Some(digest)
    }

    /// A keyed hash of the return addresses that make up the site, and the last of them.
    fn explore(&self, caller: &Caller, size: usize) -> Option<(u64, usize)> {
        let (mut digest, mut position) = (self.seed, caller.entry);
        for steps_left in (0..=caller.known_wrappers + DEPTH).rev() {
            let call = self.call_at(position)?;
            if steps_left < DEPTH {
                match call.judge(size) {
                    Verdict::Wrapper => {}
                    Verdict::NewWrapper => _ = self.counts.wrappers.fetch_add(1, Relaxed),
                    Verdict::Site => break,
                    Verdict::NewSite => {
                        self.tell_callers(call, position, size, steps_left);
                        break;
                    }
                }
            }
            let Some(above) = call.leave(position) else {
                break;
            };
            position = above;
            digest = self.mix(digest, position.return_address);
        }
        Some((digest, position.return_address))
    }

    /// Shows a call's first size to the calls above it, so that a second size unmasks nested
    /// wrappers all at once.
    fn tell_callers(&self, call: &Call, position: Position, size: usize, steps: u32) {
        (0..steps).try_fold((call, position), |(call, position), _| {
            let above = call.leave(position)?;
            let call = self.call_at(above)?;
            call.note_first(size);
            Some((call, above))
        });
    }

    fn call_at(&self, position: Position) -> Option<&Call> {
        let address = position.return_address;
        let known = self.calls.get(address as u64);
        known.or_else(|| {
            self.calls
                .insert(address as u64, Call::returning_to(address))
        })
    }

    #[inline(always)]
    fn mix(&self, digest: u64, address: usize) -> u64 {
        let product = (digest ^ address as u64).wrapping_mul(self.multiplier);
        product.rotate_left(32)
    }

    fn next_number(&self) -> u32 {
        let counted = |count| (count < MOST_EXACT).then(|| count + 1);
        let (Ok(before) | Err(before)) = self.counts.sites.fetch_update(Relaxed, Relaxed, counted);
        before + 1
    }
}
