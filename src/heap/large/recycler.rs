//! Pages of freed blocks, kept for the next ones, since moving a page costs far less than faulting
//! in a new one. `free` moves them to a new extent and erases them there, ready for a block.

use core::hash::{Hash, Hasher};
use core::sync::atomic::Ordering::Relaxed;

use super::place::Plan;
use super::record::{Held, Large, Phase};
use super::{LargeBlocks, Purpose};
use crate::heap::allowance::Allowance;
use crate::heap::cache::Local;
use crate::heap::space::Stack;
use crate::heap::{Heap, Request};
use crate::sys::apart;
use crate::sys::pages::{Access, Span};

/// As in glibc, longer blocks always go back to the kernel.
const LONGEST: usize = 33 << 20;
const MOST_READY: usize = 32;

#[derive(Default)]
pub(super) struct Recycler {
    /// Oldest first.
    ready: Stack<&'static Large>,
    allowance: Allowance<{ 64 << 20 }>,
}

impl Hash for Recycler {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.ready.len(), &self.allowance).hash(hasher);
    }
}

impl Recycler {
    fn remove(&mut self, index: usize) -> Option<&'static Large> {
        self.ready
            .get_mut(index..)
            .filter(|rest| !rest.is_empty())?
            .rotate_left(1);
        self.ready.pop()
    }

    fn is_overfull(&self) -> bool {
        let bytes: usize = self.ready.iter().map(|it| it.mapped().len).sum();
        self.ready.len() > MOST_READY || bytes > self.allowance.bytes()
    }
}

impl LargeBlocks {
    /// Takes the pages of a freed block, if they are plain and worth keeping.
    ///
    /// # Safety
    /// The block has been given up.
    #[inline(never)]
    pub(super) unsafe fn recycle(
        &self,
        heap: &Heap,
        local: &mut Local,
        old: &mut Held,
    ) -> Option<()> {
        let (len, mut idle) = (old.extent.mapped.len, self.lock(heap));
        if len > idle.recycler.allowance.bytes() {
            idle.recycler.allowance.note_given_up(len);
            return None;
        }
        drop(idle);
        let request = Request::new(len).within(old.extent.partition);
        let mut plan = Plan::new(heap, local, request, Purpose::Growth);
        // One page more or fewer, by turns, so that the kernel looks at what it moves.
        plan.len = len ^ heap.page;
        (!plan.is_whole()).then_some(())?;
        let found = &mut None;
        self.find_extent(local, &plan, Access::None, found);
        // SAFETY: the caller's promise.
        apart(|| unsafe { self.make_ready(heap, old, found.take()?) })
    }

    /// # Safety
    /// The block of `old` has been given up, and `new` has none.
    unsafe fn make_ready(&self, heap: &Heap, old: &mut Held, mut new: Held) -> Option<()> {
        let (start, len) = (new.extent.mapped.start, old.extent.open.len);
        // SAFETY: both extents are held, and pages that have moved are plain.
        unsafe {
            if old.extent.move_to(&mut new.extent, heap).is_none() {
                self.abandon(heap, new);
                return None;
            }
            new.extent.erase(Span { start, len }, heap);
        }
        (new.phase, new.extent.forks) = (Phase::Ready, self.forks.load(Relaxed));
        let mut idle = self.lock(heap);
        match idle.recycler.ready.make_room(heap.arena) {
            Some(room) => room.put(new.publish(&heap.seams)),
            None => {
                drop(idle);
                self.abandon(heap, new);
            }
        }
        Some(())
    }

    /// Whether the pages of `held` are of a kind that `recycle` takes.
    pub(super) fn is_recyclable(held: &Held) -> bool {
        held.phase == Phase::Freed
            && held.extent.can_move()
            && (1..=LONGEST).contains(&held.extent.mapped.len)
    }

    /// Unmaps the oldest pages while there are too many, or `all`. False if there were none.
    #[inline(never)]
    pub(super) fn evict(&self, heap: &Heap, all: bool) -> bool {
        let next = || {
            let mut idle = Some(self.lock(heap)).filter(|it| all || it.recycler.is_overfull())?;
            let record = idle.recycler.remove(0)?;
            (idle.recycler.allowance).note_given_up(usize::from(!all) * record.mapped().len);
            idle.hold(heap, record, true)
        };
        let evicted = core::iter::from_fn(next).map(|held| self.abandon(heap, held));
        evicted.count() > 0
    }

    /// The ready extent that suits `plan` best, all accessible.
    #[inline(never)]
    pub(super) fn take_ready(&self, heap: &Heap, plan: &Plan) -> Option<Held> {
        (!plan.is_snug && !plan.is_pinned).then_some(())?;
        let (request, len, mut idle) = (plan.request, plan.len, self.lock(heap));
        // One of quite another length is left for its own kind, or both would keep faulting.
        let suits = |&(_, record): &(usize, &&Large)| {
            // SAFETY: the lock is held, and the record is ready.
            let extent = (record.phase() == Phase::Ready).then(|| unsafe { record.extent() });
            extent.is_some_and(|it| {
                (len / 2..len / 2 * 3).contains(&it.mapped.len)
                    && it.partition == request.partition
                    && it.mapped.start.is_multiple_of(request.align())
                    // Other pages would make a sparse table resident.
                    && (it.is_zeroed || !request.zeroed)
                    // A child must not take the address that its parent will.
                    && it.forks == self.forks.load(Relaxed)
            })
        };
        let misfit = |it: &Large| (it.mapped().len < len, it.mapped().len.abs_diff(len));
        let candidates = idle.recycler.ready.iter().enumerate().filter(suits);
        let best = candidates.min_by_key(|(_, it)| misfit(it)).map(|it| it.0);
        let record = best.and_then(|index| idle.recycler.remove(index));
        let found = record.map_or(0, |it| it.mapped().len);
        (idle.recycler.allowance).note_needed(len.saturating_sub(found));
        let mut held = idle.hold(heap, record?, true)?;
        drop(idle);
        let extent = &mut held.extent;
        // SAFETY: the extent is held. Valgrind has to be told that the new pages are accessible.
        if found < len
            && unsafe { extent.lengthen(len, Access::ReadWrite, heap.page) }
                .and_then(|()| unsafe { extent.uncover(extent.mapped) })
                .is_none()
        {
            self.abandon(heap, held);
            return None;
        }
        Some(held)
    }
}
