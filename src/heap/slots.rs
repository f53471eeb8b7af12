//! The general path for blocks that live in a slot.

#![allow(unsafe_code)]

use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;

use super::bins::{Bins, Supply};
use super::cache::{Cache, Local};
use super::class::{ALIGN, MAX_OFFSET, MAX_SMALL, SizeClass, margins};
use super::slot::{Checks, Depth, Live, PoolKey, Ready, Slot};
use super::{Block, Expected, Fault, FaultKind, Heap, Request, inspect};
use crate::settings::OnError;
use crate::sys::pages::round_up;

/// Where a pool holds more than this in slots of one big class, it keeps no pages for them.
const MOST_RESIDENT_CANDIDATES: usize = 32 << 20;

/// `None` for a large block.
#[inline]
pub(super) fn class_of(heap: &Heap, request: Request) -> Option<SizeClass> {
    match request.align() {
        _ if request.size > MAX_SMALL => None,
        ALIGN => heap.classes.holding(request.size),
        align if align < MAX_OFFSET && request.size + align <= MAX_SMALL => {
            // The room that it takes to align the block stands in for the room for an offset.
            SizeClass::aligning(padded(heap, request), align)
        }
        _ => None,
    }
}

/// A page-aligned block has its last page to itself, since a program may protect it.
fn padded(heap: &Heap, request: Request) -> usize {
    match request.align() >= heap.page {
        true => round_up(request.size, heap.page),
        false => request.size,
    }
}

/// # Safety
/// `class` is that of `request`.
#[inline]
pub(super) unsafe fn allocate(
    heap: &Heap,
    cache: &mut Cache,
    (class, request): (SizeClass, Request),
    supply: Supply,
) -> Option<NonNull<u8>> {
    let partition = request.partition;
    let key = PoolKey { class, partition };
    if partition != 0 && !heap.shared.has_partitions.load(Relaxed) {
        heap.shared.has_partitions.store(true, Relaxed);
    }
    loop {
        if cache
            .ready_list(key.class, key.partition)
            .is_none_or(|list| list.is_empty())
        {
            cache.refill(heap, key, supply)?;
        }
        // SAFETY: a block of the class fits at any ordinary offset, and at one from `realign`.
        match unsafe { hand_out_next(heap, cache, key, request) } {
            None => look_into_refusal(heap, cache, key)?,
            block => return block,
        }
    }
}

/// # Safety
/// `key` is that of `request`.
#[inline(never)]
unsafe fn hand_out_next(
    heap: &Heap,
    cache: &mut Cache,
    key: PoolKey,
    request: Request,
) -> Option<NonNull<u8>> {
    let checks = heap.checks(key.class);
    if request.align() > ALIGN {
        let is_fixed = heap.seams.rules.fixed_offsets;
        let chance = usize::from(!is_fixed) * cache.local.random.below(1 << 16);
        let list = cache.ready_list(key.class, key.partition)?;
        let vacant = list.pop()?.into_vacant();
        let ((before, after), align) = (margins(key.class.slot_size()), request.align());
        let last = (key.class.slot_size() - after - padded(heap, request)).min(MAX_OFFSET);
        let first = round_up(vacant.address() + before, align) - vacant.address();
        let offset = first + ((chance * ((last - first) / align + 1)) >> 16) * align;
        let slot = vacant.slot(heap.map);
        // SAFETY: the slot is that of `vacant`, and of the class.
        (list.room()?).put(unsafe { Ready::new(vacant, slot, checks, offset) });
    }
    let list = cache.ready_list(key.class, key.partition)?;
    // SAFETY: the list is that of `key`, and the block fits as the caller promised.
    unsafe { Ready::hand_out(list, checks, request, &heap.seams) }
}

/// The next ready slot could not be handed out: it was pinned, or is damaged, lost, or not vacant.
/// If it is to be tried again, the same request comes first.
#[cold]
#[inline(never)]
fn look_into_refusal(heap: &Heap, cache: &mut Cache, key: PoolKey) -> Option<()> {
    let ready = cache.ready_list(key.class, key.partition)?.pop()?;
    let slot = ready.vacant().slot(heap.map);
    inspect::inspect(heap, &mut cache.local, slot, Depth::Unused);
    let state = slot.state().load();
    if state.history().is_some() && !state.is_in_bag() {
        cache
            .ready_list(key.class, key.partition)?
            .room()?
            .put(ready);
    } else if !state.is_busy() {
        let address = slot.span().start;
        heap.seams
            .auditor
            .inspect(|auditor| auditor.object(address));
        heap.record(
            &mut cache.local,
            Fault::new(FaultKind::MetadataCorruption, address, None),
        );
    }
    Some(())
}

/// Takes the block at `address` from the program, and checks the rest of its slot.
///
/// # Safety
/// `slot` is that of `address`. If this succeeds, the program does not use the block meanwhile.
#[inline(never)]
pub(super) unsafe fn take<'a>(
    heap: &'a Heap,
    local: &mut Local,
    slot: Slot,
    (address, expected): (usize, Expected),
) -> Option<Live<'a>> {
    loop {
        let state = slot.state().load();
        let block = slot.block(state);
        if !state.is_in_use() || block.start != address {
            heap.refuse(local, state.has_block().then_some(block), address);
            return None;
        } else if state.is_pinned() {
            drop(Bins::lock(heap, slot.class()));
            continue;
        }
        let is_of_family = state.is_damaged() || state.is_live(expected.family);
        if let Some(fault) = expected.objection(block, is_of_family, heap.options.strict_delete) {
            heap.record(local, fault);
            return None;
        }
        // SAFETY: the caller's promise, and these are the slot's checks. It is busy while it is mended.
        let live = unsafe {
            let damaged = |fault| {
                (heap.options.on_error == OnError::Log).then(|| Checks::mend_borders(slot, &fault));
                heap.record(local, fault);
            };
            Live::take(
                heap.checks(slot.class()),
                (slot, state, block),
                &heap.seams,
                damaged,
            )
        };
        if live.is_some() {
            return live;
        }
    }
}

/// Resizes the block where it is, or else leaves it as it was and says what it is.
///
/// # Safety
/// As for `take`.
#[inline(never)]
pub(super) unsafe fn resize(
    heap: &Heap,
    local: &mut Local,
    slot: Slot,
    given: (usize, Expected),
    size: usize,
) -> Option<Result<NonNull<u8>, Block>> {
    // SAFETY: the caller's promise.
    let live = unsafe { take(heap, local, slot, given) }?;
    Some(live.resize(size, &heap.seams).map_err(Live::restore))
}

#[inline(never)]
pub(super) fn free(heap: &Heap, cache: &mut Cache, live: Live) {
    let (class, options) = (live.slot().class(), &heap.options);
    let Some(live) = live.mend(options.on_error == OnError::Log) else {
        return cache.local.count_out(heap, -(class.slot_size() as isize));
    };
    let candidates = options.pool_bytes.min(class.slot_size() << options.entropy);
    let is_too_costly = class.is_big() && candidates > MOST_RESIDENT_CANDIDATES;
    let vacant = match is_too_costly && !heap.shared.keeps_pages.load(Relaxed) {
        true => live.take_back_and_release(heap.page, &heap.seams),
        false => live.take_back(&heap.seams),
    };
    cache.list_freed(heap, vacant);
}
