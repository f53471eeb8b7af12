//! `sweep`: a freed block stays empty until a scan of the program's memory finds no pointer into
//! it. After MineSweeper (Erdős, Ainsworth and Jones, ASPLOS 2022).
//!
//! A *round* takes what has been held so far, keeps whatever any word of memory points into, and
//! gives the rest back to the heap. Freed blocks are zero, so they hold nothing back themselves.
//! The program's own calls do the work, a step each.

#![allow(unsafe_code)]

mod give_back;
mod marks;
mod scan;

use core::mem;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use self::give_back::GiveBack;
use self::marks::Marks;
use self::scan::Scan;
use crate::diagnose::{Entry, Stats, log};
use crate::heap::slot::Vacant;
use crate::heap::space::{Arena, Stack};
use crate::heap::{Cache, Gate, Heap, Large, Rules};
use crate::scan::Scanner;
use crate::sys::pages::{self, Span};
use crate::sys::{Errno, Lock, RawLock};

/// No round starts for less than this.
const LEAST_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Resting,
    Scanning,
    GivingBack,
    /// The scan failed, and the same round starts again when the next would.
    Stalled,
}

struct Round {
    phase: Phase,
    marks: Marks,
    scanner: Scanner,
    /// The held blocks to which its scan has found a pointer.
    found: usize,
    give_back: GiveBack,
    has_complained: bool,
}

impl Round {
    fn scan<'a>(&'a mut self, heap: &'a Heap) -> (Scan<'a>, &'a mut Scanner) {
        let (marks, found) = (self.marks, &mut self.found);
        (Scan { heap, marks, found }, &mut self.scanner)
    }
}

pub(crate) struct Sweeper {
    round: Lock<Round>,
    /// Those of the round. A block is held under this lock, so that it joins no scan that has begun.
    marks: Lock<Marks>,
    is_under_way: AtomicBool,
    /// Whether what is due can still be held back. It changes under the lock of `marks`.
    is_scanning: AtomicBool,
    /// The weight of what was freed since the last round began, and what starts the next.
    new_weight: AtomicUsize,
    threshold: AtomicUsize,
    held_bytes: AtomicUsize,
    held_back: AtomicUsize,
    rounds: AtomicUsize,
}

impl Gate for Sweeper {
    fn hold_slots(&self, heap: &Heap, freed: &mut Stack<Vacant>) {
        let size = freed.first().map_or(0, |it| it.slot(heap.map).span().len);
        self.new_weight.fetch_add(freed.len() * size, Relaxed);
        self.held_bytes.fetch_add(freed.len() * size, Relaxed);
        let mut marks = self.marks.lock();
        for slot in freed.drain().map(|slot| slot.slot(heap.map)) {
            let mark = marks.of_slot(slot);
            marks.admit(mark, slot.span());
        }
    }

    fn hold_large(&self, record: &'static Large, extent: Span) {
        let size = record.block().size;
        // Its pages are gone, so it costs only its record and its address space.
        self.new_weight.fetch_add(4096 + size / 64, Relaxed);
        self.held_bytes.fetch_add(size, Relaxed);
        self.marks.lock().admit(&record.mark, extent);
    }
}

impl Sweeper {
    pub fn new(arena: &'static Arena, rules: &mut Rules) -> Option<&'static Self> {
        let marks = Marks::new(rules);
        let round = Round {
            phase: Phase::Resting,
            marks,
            scanner: Scanner::new(arena)?,
            found: 0,
            give_back: GiveBack::new(arena)?,
            has_complained: false,
        };
        let sweeper = arena.keep(Self {
            round: Lock::new(round),
            marks: Lock::new(marks),
            is_under_way: AtomicBool::new(false),
            is_scanning: AtomicBool::new(false),
            new_weight: AtomicUsize::new(0),
            threshold: AtomicUsize::new(LEAST_BYTES),
            held_bytes: AtomicUsize::new(0),
            held_back: AtomicUsize::new(0),
            rounds: AtomicUsize::new(0),
        });
        Some(sweeper?)
    }

    pub fn locks(&self) -> [&RawLock; 2] {
        [self.round.raw(), self.marks.raw()]
    }

    pub fn count(&self, stats: &mut Stats) {
        stats.sweeps = self.rounds.load(Relaxed);
        stats.held_bytes = self.held_bytes.load(Relaxed);
        stats.held_back_blocks = self.held_back.load(Relaxed);
    }

    /// A forked child must not keep its parent's files, and may soon be unable to open its own.
    pub fn start_afresh(&self) {
        _ = self.round.lock().scanner.check_files();
    }

    /// Comes before the heap is destroyed.
    pub fn stop(&self) {
        self.round.lock().scanner.close_files();
    }

    /// Reads a block that `realloc` has just moved, perhaps to where the scan has been already.
    ///
    /// # Safety
    /// The block is live, and the caller's.
    #[inline(never)]
    pub unsafe fn follow(&self, heap: &Heap, block: Span) {
        if !self.is_scanning.load(Relaxed) {
            return;
        }
        if block.len < heap.page {
            let marks = self.marks.lock();
            if self.is_scanning.load(Relaxed) {
                let first =
                    core::ptr::with_exposed_provenance::<usize>(block.start.next_multiple_of(8));
                let len = Span::between(first as usize, block.end()).len / 8;
                // SAFETY: the words lie in the block, which is too short for the program to protect.
                marks.note(heap, unsafe { core::slice::from_raw_parts(first, len) });
            }
        } else {
            let mut round = self.round.lock();
            if round.phase == Phase::Scanning {
                let (mut scan, scanner) = round.scan(heap);
                // Counting this would put off the next round.
                let cost = scanner.cost;
                // The scan's next step meets any error too.
                _ = (scanner.check_files()).and_then(|()| scanner.read(block, &mut scan));
                scanner.cost = cost;
            }
        }
    }

    /// Does a step of a round, if one is due.
    #[inline]
    pub fn work(&self, heap: &Heap, cache: &mut Cache) {
        if !self.is_due() {
            return;
        }
        // Threads that free faster than one can sweep take turns, or memory would know no bound.
        let is_behind = self.new_weight.load(Relaxed) >= 2 * self.threshold.load(Relaxed);
        let round = match is_behind {
            true => Some(self.round.lock()),
            false => self.round.try_lock(),
        };
        if let Some(mut round) = round.filter(|_| self.is_due()) {
            self.step(heap, cache, &mut round);
        }
    }

    #[inline]
    fn is_due(&self) -> bool {
        self.new_weight.load(Relaxed) >= self.threshold.load(Relaxed)
            || self.is_under_way.load(Relaxed)
    }

    /// Sweeps all that has been freed, now. False if even an empty heap would not leave `needed`
    /// bytes, so that an absurd request costs no scan.
    #[cold]
    pub fn sweep_all(&self, heap: &Heap, cache: &mut Cache, needed: usize) -> bool {
        if !pages::would_grant(needed.saturating_sub(heap.mapped_bytes())) {
            return false;
        }
        cache.empty_lists(heap);
        let mut round = self.round.lock();
        // A round that has begun leaves out what was freed since.
        for _ in 0..1 + usize::from(round.phase != Phase::Resting) {
            if self.held_bytes.load(Relaxed) > 0 {
                self.step(heap, cache, &mut round);
            }
            while self.is_under_way.load(Relaxed) {
                self.step(heap, cache, &mut round);
            }
        }
        true
    }

    #[inline(never)]
    fn step(&self, heap: &Heap, cache: &mut Cache, round: &mut Round) {
        let outcome = match round.phase {
            Phase::Resting | Phase::Stalled => self.begin(heap, round),
            Phase::Scanning => self.scan(heap, round),
            Phase::GivingBack => Ok(self.give_back(heap, cache, round)),
        };
        round.phase = outcome.unwrap_or_else(|Errno(errno)| {
            if !mem::replace(&mut round.has_complained, true) {
                log::write(Entry::Warning(format_args!(
                    "sweep: memory cannot be scanned (errno {errno}), \
                    so freed blocks are not being reused"
                )));
            }
            Phase::Stalled
        });
        let is_under_way = matches!(round.phase, Phase::Scanning | Phase::GivingBack);
        self.is_under_way.store(is_under_way, Relaxed);
    }

    fn begin(&self, heap: &Heap, round: &mut Round) -> Result<Phase, Errno> {
        self.new_weight.store(0, Relaxed);
        if round.phase == Phase::Resting {
            let mut marks = self.marks.lock();
            *marks = marks.next();
            round.marks = *marks;
            self.is_scanning.store(true, Relaxed);
        }
        let (mut scan, scanner) = round.scan(heap);
        scan.begin(scanner)?;
        Ok(Phase::Scanning)
    }

    fn scan(&self, heap: &Heap, round: &mut Round) -> Result<Phase, Errno> {
        let (mut scan, scanner) = round.scan(heap);
        if !scan.step(scanner)? {
            return Ok(Phase::Scanning);
        }
        let _no_block_is_being_followed = self.marks.lock();
        self.is_scanning.store(false, Relaxed);
        Ok(Phase::GivingBack)
    }

    fn give_back(&self, heap: &Heap, cache: &mut Cache, round: &mut Round) -> Phase {
        let (bytes, is_done) = round.give_back.step(heap, cache, round.marks);
        self.held_bytes.fetch_sub(bytes, Relaxed);
        if !is_done {
            return Phase::GivingBack;
        }
        self.held_back.store(round.found, Relaxed);
        self.rounds.fetch_add(1, Relaxed);
        let share = heap.options.sweep_share.of(round.scanner.cost);
        self.threshold.store(share.max(LEAST_BYTES), Relaxed);
        Phase::Resting
    }
}
