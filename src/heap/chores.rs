//! The work that calls earn, besides their own. It comes once a call is over, when the stack is shallow.

#![allow(unsafe_code)]

use core::mem;
use core::sync::atomic::Ordering::Relaxed;

use super::Heap;
use super::bins::{Bins, STRIPES, Urge};
use super::cache::Cache;
use super::class::{CLASS_COUNT, SizeClass};
use super::inspect::{self, Walk};
use super::slot::Depth;

/// The heap's clock ticks once in this many calls.
const CALLS_IN_A_TICK: usize = 1024;
/// One step of the patrol checks this many small slots, or as much memory in larger ones.
const PATROL_STEP: usize = 48;

#[derive(Default)]
pub(super) struct Chores {
    /// How many slots remain before the next whose neighbours are inspected.
    pub neighbours: usize,
    /// Calls since chores were last done, since the last patrol, and since the last tick.
    pub calls: usize,
    patrol: usize,
    clock: usize,
    /// A bit for each stripe that was seen to have more idle pages than are worth keeping.
    pub surplus_stripes: u8,
    /// The class whose freed list the patrol visited last.
    class: usize,
    /// The last slot that was handed in alone, and so has yet to be verified.
    pub freed_alone: usize,
    /// Each thread walks the whole heap for itself, so that no two need meet.
    pub walk: Walk,
}

impl Cache {
    #[inline(always)]
    pub fn do_chores(&mut self, heap: &Heap) {
        let chores = &mut self.local.chores;
        let (calls, interval) = (mem::take(&mut chores.calls), heap.options.patrol_interval);
        (chores.patrol, chores.clock) = (chores.patrol + calls, chores.clock + calls);
        if chores.clock >= CALLS_IN_A_TICK {
            chores.clock = 0;
            heap.shards.tick(heap, &mut self.local);
        }
        if self.local.chores.surplus_stripes != 0 {
            self.release_surplus(heap);
        }
        while interval > 0 && self.local.chores.patrol >= interval as usize {
            self.local.chores.patrol -= interval as usize;
            self.patrol(heap);
        }
    }

    #[inline(never)]
    fn release_surplus(&mut self, heap: &Heap) {
        let stripes = mem::take(&mut self.local.chores.surplus_stripes);
        for class in SizeClass::all().take(STRIPES) {
            if (stripes >> class.index()) & 1 != 0 && !heap.shared.keeps_pages.load(Relaxed) {
                Bins::lock(heap, class).release(&mut self.local, Urge::Surplus);
            }
        }
    }

    /// Inspects some of what this thread freed last, and then a little more of the whole heap.
    #[inline(never)]
    fn patrol(&mut self, heap: &Heap) {
        let local = &mut self.local;
        let mut next = (1..=CLASS_COUNT).map(|step| SizeClass::numbered(local.chores.class + step));
        if let Some(class) = next.find(|class| !self.freed[class.index()].is_empty()) {
            local.chores.class = class.index();
            // SAFETY: the list is that of the class, and only small classes have one.
            unsafe { inspect::verify_freed(heap, local, class, &self.freed[class.index()]) };
        }
        inspect::inspect_freed_alone(heap, local, Depth::Whole);
        (local.chores.walk).advance(heap, &mut local.faults, PATROL_STEP, Depth::Whole);
    }
}
