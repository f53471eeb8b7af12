//! Questions about a pointer: how long its block is, and whether an access stays within it.

use super::runtime::Runtime;
use super::{failure, start};
use crate::heap::{Access, Fault, FaultKind, Heap};
use crate::settings::Copies;
use crate::sys::pages::{self, Span};
use crate::sys::tags::untagged;

/// The size that was requested. Zero for a pointer that is not the heap's, and after a report, for
/// one that is freed or interior.
pub fn usable_size(block: *const u8) -> usize {
    let (Some(runtime), address) = (start::started(), untagged(block as usize)) else {
        return 0;
    };
    let (_unlocked, heap) = (runtime.unlock(), &runtime.heap);
    match heap.look_up(address) {
        _ if is_astray(runtime, block as usize) => {
            let tagger = runtime.tagger.as_ref();
            tagger.inspect(|it| failure::handle(runtime, &it.explain(heap, block as usize)));
        }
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
    match is_astray(runtime, pointer as usize) {
        true => Some(0),
        false => runtime.heap.bytes_left(untagged(pointer as usize)),
    }
}

/// Whether the tag of `pointer` is not that of the block where it leads.
#[inline(always)]
fn is_astray(runtime: &Runtime, pointer: usize) -> bool {
    (runtime.tagger.as_ref()).is_some_and(|it| it.is_astray(&runtime.heap, pointer))
}

/// How the process's string, formatting and I/O calls are checked.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(super) enum Checks {
    /// The option is off, or there is no heap yet.
    None = 0,
    /// It has a bit to itself, so that one test finds it.
    Quick = 1,
    /// The records must be unlocked first.
    Slow = 2,
}

impl Checks {
    pub fn of(runtime: &Runtime) -> Self {
        match runtime.heap.options.check_copies {
            Copies::Off => Self::None,
            _ if runtime.is_always_unlocked() => Self::Quick,
            _ => Self::Slow,
        }
    }
}

/// A quick look at the heap.
#[derive(Clone, Copy)]
pub struct Glance(&'static Heap);

impl Glance {
    /// Whether so many bytes from that start stay within their block. False is no verdict.
    #[inline(always)]
    pub fn holds(self, (start, len): (usize, usize)) -> bool {
        self.0.surely_fits(start, len)
    }
}

/// The fast path of the checks below. False is no verdict.
#[inline(always)]
pub fn surely_fit(ranges_fit: impl FnOnce(Glance) -> bool) -> bool {
    match start::checks() {
        checks if checks & Checks::Quick as u8 != 0 => {
            // SAFETY: only a runtime has checks.
            ranges_fit(Glance(unsafe { &start::assume_started().heap }))
        }
        checks => checks == Checks::None as u8,
    }
}

/// The bytes left in the block at `start`, if they are fewer than `len` and calls are checked.
#[inline(never)]
pub fn shortfall((start, len): (usize, usize)) -> Option<usize> {
    let is_checked = len > 0 && start::checks() != Checks::None as u8;
    is_checked
        .then(|| object_size(start as _))?
        .filter(|&left| left < len)
}

/// As [`check_access`], but bears a read that stays within the slot of a live block, unless
/// `check_copies` is `exact`.
pub fn check_copy(start: usize, len: usize, access: Access) -> usize {
    let is_borne = start::started().is_some_and(|runtime| {
        access == Access::Read
            && runtime.heap.options.check_copies != Copies::Exact
            && stays_in_slot(runtime, start, len)
    });
    match is_borne {
        true => len,
        false => check_access(start, len, access),
    }
}

/// Reports an access of `len` bytes that leaves its block. Returns how many of them to touch: under
/// `on_error=log`, all if they harm no other block, and otherwise those within the block.
#[inline(never)]
pub fn check_access(start: usize, len: usize, access: Access) -> usize {
    shortfall((start, len))
        .and_then(|left| report_access(start, len, left, access))
        .unwrap_or(len)
}

#[cold]
#[inline(never)]
fn report_access(start: usize, len: usize, left: usize, access: Access) -> Option<usize> {
    let runtime = start::started()?;
    let _unlocked = runtime.unlock();
    let (heap, first) = (&runtime.heap, untagged(start));
    let mut fault = match &runtime.tagger {
        Some(tagger) if first != start => tagger.explain(heap, start + left),
        _ => heap.explain(first + left)?,
    };
    (fault.access, fault.requested) = (Some(access), Some(first..first.saturating_add(len)));
    failure::handle(runtime, &fault);
    Some(if stays_in_slot(runtime, start, len) {
        len
    } else {
        left
    })
}

fn stays_in_slot(runtime: &Runtime, start: usize, len: usize) -> bool {
    let (_unlocked, heap, pointer) = (runtime.unlock(), &runtime.heap, start);
    let start = untagged(pointer);
    heap.is_harmless(Span { start, len }, Access::Read)
        && (runtime.tagger.as_ref()).is_none_or(|it| it.reaches(heap, pointer, len))
}

/// Whether reading `address` would succeed.
pub fn is_readable(address: usize) -> bool {
    pages::is_readable(address)
}
