//! Memory follows use: after any calls, the heap's resident bytes are within a bound of those that
//! the program has touched, and they fall back once it has freed its blocks.
//!
//! | When | Resident, with metadata, is at most |
//! |---|---|
//! | at any time | `IDLE`, and `FACTOR` times the most that live blocks have been `charged` at once |
//! | all is freed | `IDLE`, however much was in use |
//! | and trimmed | `TRIMMED` |

use std::vec::Vec;

use super::calls::{self, Process};
use super::kernel::{Kernel, Quirks};
use crate::heap::class::BIG_SLOT;
use crate::heap::crypto::Random;
use crate::heap::{Cache, Expected, Request};
use crate::settings::Options;
use crate::sys::pages::page_size;

const FACTOR: usize = 2;
/// Candidates, queues, and the pages that are kept for a program that frees and allocates by turns.
/// One that repeated a phase for long would earn more of those: see `Allowance`.
const IDLE: usize = 24 << 20;
/// What is left is metadata, which is never given back.
const TRIMMED: usize = 6 << 20;

struct Block {
    start: usize,
    size: usize,
    /// The program has written this many bytes from the start.
    touched: usize,
}

impl Block {
    /// What it may cost: a small slot whole, or else the pages touched and those at its two ends.
    fn charged(&self) -> usize {
        match self.size < BIG_SLOT {
            true => self.size + 32,
            false => self.touched + 3 * page_size(),
        }
    }
}

struct Program<'a> {
    process: &'a Process,
    cache: &'static mut Cache,
    random: Random,
    live: Vec<Block>,
    charged: usize,
    most_charged: usize,
}

impl Program<'_> {
    fn adopt(&mut self, start: usize, size: usize, touched: usize) {
        // SAFETY: the block is live, and at least that long.
        unsafe { (start as *mut u8).write_bytes(1, touched) };
        let block = Block {
            start,
            size,
            touched,
        };
        self.charged += block.charged();
        self.most_charged = self.most_charged.max(self.charged);
        self.live.push(block);
    }

    fn disown(&mut self) -> Option<Block> {
        let index = self.random.below_wide(self.live.len());
        let block = (index < self.live.len()).then(|| self.live.swap_remove(index))?;
        self.charged -= block.charged();
        Some(block)
    }

    fn free(&mut self) -> Option<()> {
        let start = self.disown()?.start;
        // SAFETY: the block is given up.
        unsafe {
            self.process
                .runtime
                .free(self.cache, start, Expected::MALLOC)
        };
        Some(())
    }

    /// One habit: many calls of one kind, on blocks of like size that are used alike.
    fn run_a_phase(&mut self) {
        let (scale, runtime) = (16 << self.random.below(20), &*self.process.runtime);
        let used = [0, 100, 20_000, usize::MAX][self.random.below(4)];
        let (kind, zeroed) = (self.random.below(5), self.random.below(2) == 0);
        let count = ((24 << 20) / (scale.min(used) + 4096))
            .min((1 << 30) / scale)
            .min(1500);
        for _ in 0..count {
            let size = scale + self.random.below_wide(scale);
            let request = Request::new(size);
            if kind <= 1 {
                self.free();
            }
            if kind == 2
                && let Some(old) = self.disown()
            {
                // SAFETY: the block is given up.
                let new = unsafe {
                    calls::resize(runtime, self.cache, old.start, Expected::MALLOC, request)
                };
                self.adopt(new.unwrap().addr().get(), size, old.touched.min(size));
            } else if kind > 0 {
                let new = runtime.allocate(self.cache, request.zeroed_if(zeroed));
                self.adopt(new.unwrap().addr().get(), size, used.min(size));
            }
        }
    }
}

#[needs::test(native)]
fn resident_memory_follows_the_pages_touched_and_falls_back() {
    let settings = ["", "preset=fast", "guard_markers=off"];
    for (seed, options) in (0..6).zip(settings.into_iter().cycle()) {
        let kernel = Kernel::stand_in(Quirks::default());
        let process =
            Process::start(&Options::new().parse(options.as_bytes()).unwrap(), seed).unwrap();
        let heap = &process.runtime.heap;
        let mut program = Program {
            process: &process,
            cache: heap.take_cache().unwrap(),
            random: Random::new([!seed; 32]),
            live: Vec::new(),
            charged: 0,
            most_charged: 0,
        };
        let check = |when: &str, bound: usize| {
            let resident = kernel.resident_bytes();
            assert!(
                resident <= bound,
                "seed {seed}, {when}: {resident} bytes, against {bound}"
            );
            resident
        };
        for _ in 0..12 {
            program.run_a_phase();
            let resident = check("in use", IDLE + FACTOR * program.most_charged);
            let touched = program.live.iter().map(|block| block.touched).sum();
            assert!(resident >= touched, "the count misses pages");
        }
        while program.free().is_some() {}
        check("freed", IDLE);
        heap.trim(program.cache);
        check("trimmed", TRIMMED);
        assert!(program.cache.local.faults.is_empty());
    }
}
