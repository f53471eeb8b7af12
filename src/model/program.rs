//! A correct program that checks all it is given.

use core::ptr::NonNull;
use std::collections::BTreeMap;
use std::vec::Vec;

use super::block::Owned;
use super::bugs::Damage;
use super::calls;
use super::kernel::{Kernel, Refusal};
use super::script::Step;
use crate::diagnose::Fault;
use crate::heap::class::ALIGN;
use crate::heap::slot::Family;
use crate::heap::space::GRANULE;
use crate::heap::{Cache, Expected, Heap, Owner, Request};
use crate::process::runtime::Runtime;
use crate::settings::{Quarantine, Wipe};
use crate::sys::pages::is_readable;

const THREADS: usize = 3;
/// A request may fail from this size up, whatever the kernel.
const UNREASONABLE: usize = 1 << 40;
/// A script's blocks and the bytes that it writes are rationed, to keep it quick.
const RATION: usize = 48 << 20;
const COST_OF_A_BLOCK: usize = 2048;

pub(super) struct Program<'a> {
    runtime: &'a Runtime,
    pub heap: &'a Heap,
    pub kernel: &'a Kernel,
    /// The first is that of the running thread.
    caches: Vec<&'static mut Cache>,
    pub live: Vec<Owned>,
    /// The end of each live block, by its start.
    pub ends: BTreeMap<usize, usize>,
    /// Oldest first. It never moves, so that a sweep which runs in steps cannot miss it.
    pub freed: Vec<Owned>,
    /// The start of the block freed last, unless its wait has been cut short.
    waiting: Option<usize>,
    /// The partition that has used each granule, if one has.
    partitions: BTreeMap<usize, u32>,
    pub damage: Damage,
    pub has_forked: bool,
    ration: usize,
}

impl<'a> Program<'a> {
    pub fn start(runtime: &'a Runtime, kernel: &'a Kernel) -> Option<Self> {
        let heap = &runtime.heap;
        Some(Self {
            runtime,
            heap,
            kernel,
            caches: (0..THREADS)
                .map(|_| heap.take_cache())
                .collect::<Option<_>>()?,
            live: Vec::new(),
            ends: BTreeMap::new(),
            freed: Vec::with_capacity(2 * RATION / COST_OF_A_BLOCK),
            waiting: None,
            partitions: BTreeMap::new(),
            damage: Damage::default(),
            has_forked: false,
            ration: RATION,
        })
    }

    pub fn take(&mut self, step: Step) {
        match step {
            Step::Allocate {
                request,
                family,
                count,
                dense,
            } => {
                (0..count).for_each(|_| self.allocate(request, family, dense));
            }
            Step::Free {
                which,
                count,
                stride,
            } => {
                for turn in 0..count.min(self.live.len()) {
                    self.free(self.pick(which + turn * stride).unwrap());
                }
            }
            Step::Churn { which, count } => self.churn(which, count),
            Step::Resize { which, size } => self.resize(which, |_| size),
            Step::Nudge { which, by } => self.resize(which, |size| size.saturating_add_signed(by)),
            Step::Protect { which } => {
                if let Some(index) = self.pick(which) {
                    self.live[index].set_protected(true);
                }
            }
            Step::SwitchThread => self.caches.rotate_left(1),
            Step::ReplaceThread => self.while_idle(1, |_, _| ()),
            Step::Fork => {
                self.has_forked = true;
                self.heap.reseed(self.heap.draw_seed());
                self.heap.redraw(self.caches[0]);
            }
            Step::Trim => {
                self.heap.trim(self.caches[0]);
                self.judge_call();
            }
            Step::Sweep { forgets } => self.sweep(forgets),
            Step::KeepPages => self.heap.keep_pages(),
            Step::CheckHeap => self.check_heap(),
            Step::Audit => self.audit(),
            Step::Commit { bug, which, detail } => self.commit(bug, which, detail),
            Step::Refuse(refusal) => self.kernel.plan(refusal),
        }
    }

    /// Frees everything, after which the heap must be able to give everything back.
    pub fn finish(mut self) {
        self.kernel.plan(Refusal::default());
        self.check_heap();
        while let Some(index) = self.pick(0) {
            self.free(index);
        }
        self.audit();
        let is_kept = !self.partitions.is_empty() || self.heap.options.sweep;
        if !is_kept && self.damage.is_none() && !self.kernel.has_refused() {
            assert_eq!(
                self.runtime.stats().mapped_bytes,
                0,
                "address space was lost"
            );
        }
    }

    /// The index of a live block, counting from the newest.
    pub fn pick(&self, which: usize) -> Option<usize> {
        let count = self.live.len();
        Some(count.checked_sub(1)? - which % count)
    }

    fn afford(&mut self, size: usize, dense: bool) -> bool {
        let written = size.min(if dense { 4 << 20 } else { 64 << 10 });
        let left = self.ration.checked_sub(COST_OF_A_BLOCK + written);
        left.map(|left| self.ration = left).is_some()
    }

    fn allocate(&mut self, request: Request, family: Family, dense: bool) {
        if !self.afford(request.size, dense) {
            return;
        }
        let request = request.family(family);
        let served = self.runtime.allocate(self.caches[0], request);
        self.judge_call();
        let Some(start) = self.expect_served(served, request) else {
            return;
        };
        let block = Owned {
            start,
            request,
            family,
            dense,
            filler: ((self.live.len() + self.freed.len()) % 255) as u8 + 1,
            resized: false,
            protected: false,
            wiped: self.is_wiped(start),
        };
        assert_ne!(Some(start), self.waiting(), "{block:x?} did not wait");
        self.assert_undamaged(&block);
        if request.zeroed || block.wiped {
            assert!(
                block.holds(0, start, request.size),
                "{block:x?} is not zero"
            );
        }
        self.adopt(block);
    }

    fn is_wiped(&self, start: usize) -> bool {
        match (self.heap.options.wipe, self.heap.owner(start)) {
            (Wipe::Small, Owner::Slot(slot)) => !slot.bag().key.class.is_big(),
            (wipe, _) => wipe == Wipe::All,
        }
    }

    fn expect_served(&mut self, served: Option<NonNull<u8>>, request: Request) -> Option<usize> {
        // At a limit, success comes before the wait.
        self.waiting.take_if(|_| served.is_none());
        let excused = request.size >= UNREASONABLE || self.kernel.has_refused();
        assert!(served.is_some() || excused, "{request:?} failed");
        served.map(|block| block.as_ptr() as usize)
    }

    /// The start of the block freed last, which has had no other free to wait for.
    pub fn waiting(&self) -> Option<usize> {
        let waits = self.heap.options.quarantine != Quarantine::Off && !self.kernel.has_refused();
        self.waiting.filter(|_| waits)
    }

    /// Checks where a new block lies, and fills it.
    fn adopt(&mut self, block: Owned) {
        let (start, end) = (block.start, block.end().max(block.start + 1));
        let align = match (block.request.align(), self.heap.owner(start)) {
            (ALIGN, Owner::Large(_)) if self.heap.options.sample != 0 => {
                self.heap.options.guard_align.into()
            }
            (align, _) => align,
        };
        assert!(start.is_multiple_of(align), "{block:x?} is misaligned");
        let before = self.ends.range(..end).next_back();
        assert!(
            before.is_none_or(|(_, &end)| end <= start),
            "{block:x?} overlaps {before:x?}"
        );
        let (word, found) = self.heap.look_up(end - 1).unwrap();
        assert!(word.is_in_use() && (found.start, found.size) == (start, block.size()));

        let is_reused = |old: &&Owned| old.start == start;
        if self.heap.options.sweep {
            let old = self.freed.iter().find(is_reused);
            assert!(
                old.is_none(),
                "{block:x?} reuses {old:x?}, which is still pointed to"
            );
        }

        let partition = block.request.partition;
        let earlier = match partition {
            0 => self.partitions.get(&(start / GRANULE)).copied(),
            _ => self.partitions.insert(start / GRANULE, partition),
        };
        assert!(
            earlier.is_none_or(|earlier| earlier == partition),
            "{block:x?} changed partition"
        );
        if !block.wiped {
            self.damage.forget_if_just_behind(&block);
        }
        block.fill();
        self.ends.insert(start, end);
        self.live.push(block);
    }

    fn disown(&mut self, index: usize) -> Owned {
        let mut block = self.live.swap_remove(index);
        self.ends.remove(&block.start);
        block.assert_unchanged();
        block
    }

    pub fn free(&mut self, index: usize) {
        let block = self.disown(index);
        self.note_freed(block);
        let faults = self.call_free(block.start, block.expected());
        self.damage.account_for(faults);
        self.assert_edges_were_checked(&block);
        // A slot's mark may have taken the place of one word, but not of two.
        let must_be_gone = block.wiped && !self.kernel.may_have_kept_contents();
        if must_be_gone && block.size() >= 16 && is_readable(block.start) {
            assert!(
                !block.holds(block.filler, block.start, 16),
                "{block:x?} was not erased"
            );
        }
    }

    fn note_freed(&mut self, block: Owned) {
        self.freed.push(block);
        self.waiting = Some(block.start);
    }

    fn sweep(&mut self, forgets: bool) {
        if forgets {
            self.freed.iter_mut().for_each(|block| block.start = 0);
            core::hint::black_box(&self.freed);
            self.freed.clear();
        }
        if let Some(sweeper) = self.runtime.sweeper {
            sweeper.sweep_all(self.heap, self.caches[0], 0);
            self.judge_call();
        }
    }

    fn churn(&mut self, which: usize, count: usize) {
        for turn in 0..count {
            let Some(index) = self.pick(if turn == 0 { which } else { 0 }) else {
                return;
            };
            let Owned {
                request,
                family,
                dense,
                ..
            } = self.live[index];
            let before = self.live.len();
            self.free(index);
            self.allocate(request, family, dense);
            if self.live.len() < before {
                return;
            }
        }
    }

    fn resize(&mut self, which: usize, new_size: impl Fn(usize) -> usize) {
        let Some(index) = self.pick(which) else {
            return;
        };
        let size = new_size(self.live[index].size());
        if !self.afford(size.max(self.live[index].size()), true) {
            return;
        }
        let old = self.disown(index);
        let request = Request::new(size).aligned(old.request.align());
        let (served, faults) = self.call_resize(old.start, old.expected(), request);
        self.damage.account_for(faults);
        self.assert_edges_were_checked(&old);
        let Some(start) = self.expect_served(served, request) else {
            assert!(
                old.holds(old.filler, old.start, old.size()),
                "{old:x?} changed"
            );
            return self.adopt(old);
        };
        assert!(
            old.holds(old.filler, start, size),
            "{old:x?} was not kept in {size}"
        );
        let mut new = Owned {
            start,
            family: Family::Malloc,
            resized: true,
            wiped: self.is_wiped(start),
            ..old
        };
        new.request.size = size;
        if start != old.start {
            self.assert_undamaged(&new);
            self.note_freed(old);
        }
        self.adopt(new);
    }

    pub fn call_free(&mut self, address: usize, expected: Expected) -> Vec<Fault> {
        // SAFETY: a live block is given up, unless it is not as expected.
        unsafe { self.runtime.free(self.caches[0], address, expected) };
        calls::take(&mut self.caches[0].local.faults)
    }

    pub fn call_resize(
        &mut self,
        address: usize,
        expected: Expected,
        request: Request,
    ) -> (Option<NonNull<u8>>, Vec<Fault>) {
        // SAFETY: as in `call_free`.
        let served =
            unsafe { calls::resize(self.runtime, self.caches[0], address, expected, request) };
        (served, calls::take(&mut self.caches[0].local.faults))
    }

    fn judge_call(&mut self) {
        self.damage
            .account_for(calls::take(&mut self.caches[0].local.faults));
    }

    /// Ends the last `threads`, runs `work` on the first, and starts as many again.
    fn while_idle<T>(&mut self, threads: usize, work: impl FnOnce(&Heap, &mut Cache) -> T) -> T {
        for cache in self.caches.split_off(THREADS - threads) {
            self.damage
                .account_for(calls::take(&mut self.heap.retire_cache(cache)));
        }
        let outcome = work(self.heap, self.caches[0]);
        self.judge_call();
        self.caches
            .extend((0..threads).map(|_| self.heap.take_cache().unwrap()));
        outcome
    }

    fn audit(&mut self) {
        let (vacant_bytes, busy_bytes) = self.while_idle(THREADS - 1, Heap::audit);
        // The audit has ended every wait.
        self.waiting = None;
        assert!(
            busy_bytes == 0 || !self.damage.is_none(),
            "slots were left busy"
        );
        let stats = self.runtime.stats();
        let is_all_known = vacant_bytes <= stats.held_bytes;
        assert!(is_all_known || self.kernel.has_refused(), "slots were lost");
        let bytes = self.live.iter().map(Owned::size).sum();
        assert_eq!(
            (stats.live_blocks, stats.live_bytes),
            (self.live.len(), bytes)
        );
    }
}
