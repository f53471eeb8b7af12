//! `profile`: which stacks allocated the heap's blocks, estimated from a sample of their bytes.
//!
//! A sampled block is an ordinary one, so the heap knows nothing of this mode. Each thread counts
//! down to its next sample (`sampler`). That adds to its stack's counters (`stacks`), which lie in a
//! finished pprof file (`record`), and is remembered until it is freed (`live`).

#![allow(unsafe_code)]

mod live;
mod record;
mod sampler;
mod stacks;

use core::sync::atomic::AtomicU64;

pub(crate) use self::live::Sample;
use self::live::{Buckets, Live};
use self::record::{Counters, Record};
use self::sampler::{Sampler, Weight};
use self::stacks::{Modules, Stacks};
use crate::heap::crypto::Random;
use crate::heap::space::Arena;
use crate::sys::pages::{self, Access, Advice, Span};
use crate::sys::unwind::Frame;
use crate::sys::{Lock, RawLock};

pub(crate) struct Profiler {
    /// A leaf: no other lock is taken under it, not even the loader's.
    state: &'static Lock<State>,
    buckets: &'static Buckets,
    words: &'static [AtomicU64],
    mapping: Span,
}

struct State {
    sampler: Sampler,
    stacks: Stacks,
    live: Live,
}

/// All that a profile can ever take: 34 MiB, whose pages are touched only as they fill.
struct Tables {
    words: [AtomicU64; 2 << 20],
    nodes: [stacks::Node; 1 << 18],
    entries: [live::Entry; 1 << 18],
    buckets: Buckets,
}

impl Profiler {
    #[inline(never)]
    pub fn new(interval: u32, arena: &Arena, random: Random) -> Option<Self> {
        // Not part of the arena, which would make so long a table resident in huge pages.
        let (guard, len) = (pages::page_size(), size_of::<Tables>());
        let whole = len + 2 * guard;
        let mapping = pages::map(arena.guess(whole), whole, Access::None).ok()?;
        let start = mapping.start + guard;
        // SAFETY: the mapping is new, and zeroes suit every table.
        let profiler = unsafe {
            _ = pages::advise(mapping, Advice::NoHugePages);
            let tables = pages::protect(Span { start, len }, Access::ReadWrite).ok();
            tables.and_then(|()| {
                let tables = &mut *(start as *mut Tables);
                let state = State {
                    sampler: Sampler::new(interval as usize, random),
                    stacks: Stacks::new(Record::new(&tables.words, interval), &mut tables.nodes),
                    live: Live::new(&tables.buckets, &mut tables.entries),
                };
                Some(Self {
                    state: arena.keep(Lock::new(state))?,
                    buckets: &tables.buckets,
                    words: &tables.words,
                    mapping,
                })
            })
        };
        if profiler.is_none() {
            // SAFETY: nothing refers to it.
            unsafe { pages::unmap(mapping) };
        }
        profiler
    }

    /// Counts a new block of which the thread's countdown, `left`, does not reach past the end.
    /// Returns the next countdown.
    #[inline(always)]
    pub fn count(&self, address: usize, size: usize, mut left: usize) -> usize {
        let weight = self.state.lock().sampler.weigh(size, &mut left);
        if weight != Weight::NONE {
            let counters = self.counters_here();
            let mut state = self.state.lock();
            let dropped = state.stacks.record.dropped();
            let counters = counters.unwrap_or(dropped);
            let is_kept = state.keep(address, Sample { counters, weight });
            (state.stacks.record).add_allocated(if is_kept { counters } else { dropped }, weight);
        }
        left
    }

    /// Those of the caller's stack. `None` if it is new, and there is no room for it.
    #[inline(always)]
    fn counters_here(&self) -> Option<Counters> {
        let mut frames = [0; stacks::DEPTH];
        let (count, digest) = stacks::walk(Frame::here(), &mut frames);
        if let Some(known) = self.state.lock().stacks.known(digest) {
            return Some(known);
        }
        let mut modules = Modules::default();
        for frame in &mut frames[..count] {
            let module = modules.containing(*frame);
            *frame = self.state.lock().stacks.location(*frame, module)? as usize;
        }
        self.state.lock().stacks.add(digest, &frames[..count])
    }

    /// False for nearly every block that is not sampled. Takes no lock.
    #[inline(always)]
    pub fn may_hold(&self, address: usize) -> bool {
        self.buckets.may_hold(address)
    }

    /// Comes before a block is freed, since another thread may then be given its address.
    pub fn forget(&self, address: usize) -> Option<Sample> {
        let mut state = self.may_hold(address).then(|| self.state.lock())?;
        let sample = state.live.remove(address)?;
        (state.stacks.record).add_live(sample.counters, sample.weight, -1);
        Some(sample)
    }

    /// Undoes `forget`, for a block that `realloc` has left as it was.
    pub fn restore(&self, address: usize, sample: Sample) {
        self.state.lock().keep(address, sample);
    }

    /// The profile, as a pprof file. Takes no lock, and holds up no thread.
    pub fn bytes(&self) -> impl Iterator<Item = u8> + use<> {
        record::bytes(self.words)
    }

    /// Where another process finds the length of those bytes, in a word, and then the bytes.
    pub fn address(&self) -> usize {
        self.words.as_ptr() as usize
    }

    pub fn reseed(&self, seed: [u8; 32]) {
        self.state.lock().sampler.random.reseed(seed);
    }

    pub fn raw_lock(&self) -> &RawLock {
        self.state.raw()
    }

    /// # Safety
    /// Nothing of the profiler is used again.
    pub unsafe fn destroy(&self) {
        // SAFETY: the caller's promise.
        unsafe { pages::unmap(self.mapping) }
    }
}

impl State {
    /// Counts a block as live, if there is room to remember it until it is freed.
    fn keep(&mut self, address: usize, sample: Sample) -> bool {
        let has_room = self.live.insert(address, sample).is_some();
        if has_room {
            (self.stacks.record).add_live(sample.counters, sample.weight, 1);
        }
        has_room
    }
}
