//! The general path for blocks that live in a slot.

#![allow(unsafe_code)]

use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;

use super::cache::{Cache, Local};
use super::class::{ALIGN, MAX_OFFSET, MAX_SMALL, SizeClass, margins};
use super::pool::Supply;
use super::slot::{Custody, Depth, Live, PoolKey, Ready, Slot, Witness};
use super::{Claim, Heap, Request};
use crate::sys::pages::round_up;

/// Where a pool holds more than this in slots of one big class, it keeps no pages for them.
const MOST_RESIDENT_CANDIDATES: usize = 32 << 20;

impl Heap {
    /// `None` for a large block.
    #[inline]
    pub(super) fn class_of(&self, request: Request) -> Option<SizeClass> {
        let (size, align) = (request.size, request.align());
        if size > MAX_SMALL {
            return None;
        } else if align == ALIGN {
            return self.classes.holding(size);
        }
        if align > MAX_OFFSET || size + align > MAX_SMALL {
            return None;
        }
        // The room that it takes to align the block stands in for the room for an offset.
        let needed = self.padded(request).max(1) + align - ALIGN;
        SizeClass::all().skip(1).find(|class| {
            let (before, after) = margins(class.slot_size());
            before + needed + after <= class.slot_size()
        })
    }

    /// A page-aligned block has its last page to itself, since a program may protect it.
    fn padded(&self, request: Request) -> usize {
        match request.align() >= self.page {
            true => round_up(request.size, self.page),
            false => request.size,
        }
    }

    /// `class` is that of `request`.
    #[inline]
    pub(super) fn allocate_in_slot(
        &self,
        cache: &mut Cache,
        class: SizeClass,
        request: Request,
        supply: Supply,
    ) -> Option<NonNull<u8>> {
        let partition = request.partition;
        let key = PoolKey { class, partition };
        if partition != 0 && !self.shared.has_partitions.load(Relaxed) {
            self.shared.has_partitions.store(true, Relaxed);
        }
        loop {
            if cache.ready_list(key).is_none_or(|list| list.is_empty()) {
                self.refill(cache, key, supply)?;
            }
            if request.align() > ALIGN {
                self.realign(cache, key, request)?;
            }
            // SAFETY: a block of the class fits at any ordinary offset, and at one from `realign`.
            match unsafe { self.hand_out_next(cache, key, request) } {
                None => self.look_into_refusal(cache, key)?,
                block => return block,
            }
        }
    }

    /// # Safety
    /// The block fits at the address of the next ready slot of `key`.
    #[inline(never)]
    unsafe fn hand_out_next(
        &self,
        cache: &mut Cache,
        key: PoolKey,
        request: Request,
    ) -> Option<NonNull<u8>> {
        // SAFETY: the list is that of `key`, and the caller's promise.
        unsafe {
            Ready::hand_out(
                cache.ready_list(key)?,
                key,
                self.checks(key.class),
                request,
                &self.seams,
            )
        }
    }

    /// Moves the next ready slot's address to where it suits `request`. Another block might not
    /// fit there.
    #[inline(never)]
    fn realign(&self, cache: &mut Cache, key: PoolKey, request: Request) -> Option<()> {
        let ((before, after), align) = (margins(key.class.slot_size()), request.align());
        let last = (key.class.slot_size() - after - self.padded(request)).min(MAX_OFFSET);
        let is_fixed = self.seams.rules.fixed_offsets;
        let chance = if is_fixed {
            0
        } else {
            cache.local.random.below(1 << 16)
        };
        let list = cache.ready_list(key)?;
        let slot = [list.pop()?.into_vacant()].into_iter();
        Ready::prepare(list, slot, (key.class, self.checks(key.class)), |span| {
            let first = round_up(span.start + before, align) - span.start;
            first + ((chance * ((last - first) / align + 1)) >> 16) * align
        });
        Some(())
    }

    /// The next ready slot could not be handed out. Waits for the inspector, or retires the slot.
    #[cold]
    #[inline(never)]
    fn look_into_refusal(&self, cache: &mut Cache, key: PoolKey) -> Option<()> {
        let ready = cache.ready_list(key)?.pop()?;
        let slot = ready.slot();
        self.inspect(&mut cache.local, ready.vacant(), Depth::Unused);
        self.wait_for_inspector();
        let word = slot.word().load();
        if let Some(keeper) = self.seams.keeper.filter(|_| word.is_in_use()) {
            keeper.object(slot.span().start);
        } else if word.is_vacant() {
            cache.ready_list(key)?.room()?.put(ready);
        }
        Some(())
    }

    /// Takes the block at `address` from the program, and checks the rest of its slot.
    ///
    /// # Safety
    /// If this succeeds, the program does not use the block meanwhile.
    #[inline(never)]
    pub(super) unsafe fn take_slot(
        &self,
        local: &mut Local,
        slot: Slot,
        address: usize,
        claim: Claim,
    ) -> Option<Live<'_>> {
        let word = self.claim(local, slot.word(), |word| slot.block(word), address, claim)?;
        // A word that was tampered with must not decide what is read or erased.
        let custody = Custody::Program(word);
        self.seams.observe(slot, slot.bag().key, custody, custody);
        let damaged = |fault| self.record(local, self.mend_borders(slot, fault));
        // SAFETY: the slot is `Busy`, and these are its checks.
        Some(unsafe { Live::take(self.checks(slot.bag().key.class), slot, word, damaged) })
    }

    #[inline(never)]
    pub(super) fn free_slot(&self, cache: &mut Cache, live: Live) {
        let class = live.slot().bag().key.class;
        if live.is_damaged() {
            self.count_out(&mut cache.local, -(class.slot_size() as isize));
            return live.retire();
        }
        let slot = match class.is_big() && self.is_too_costly_to_keep(class) {
            true => live.take_back_and_release(self.page, &self.seams),
            false => live.take_back(&self.seams),
        };
        self.list_freed(cache, slot);
    }

    fn is_too_costly_to_keep(&self, class: SizeClass) -> bool {
        let candidates =
            (self.options.pool_bytes / class.slot_size()).min(1 << self.options.entropy);
        candidates * class.slot_size() > MOST_RESIDENT_CANDIDATES
            && !self.shared.keeps_pages.load(Relaxed)
    }
}
