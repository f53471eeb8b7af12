//! Questions about a pointer: how long its block is, and whether an access stays within it.

use super::runtime::Runtime;
use super::{failure, start};
use crate::heap::{Access, Fault, FaultKind};
use crate::settings::Copies;
use crate::sys::pages::Span;
use crate::sys::pkey::Key;

/// The size that was requested. Zero for a pointer that is not the heap's, and after a report, for
/// one that is freed or interior.
pub fn usable_size(block: *const u8) -> usize {
    let (Some(runtime), address) = (start::started(), block as usize) else {
        return 0;
    };
    let (_unlocked, heap) = (runtime.unlock(), &runtime.heap);
    match heap.look_up(address) {
        Some((word, block)) if word.is_in_use() && block.start == address => return block.size,
        Some((word, block)) if heap.bytes_left(address).is_some() => {
            let block = word.has_block().then_some(block);
            let kind = match block {
                Some(block) if block.start == address => FaultKind::UseAfterFree,
                _ => FaultKind::InvalidFree,
            };
            failure::handle(runtime, &Fault::new(kind, address, block));
        }
        _ => {}
    }
    0
}

/// The bytes from `pointer` to the end of its block: zero if it is in the heap but in no live
/// block, and `None` if that cannot be told.
#[inline]
pub fn object_size(pointer: *const u8) -> Option<usize> {
    let runtime = start::started()?;
    let _unlocked = runtime.unlock();
    runtime.heap.bytes_left(pointer as usize)
}

/// The fast path of the two checks below, for `len` bytes at each pointer. False is no verdict.
#[inline(always)]
pub fn surely_fit(to: *const u8, from: Option<*const u8>, len: usize) -> bool {
    let Some(Runtime { heap, pkey, .. }) = start::started() else {
        return true;
    };
    *pkey == Key::NONE
        && heap.surely_fits(to as usize, len)
        && match from {
            Some(from) => heap.surely_fits(from as usize, len),
            None => true,
        }
}

/// As [`check_access`], but bears a read that stays within the slot of a live block.
#[inline(never)]
pub fn check_copy(pointer: *const u8, len: usize, access: Access) -> usize {
    let is_harmless = start::started().is_none_or(|runtime| {
        let (_unlocked, heap, start) = (runtime.unlock(), &runtime.heap, pointer as usize);
        let is_lenient = heap.options.check_copies != Copies::Exact;
        heap.surely_fits(start, len)
            || (is_lenient && heap.is_harmless(Span { start, len }, access))
    });
    if is_harmless {
        len
    } else {
        check_access(pointer, len, access)
    }
}

/// Reports an access of `len` bytes that leaves its block. Returns how many of them are in order.
#[inline(never)]
pub fn check_access(pointer: *const u8, len: usize, access: Access) -> usize {
    let left = if len == 0 {
        0
    } else {
        object_size(pointer).unwrap_or(len).min(len)
    };
    if left < len {
        report_access(pointer as usize, len, left, access);
    }
    left
}

#[cold]
#[inline(never)]
fn report_access(start: usize, len: usize, left: usize, access: Access) -> Option<()> {
    let runtime = start::started()?;
    let _unlocked = runtime.unlock();
    let mut fault = runtime.heap.explain(start + left)?;
    (fault.access, fault.requested) = (Some(access), Some(start..start.saturating_add(len)));
    failure::handle(runtime, &fault);
    Some(())
}
