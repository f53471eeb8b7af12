//! `sweep`: a freed block stays empty until a scan of the program's memory finds no pointer into
//! it. After MineSweeper (Erdős, Ainsworth and Jones, ASPLOS 2022).
//!
//! A *round* takes what has been held so far, marks whatever any word of memory points into, and
//! gives the unmarked back to the heap. Freed blocks are zero, so they hold nothing back themselves.
//! The program's own calls do the work, a step each.

#![allow(unsafe_code)]

mod marks;
mod scan;

use core::mem;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use self::marks::Marks;
use self::scan::Scan;
use crate::diagnose::{Entry, Stats, log};
use crate::heap::slot::Vacant;
use crate::heap::space::{Arena, Ring, Stack};
use crate::heap::{Cache, Gate, Heap, Large, Rules};
use crate::sys::{Errno, Lock, RawLock};

/// No round starts for less than this.
const LEAST_BYTES: usize = 1 << 20;
/// The most that one step gives back.
const SLOTS_IN_A_STEP: usize = 4096;
const BYTES_IN_A_STEP: usize = 1 << 20;
const LARGE_IN_A_STEP: usize = 64;

#[derive(Default)]
struct Held {
    slots: Ring<Vacant>,
    large: Ring<&'static Large>,
}

enum Phase {
    Resting,
    Scanning,
    GivingBack,
}

struct Round {
    phase: Phase,
    held: Held,
    marks: Marks,
    scan: Scan,
    /// Unmarked slots of one class, on their way back.
    batch: Stack<Vacant>,
    held_back: usize,
    has_complained: bool,
}

pub(crate) struct Sweeper {
    arena: &'static Arena,
    round: Lock<Round>,
    /// What waits for the next round.
    waiting: Lock<Held>,
    is_under_way: AtomicBool,
    /// The weight of what was freed since the last round began, and what starts the next.
    new_weight: AtomicUsize,
    threshold: AtomicUsize,
    held_bytes: AtomicUsize,
    held_back: AtomicUsize,
    rounds: AtomicUsize,
}

impl Gate for Sweeper {
    fn hold_slots(&self, freed: &mut Stack<Vacant>) {
        let bytes = freed
            .first()
            .map_or(0, |slot| freed.len() * slot.slot().span().len);
        self.new_weight.fetch_add(bytes, Relaxed);
        self.held_bytes.fetch_add(bytes, Relaxed);
        // With no memory to list them in, they are held for good.
        let _ = self.waiting.lock().slots.extend(freed.drain(), self.arena);
    }

    fn hold_large(&self, record: &'static Large) {
        // Its pages are gone, so it costs only its record and its address space.
        self.new_weight
            .fetch_add(4096 + record.block().size / 64, Relaxed);
        self.held_bytes.fetch_add(record.block().size, Relaxed);
        let _ = self.waiting.lock().large.push_back(record, self.arena);
    }
}

impl Sweeper {
    pub fn new(arena: &'static Arena, rules: &mut Rules) -> Option<&'static Self> {
        let mut round = Round {
            phase: Phase::Resting,
            held: Held::default(),
            marks: Marks::new(rules),
            scan: Scan::new(arena)?,
            batch: Stack::default(),
            held_back: 0,
            has_complained: false,
        };
        round.batch.grow_to(64, arena)?;
        let sweeper = arena.keep(Self {
            arena,
            round: Lock::new(round),
            waiting: Lock::default(),
            is_under_way: AtomicBool::new(false),
            new_weight: AtomicUsize::new(0),
            threshold: AtomicUsize::new(LEAST_BYTES),
            held_bytes: AtomicUsize::new(0),
            held_back: AtomicUsize::new(0),
            rounds: AtomicUsize::new(0),
        });
        Some(sweeper?)
    }

    pub fn locks(&self) -> [&RawLock; 2] {
        [self.round.raw(), self.waiting.raw()]
    }

    pub fn count(&self, stats: &mut Stats) {
        stats.sweeps = self.rounds.load(Relaxed);
        stats.held_bytes = self.held_bytes.load(Relaxed);
        stats.held_back_blocks = self.held_back.load(Relaxed);
    }

    /// Does a step of a round, if one is due.
    #[inline]
    pub fn work(&self, heap: &Heap, cache: &mut Cache) {
        let (weight, threshold) = (self.new_weight.load(Relaxed), self.threshold.load(Relaxed));
        if weight >= threshold || self.is_under_way.load(Relaxed) {
            // Threads that free faster than one can sweep take turns, or memory would know no bound.
            let is_behind = weight >= 2 * threshold;
            if let Some(mut round) = self
                .round
                .try_lock()
                .or_else(|| is_behind.then(|| self.round.lock()))
                && (self.is_under_way.load(Relaxed) || self.new_weight.load(Relaxed) >= threshold)
            {
                self.step(heap, cache, &mut round);
            }
        }
    }

    /// Sweeps all that has been freed, now. False if nothing came of it.
    #[cold]
    pub fn sweep_all(&self, heap: &Heap, cache: &mut Cache) -> bool {
        heap.empty_lists(cache);
        let (mut round, before) = (self.round.lock(), self.held_bytes.load(Relaxed));
        for _ in 0..1 + usize::from(self.is_under_way.load(Relaxed)) {
            self.step(heap, cache, &mut round);
            while self.is_under_way.load(Relaxed) {
                self.step(heap, cache, &mut round);
            }
        }
        self.held_bytes.load(Relaxed) != before
    }

    #[inline(never)]
    fn step(&self, heap: &Heap, cache: &mut Cache, round: &mut Round) {
        let outcome = match round.phase {
            Phase::Resting => self.begin(heap, round),
            Phase::Scanning => round
                .scan
                .step(heap, &round.marks)
                .map(|is_done| match is_done {
                    true => Phase::GivingBack,
                    false => Phase::Scanning,
                }),
            Phase::GivingBack => Ok(self.give_back(heap, cache, round)),
        };
        round.phase = outcome.unwrap_or_else(|Errno(errno)| {
            if !mem::replace(&mut round.has_complained, true) {
                log::write(Entry::Warning(format_args!("sweep: memory cannot be scanned (errno {errno}), so freed blocks are not being reused")));
            }
            Phase::Resting
        });
        self.is_under_way
            .store(!matches!(round.phase, Phase::Resting), Relaxed);
    }

    fn begin(&self, heap: &Heap, round: &mut Round) -> Result<Phase, Errno> {
        self.new_weight.store(0, Relaxed);
        // A round that failed has left its blocks here, and they go first.
        if round.held.slots.len() + round.held.large.len() == 0 {
            mem::swap(&mut round.held, &mut self.waiting.lock());
        }
        round.held_back = 0;
        round.marks.begin_round();
        round
            .scan
            .begin(heap, &round.marks)
            .map(|()| Phase::Scanning)
    }

    fn give_back(&self, heap: &Heap, cache: &mut Cache, round: &mut Round) -> Phase {
        let Round {
            held,
            marks,
            batch,
            held_back,
            ..
        } = round;
        let mut bytes = 0;
        for _ in 0..SLOTS_IN_A_STEP {
            let Some(slot) = held.slots.pop_front() else {
                break;
            };
            if marks.has_slot(slot.slot()) {
                *held_back += 1;
                let _ = self.waiting.lock().slots.push_back(slot, self.arena);
                continue;
            }
            let class = slot.bag().key.class;
            if batch.room().is_none() || batch.first().is_some_and(|it| it.bag().key.class != class)
            {
                heap.readmit_slots(&mut cache.local, batch);
            }
            bytes += class.slot_size();
            if let Some(room) = batch.room() {
                room.put(slot);
            }
            if bytes >= BYTES_IN_A_STEP {
                break;
            }
        }
        heap.readmit_slots(&mut cache.local, batch);
        for record in held.large.take_front(LARGE_IN_A_STEP) {
            if marks.has_large(record) {
                *held_back += 1;
                let _ = self.waiting.lock().large.push_back(record, self.arena);
            } else {
                bytes += record.block().size;
                heap.readmit_large(&mut cache.local, record);
            }
        }
        self.held_bytes.fetch_sub(bytes, Relaxed);
        if held.slots.len() + held.large.len() > 0 {
            return Phase::GivingBack;
        }
        self.held_back.store(*held_back, Relaxed);
        self.rounds.fetch_add(1, Relaxed);
        let share = heap.options.sweep_share.of(round.scan.bytes_read());
        self.threshold.store(share.max(LEAST_BYTES), Relaxed);
        Phase::Resting
    }
}
