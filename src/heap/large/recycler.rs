//! Pages of freed large blocks, kept for the next ones, since moving a page costs far less than
//! faulting in a new one. A *run* of them waits, erased, at a secret address.
//!
//! A program that has asked to keep its pages wants no page fault at all. Then blocks open a few
//! set lengths, and a run is never dropped.

use core::hash::{Hash, Hasher};
use core::sync::atomic::Ordering::Relaxed;

use super::Purpose;
use super::record::Held;
use crate::heap::cache::Local;
use crate::heap::class::CANARY_LEN;
use crate::heap::ledger::Allowance;
use crate::heap::slot::{State, bytes};
use crate::heap::space::Stack;
use crate::heap::{Heap, Request};
use crate::settings::Wipe;
use crate::sys::pages::{self, Access, Advice, Span, round_down, round_up};

/// As in glibc, longer blocks always go back to the kernel.
const LONGEST_RUN: usize = 33 << 20;
const MOST_RUNS: usize = 16;
/// Each run is a mapping, so even a program that keeps its pages has a limit.
const MOST_KEPT_RUNS: usize = 1024;

#[derive(Default)]
pub(in crate::heap) struct Recycler {
    /// Oldest first.
    runs: Stack<Run>,
    allowance: Allowance<{ 64 << 20 }>,
}

impl Hash for Recycler {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (&*self.runs, &self.allowance).hash(hasher);
    }
}

#[derive(Clone, Copy, Hash)]
struct Run {
    span: Span,
    /// Whether its block came from `calloc`. Other runs would make a sparse table resident.
    was_zeroed: bool,
}

impl Recycler {
    fn bytes(&self) -> usize {
        self.runs.iter().map(|run| run.span.len).sum()
    }

    fn remove(&mut self, index: usize) -> Option<Span> {
        let span = self.runs.get(index)?.span;
        self.runs.copy_within(index + 1.., index);
        self.runs.pop().map(|_| span)
    }

    /// Unmaps the oldest run, and returns its length.
    fn evict(&mut self) -> Option<usize> {
        let span = self.remove(0)?;
        // SAFETY: a run belongs to the recycler alone.
        unsafe { pages::unmap(span) };
        Some(span.len)
    }
}

impl Heap {
    fn recycler(&self) -> impl core::ops::DerefMut<Target = Recycler> {
        self.shared.large.recycler.lock(&self.seams)
    }

    /// The length to open for a block of `size` while pages are kept, and otherwise zero. It has
    /// eight steps to a doubling, and suits any place of the block in its first page.
    pub(super) fn kept_len(&self, size: usize) -> usize {
        let len = round_up(size + CANARY_LEN, self.page) + self.page;
        usize::from(self.shared.keeps_pages.load(Relaxed)) * round_up(len, (1 << len.ilog2()) / 8)
    }

    /// Takes over the open pages of `held`, if they are worth keeping.
    ///
    /// # Safety
    /// Its block has been given up.
    #[inline(never)]
    pub(super) unsafe fn recycle(&self, held: &Held) -> bool {
        let (extent, keeps_all) = (&held.extent, self.shared.keeps_pages.load(Relaxed));
        let (span, was_zeroed) = (extent.open, extent.is_zeroed);
        let is_fit = extent.is_apart
            && extent.is_open
            && !extent.is_snug
            && held.word.state() != State::Damaged;
        if !is_fit || (span.len > LONGEST_RUN && !keeps_all) {
            return false;
        }
        let mut recycler = self.recycler();
        if span.len > recycler.allowance.bytes() && !keeps_all {
            recycler.allowance.note_given_up(span.len);
            return false;
        }
        drop(recycler);
        // SAFETY: the pages are the caller's, and are accessible once they are restored.
        unsafe {
            if pages::restore(span).is_err() || (!keeps_all && pages::is_locked(span, self.page)) {
                return false;
            }
            if keeps_all {
                // A move splits huge pages, and the kernel would stall the program to join them again.
                let _ = pages::advise(span, Advice::NoHugePages);
            }
            self.erase_pages(span);
        }
        // SAFETY: as above.
        let Some(span) = (unsafe { self.park(span) }) else {
            return false;
        };
        let mut recycler = self.recycler();
        while recycler.runs.len() >= if keeps_all { MOST_KEPT_RUNS } else { MOST_RUNS }
            || (recycler.bytes() + span.len > recycler.allowance.bytes() && !keeps_all)
        {
            let Some(len) = recycler.evict() else {
                break;
            };
            recycler.allowance.note_given_up(len);
        }
        match recycler.runs.make_room(self.arena) {
            Some(room) => room.put(Run { span, was_zeroed }),
            // SAFETY: the run is ours.
            None => unsafe { pages::unmap(span) },
        }
        true
    }

    /// Moves the pages of `span` to a secret address, far from any block.
    ///
    /// # Safety
    /// They are the caller's. On `None` they are still where they were.
    unsafe fn park(&self, span: Span) -> Option<Span> {
        let place = pages::map(self.arena.guess(span.len), span.len, Access::None).ok()?;
        // SAFETY: both spans are ours.
        unsafe {
            let moved = pages::attach(span, place, Access::None);
            moved
                .inspect_err(|_| pages::unmap(place))
                .ok()
                .map(|()| place)
        }
    }

    /// Pages for `request`: the run that is nearest in length, if it is near enough.
    #[inline(never)]
    pub(super) fn take_recycled(&self, request: Request, purpose: Purpose) -> Option<Span> {
        if purpose == Purpose::Snug || !self.guards.mappings_are_plentiful() {
            return None;
        }
        let mut recycler = self.recycler();
        if let len @ 1.. = self.kept_len(request.size) {
            let index = recycler.runs.iter().rposition(|run| run.span.len == len)?;
            return recycler.remove(index);
        }
        // A run of quite another length is left for its own kind, or both would keep faulting.
        let suits = |(_, run): &(usize, &Run)| {
            let lengths = request.size / 2 + self.page..request.size / 2 * 3;
            (run.was_zeroed || !request.zeroed)
                && lengths.contains(&run.span.len.saturating_sub(2 * self.page))
        };
        let misfit = |(_, run): &(usize, &Run)| run.span.len.abs_diff(request.size);
        let best = recycler
            .runs
            .iter()
            .enumerate()
            .filter(suits)
            .min_by_key(misfit);
        let taken = best
            .map(|(index, _)| index)
            .and_then(|index| recycler.remove(index));
        let found = taken.map_or(0, |run| run.len);
        (recycler.allowance).note_needed(round_down(request.size.saturating_sub(found), self.page));
        taken
    }

    /// Moves `run` to the open pages of `held`, which have no access yet, and opens them.
    ///
    /// # Safety
    /// The run is the caller's, and is given up.
    #[inline(never)]
    pub(super) unsafe fn fill_from(
        &self,
        local: &mut Local,
        held: Option<Held>,
        mut run: Span,
        request: Request,
    ) -> Option<Held> {
        let open = held
            .as_ref()
            .map(|held| held.extent.open)
            .unwrap_or_default();
        // SAFETY: both spans are ours. Whichever pages are there in the end can be written.
        unsafe {
            let used = run.take(run.len.min(open.len)).unwrap_or_default();
            pages::unmap(run);
            let mut held = held?;
            let moved = pages::attach(used, open, Access::None).inspect_err(|_| pages::unmap(used));
            if moved.is_err() && pages::protect(open, Access::ReadWrite).is_err() {
                self.close_extent(local, &mut held);
                self.pool_extent(held);
                return None;
            }
            if self.options.wipe != Wipe::All {
                let block = held.record.block();
                let kept = if request.zeroed {
                    block.start
                } else {
                    block.end()
                };
                bytes::wipe_used_pages(Span::between(open.start, block.start));
                bytes::wipe_used_pages(Span::between(kept, open.end()));
            }
            Some(held)
        }
    }

    /// False if there were none.
    pub(in crate::heap) fn drop_recycled_pages(&self) -> bool {
        let mut recycler = self.recycler();
        core::iter::from_fn(|| recycler.evict()).count() > 0
    }
}
