//! A correct program that checks all it is given.

use core::ptr::NonNull;
use std::collections::BTreeMap;
use std::vec::Vec;

use super::block::Owned;
use super::bugs::Damage;
use super::calls;
use super::kernel::{Kernel, Refusal, is_accessible};
use super::script::{Setup, Step};
use crate::cache::Cache;
use crate::diagnose::Fault;
use crate::heap::slot::Family;
use crate::heap::space::GRANULE;
use crate::heap::{Claim, Heap, Request};
use crate::settings::Quarantine;

const THREADS: usize = 3;
/// A request may fail from this size up, whatever the kernel.
const UNREASONABLE: usize = 1 << 40;
/// A script's blocks and the bytes that it writes are rationed, to keep it quick.
const RATION: usize = 48 << 20;
const COST_OF_A_BLOCK: usize = 2048;

pub(super) struct Program<'a> {
    pub heap: &'static Heap,
    pub kernel: &'a Kernel,
    /// The first is that of the running thread.
    caches: Vec<&'static mut Cache>,
    pub live: Vec<Owned>,
    /// The end of each live block, by its start.
    pub ends: BTreeMap<usize, usize>,
    /// Oldest first.
    pub freed: Vec<Owned>,
    /// The partition that has used each granule, if one has.
    partitions: BTreeMap<usize, u32>,
    pub damage: Damage,
    ration: usize,
}

impl<'a> Program<'a> {
    pub fn start(setup: &Setup, kernel: &'a Kernel) -> Option<Self> {
        let heap = Heap::create(&setup.options, [setup.seed; 32])?;
        Some(Self {
            heap,
            kernel,
            caches: (0..THREADS)
                .map(|_| heap.take_cache())
                .collect::<Option<_>>()?,
            live: Vec::new(),
            ends: BTreeMap::new(),
            freed: Vec::new(),
            partitions: BTreeMap::new(),
            damage: Damage::default(),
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
            Step::ReplaceThread => self.while_idle(1, |_, _| {}),
            Step::Fork => self
                .heap
                .reseed(self.heap.draw_seed(), Some(self.caches[0])),
            Step::Trim => {
                self.heap.trim(self.caches[0]);
                self.judge_call();
            }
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
        if self.partitions.is_empty() && self.damage.is_none() && !self.kernel.has_refused() {
            assert_eq!(self.heap.stats().mapped_bytes, 0, "address space was lost");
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
        let served = calls::allocate(self.heap, self.caches[0], request);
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
        };
        assert_ne!(Some(start), self.waiting(), "{block:x?} did not wait");
        self.assert_undamaged(&block);
        if request.zeroed || self.heap.options.wipe {
            assert!(
                block.holds(0, start, request.size),
                "{block:x?} is not zero"
            );
        }
        self.adopt(block);
    }

    fn expect_served(&self, served: Option<NonNull<u8>>, request: Request) -> Option<usize> {
        let excused = request.size >= UNREASONABLE || self.kernel.has_refused();
        assert!(served.is_some() || excused, "{request:?} failed");
        served.map(|block| block.as_ptr() as usize)
    }

    /// The start of the block freed last, which has had no other free to wait for.
    pub fn waiting(&self) -> Option<usize> {
        let waits = self.heap.options.quarantine != Quarantine::Off && !self.kernel.has_refused();
        self.freed.last().filter(|_| waits).map(|block| block.start)
    }

    /// Checks where a new block lies, and fills it.
    fn adopt(&mut self, block: Owned) {
        let (start, end) = (block.start, block.end().max(block.start + 1));
        assert!(
            start.is_multiple_of(block.request.align()),
            "{block:x?} is misaligned"
        );
        let before = self.ends.range(..end).next_back();
        assert!(
            before.is_none_or(|(_, &end)| end <= start),
            "{block:x?} overlaps {before:x?}"
        );
        let (word, found) = self.heap.look_up(end - 1).unwrap();
        assert!(word.is_in_use() && (found.start, found.size) == (start, block.size()));

        let partition = block.request.partition;
        let earlier = match partition {
            0 => self.partitions.get(&(start / GRANULE)).copied(),
            _ => self.partitions.insert(start / GRANULE, partition),
        };
        assert!(
            earlier.is_none_or(|earlier| earlier == partition),
            "{block:x?} changed partition"
        );
        if !self.heap.options.wipe {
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
        let fault = self.call_free(block.start, block.claim());
        self.damage.account_for(fault);
        self.assert_edges_were_checked(&block);
        // A slot's mark may have taken the place of one word, but not of two.
        if self.heap.options.wipe && block.size() >= 16 && is_accessible(block.start) {
            assert!(
                !block.holds(block.filler, block.start, 16),
                "{block:x?} was not erased"
            );
        }
        self.freed.push(block);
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
        let (served, fault) = self.call_resize(old.start, old.claim(), request);
        self.damage.account_for(fault);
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
            ..old
        };
        new.request.size = size;
        if start != old.start {
            self.assert_undamaged(&new);
            self.freed.push(old);
        }
        self.adopt(new);
    }

    pub fn call_free(&mut self, address: usize, claim: Claim) -> Option<Fault> {
        // SAFETY: a live block is given up, unless the claim is false.
        unsafe { calls::free(self.heap, self.caches[0], address, claim) };
        self.caches[0].local.take_fault()
    }

    pub fn call_resize(
        &mut self,
        address: usize,
        claim: Claim,
        request: Request,
    ) -> (Option<NonNull<u8>>, Option<Fault>) {
        // SAFETY: as in `call_free`.
        let served = unsafe { calls::resize(self.heap, self.caches[0], address, claim, request) };
        (served, self.caches[0].local.take_fault())
    }

    fn judge_call(&mut self) {
        self.damage.account_for(self.caches[0].local.take_fault());
    }

    /// Ends the last `threads`, runs `work` on the first, and starts as many again.
    fn while_idle(&mut self, threads: usize, work: impl FnOnce(&Heap, &mut Cache)) {
        for cache in self.caches.split_off(THREADS - threads) {
            self.heap.retire_cache(cache);
            self.damage.account_for(cache.local.take_fault());
            self.heap.put_cache(cache);
        }
        work(self.heap, self.caches[0]);
        self.judge_call();
        self.caches
            .extend((0..threads).map(|_| self.heap.take_cache().unwrap()));
    }

    fn audit(&mut self) {
        self.while_idle(THREADS - 1, Heap::audit);
        self.damage.forget_if_released();
        // The audit has ended every wait.
        self.freed.clear();
        let stats = self.heap.stats();
        let bytes = self.live.iter().map(Owned::size).sum();
        assert_eq!(
            (stats.live_blocks, stats.live_bytes),
            (self.live.len(), bytes)
        );
    }
}
