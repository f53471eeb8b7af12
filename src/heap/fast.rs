//! The fast path: small blocks, while the thread's lists last.
//!
//! It takes no lock and makes no call. Whatever it declines, it leaves unchanged for `calls`.
//!
//! # Safety
//! Any `reach` but `Any` needs a heap that `has_usual_checks`. Only `Any` may leave a fault in the cache.

#![allow(unsafe_code)]

use core::ptr::NonNull;

use super::class::{ALIGN, SizeClass};
use super::slot::{Checks, Live, Ready, Slot, Witness};
use super::{Cache, Expected, Heap, Request, inspect};
use crate::sys::pages::round_down;
use crate::sys::prefetch;

/// Blocks that were made together lie this near one another, and tend to be freed together.
const NEIGHBOURHOOD: usize = 1024;

/// What one copy of the fast path is compiled for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// Tiny slots, with the usual checks. This copy is short enough for an entry point to hold.
    Tiny,
    /// The other small slots, with the usual checks.
    Offset,
    /// Any small slot, under any settings.
    Any,
}

impl Reach {
    #[inline(always)]
    unsafe fn run<T>(
        self,
        heap: &Heap,
        class: SizeClass,
        work: impl FnOnce(Checks) -> Option<T>,
    ) -> Option<T> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Tiny => work(heap.usual_checks(class.known(true)?)),
                Self::Offset => work(heap.usual_checks(class.known(false)?)),
                Self::Any => heap.with_checks(class, work),
            }
        }
    }
}

#[inline(always)]
pub(crate) unsafe fn allocate(
    (heap, cache): (&Heap, &mut Cache),
    reach: Reach,
    request: Request,
    witness: &impl Witness,
) -> Option<NonNull<u8>> {
    let class = match reach {
        _ if request.align() != ALIGN => return None,
        Reach::Tiny => SizeClass::tiny(request.size)?,
        _ => heap.classes.small(request.size)?,
    };
    let list = cache.ready_list(class, request.partition)?;
    // SAFETY: the list is that of the request, and any block of the class fits at any offset.
    unsafe {
        reach.run(
            heap,
            class,
            #[inline(always)]
            |checks| Ready::hand_out(list, checks, request, witness),
        )
    }
}

/// Declines null. If `address` is a live block and this succeeds, the caller gives it up.
#[inline(always)]
pub(crate) unsafe fn free(
    (heap, cache): (&Heap, &mut Cache),
    reach: Reach,
    (address, expected): (usize, Expected),
    witness: &impl Witness,
) -> Option<()> {
    let entry = heap.map.find(address)?;
    // SAFETY: only small classes ever have room in a list, and only a mapped bag's entry names one.
    unsafe {
        reach.run(
            heap,
            entry.class(),
            #[inline(always)]
            |checks| {
                let class = checks.class;
                let room = cache.freed[class.index()].room()?;
                if class.is_tiny() && cache.fetches_around[class.index()] {
                    let first = round_down(address, NEIGHBOURHOOD);
                    (0..NEIGHBOURHOOD / 64).for_each(|line| prefetch(first + line * 64));
                }
                // The swap of the state would hold these loads up.
                prefetch(address);
                let slot = Slot::of_block(entry, class, address)?;
                prefetch(slot.span().end() - 1);
                witness.foresee(slot);
                let vacant =
                    Live::take_if_sound(checks, slot, address, expected)?.take_back(witness);
                if reach == Reach::Any && heap.options.check_at_free {
                    inspect::inspect_neighbours(heap, &mut cache.local, checks, &vacant);
                }
                room.put(vacant);
                Some(())
            },
        )
    }
}

/// As `free`, but not for `Reach::Any`. Declines a size of zero. The alignment is the ordinary one.
#[inline(always)]
pub(crate) unsafe fn resize(
    (heap, cache): (&Heap, &mut Cache),
    reach: Reach,
    (address, expected): (usize, Expected),
    size: usize,
) -> Option<NonNull<u8>> {
    let entry = heap.map.find(address)?;
    let class = entry.class().known(reach == Reach::Tiny)?;
    cache.freed[class.index()].room()?;
    // SAFETY: as in `free`. The new block is another, of that size.
    unsafe {
        let (slot, checks) = (
            Slot::of_block(entry, class, address)?,
            heap.usual_checks(class),
        );
        let live = match Live::take_if_sound(checks, slot, address, expected)?.resize(size, &()) {
            Ok(block) => return Some(block),
            Err(live) => live,
        };
        let request = Request::new(size).within(slot.bag().key.partition);
        let moved = match allocate((heap, cache), Reach::Tiny, request, &()) {
            None => allocate((heap, cache), Reach::Offset, request, &()),
            tiny => tiny,
        };
        let Some(moved) = moved else {
            live.restore();
            return None;
        };
        live.copy_to(moved, size);
        cache.freed[class.index()].room()?.put(live.take_back(&()));
        Some(moved)
    }
}
