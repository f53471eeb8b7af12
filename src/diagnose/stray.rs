//! What an access that the kernel stopped has to do with the heap.

use core::iter;

use super::{Fault, FaultKind};
use crate::heap::space::{Entry, GRANULE};
use crate::heap::{Heap, Owner};
use crate::sys::pages::{is_readable, round_down};

/// False for most faults that are the program's own. Unlike `explain`, this needs hardly any stack.
pub(crate) fn is_near(heap: &Heap, address: usize) -> bool {
    let is_ours = |step| heap.map.get(address.wrapping_add(step)) != Entry::NOBODY;
    is_ours(0) || is_ours(heap.page) || is_ours(heap.page.wrapping_neg())
}

/// `None` if the access is the program's own affair. `is_unmapped` is the kernel's verdict.
pub(crate) fn explain(heap: &Heap, address: usize, is_unmapped: bool) -> Option<Fault> {
    let is_owned = |address| !matches!(heap.owner(address), Owner::Nobody);
    if is_owned(address) {
        return heap.explain_trap(address);
    }
    // The guard at a region's edge has no owner, and neither has the page beyond that edge.
    let is_ours = |address| is_owned(address) || heap.is_in_region(address);
    let page = round_down(address, heap.page);
    let (below, above) = (page.checked_sub(1)?, page.checked_add(heap.page)?);
    let is_beside = is_unmapped && (is_ours(below) || is_ours(above));
    if !is_beside && !is_ours(address) {
        return None;
    }
    // An access that crept up to the page came from a side that can be read.
    let is_from_above = is_readable(above) && !is_readable(below);
    let (kind, step) = match is_from_above {
        true => (FaultKind::Underflow, GRANULE as isize),
        false => (FaultKind::Overflow, -(GRANULE as isize)),
    };
    let first = if is_from_above { above } else { below };
    let nearest = iter::successors(Some(first), |place| place.checked_add_signed(step))
        .take_while(|&place| is_ours(place))
        .filter_map(|place| heap.explain(place))
        .filter(|fault| fault.kind != FaultKind::UseAfterFree)
        .find_map(|fault| fault.block);
    Some(Fault::new(kind, address, nearest))
}
