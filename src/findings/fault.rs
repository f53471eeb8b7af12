//! A detected misuse of the heap.

use core::fmt;
use core::ops::Range;

/// What the program did. Displays as in a report.
///
/// ```
/// assert_eq!(guarder::FaultKind::Overflow.to_string(), "heap overflow");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// Freed or resized a block that was already freed.
    DoubleFree,
    /// Freed or resized something that is not the start of a block.
    InvalidFree,
    /// Went past the end of a block.
    Overflow,
    /// Went before the start of a block.
    Underflow,
    /// Changed a freed block.
    WriteAfterFree,
    /// Read or wrote a freed block that was inaccessible.
    UseAfterFree,
    /// Gave the wrong size when freeing.
    SizeMismatch,
    /// Mixed `malloc`, `new` and `new[]` with each other's way of freeing.
    FamilyMismatch,
    /// Changed the allocator's own records.
    MetadataCorruption,
    /// Used a pointer with the wrong memory tag, which cannot be traced to a block.
    TagMismatch,
}

/// The way in which memory was touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// As the source of a copy, for instance.
    Read,
    /// As its destination.
    Write,
}

/// The bytes that a program asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// The address that the program was given.
    pub start: usize,
    /// The requested size.
    pub size: usize,
}

/// One detected misuse of the heap. Displays as the first line of a [`Report`](crate::Report).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// What the program did.
    pub kind: FaultKind,
    /// The pointer that was passed, or the first byte that was wrongly touched.
    pub address: usize,
    /// The block concerned, where it is known.
    pub block: Option<Block>,
    pub(crate) changed: Option<Range<usize>>,
    pub(crate) claimed_size: Option<usize>,
    /// Set if the access itself was stopped.
    pub(crate) access: Option<Access>,
    /// The whole range that a checked copy was asked to touch.
    pub(crate) requested: Option<Range<usize>>,
    /// Set if a check of other blocks than the call's own came upon it.
    pub(crate) found_in_passing: bool,
}

impl Fault {
    pub(crate) const fn new(kind: FaultKind, address: usize, block: Option<Block>) -> Self {
        Self {
            kind,
            address,
            block,
            changed: None,
            claimed_size: None,
            access: None,
            requested: None,
            found_in_passing: false,
        }
    }

    /// A fault that was seen in the bytes at `changed`.
    pub(crate) fn damage(kind: FaultKind, changed: Range<usize>, block: Option<Block>) -> Self {
        let fault = Self::new(kind, changed.start, block);
        let changed = Some(changed);
        Self { changed, ..fault }
    }
}

impl fmt::Display for FaultKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            FaultKind::DoubleFree => "double free",
            FaultKind::InvalidFree => "invalid free",
            FaultKind::Overflow => "heap overflow",
            FaultKind::Underflow => "heap underflow",
            FaultKind::WriteAfterFree => "write after free",
            FaultKind::UseAfterFree => "use after free",
            FaultKind::SizeMismatch => "size mismatch",
            FaultKind::FamilyMismatch => "family mismatch",
            FaultKind::MetadataCorruption => "metadata corruption",
            FaultKind::TagMismatch => "tag mismatch",
        })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} at {:#x}", self.kind, self.address)?;
        if let Some(Block { start, size }) = self.block {
            write!(out, " (block of {size} bytes at {start:#x})")?;
        }
        if let Some(size) = self.claimed_size {
            write!(out, ", freed as {size} bytes")?;
        }
        Ok(())
    }
}
