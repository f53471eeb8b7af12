//! What a caller asks for, and what it says of a block that it gives back.

use super::class::ALIGN;
use super::slot::Family;
use super::{Block, Fault, FaultKind};

/// A block that a program asks for.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request {
    /// In bytes.
    pub size: usize,
    /// Of the alignment that was asked for. Zero if none was.
    pub(super) align_log: u8,
    /// Whether the contents must be zero.
    pub zeroed: bool,
    pub(super) family: Family,
    /// Zero for none, and even for those that programs name.
    pub(crate) partition: u32,
}

// Passed in registers, so that an entry point's constants reach the code that they decide.
const _: () = assert!(size_of::<Request>() == 16 && size_of::<Expected>() == 16);

impl Request {
    /// As `malloc` asks.
    #[inline(always)]
    pub const fn new(size: usize) -> Self {
        Self {
            size,
            align_log: 0,
            zeroed: false,
            family: Family::Malloc,
            partition: 0,
        }
    }

    /// `align` is a power of two. Zero makes a request that fails.
    #[inline(always)]
    pub const fn aligned(self, align: usize) -> Self {
        let align_log = (align | (1 << 63)).trailing_zeros() as u8;
        Self { align_log, ..self }
    }

    /// A power of two, at least 16.
    #[inline(always)]
    pub const fn align(self) -> usize {
        if self.align_log > ALIGN.ilog2() as u8 {
            1 << self.align_log
        } else {
            ALIGN
        }
    }

    /// As `calloc` asks.
    pub const fn zeroed(self) -> Self {
        self.zeroed_if(true)
    }

    pub(crate) const fn zeroed_if(self, zeroed: bool) -> Self {
        Self { zeroed, ..self }
    }

    /// Says how the block must be freed.
    pub const fn family(self, family: Family) -> Self {
        Self { family, ..self }
    }

    /// From addresses that only the partition of this name ever uses.
    #[inline(always)]
    pub const fn partition(self, name: u16) -> Self {
        let partition = 2 * name as u32 + 2;
        Self { partition, ..self }
    }

    pub(crate) const fn within(self, partition: u32) -> Self {
        Self { partition, ..self }
    }

    pub(super) fn at_most(self, size: usize) -> Self {
        let size = size.min(self.size);
        Self { size, ..self }
    }
}

/// What a program says of a block as it frees or resizes it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Expected {
    pub(super) family: Family,
    size: usize,
    relation: Relation,
}

/// How a stated size stands to the block's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Relation {
    Unstated,
    AtMost,
    Exact,
}

impl Expected {
    /// What `free` says.
    pub const MALLOC: Self = Self::new(Family::Malloc);

    /// The family is checked only under `strict_delete`.
    #[inline(always)]
    pub const fn new(family: Family) -> Self {
        Self {
            family,
            size: 0,
            relation: Relation::Unstated,
        }
    }

    /// A sized `delete`: `size` is at most the block's, and under `strict_delete` the same.
    #[inline(always)]
    pub const fn at_most(self, size: usize) -> Self {
        let relation = Relation::AtMost;
        Self {
            size,
            relation,
            ..self
        }
    }

    /// `size` is the one that was requested.
    #[inline(always)]
    pub const fn exactly(self, size: usize) -> Self {
        let relation = Relation::Exact;
        Self {
            size,
            relation,
            ..self
        }
    }

    fn size(self) -> Option<usize> {
        (self.relation != Relation::Unstated).then_some(self.size)
    }

    /// Whether no setting could object to the stated size.
    pub(super) fn agrees_with(self, size: usize) -> bool {
        self.size().is_none_or(|stated| stated == size)
    }

    /// What is wrong with saying this of `block`, which is in use.
    #[inline]
    pub(super) fn objection(self, block: Block, is_of_family: bool, strict: bool) -> Option<Fault> {
        let fault = |kind| Fault::new(kind, block.start, Some(block));
        if strict && !is_of_family {
            return Some(fault(FaultKind::FamilyMismatch));
        }
        let (stated, exact) = (self.size()?, strict || self.relation == Relation::Exact);
        let wrong = stated > block.size || (stated < block.size && exact);
        wrong.then(|| Fault {
            claimed_size: Some(stated),
            ..fault(FaultKind::SizeMismatch)
        })
    }
}
