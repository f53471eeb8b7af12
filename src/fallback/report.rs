//! The types that a fault hook names. No fault is ever found on this target.

#![allow(missing_docs, reason = "documented where guarder runs")]

use core::fmt;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    pub fault: Fault,
    pub detected: Trace,
    pub allocated: Option<Trace>,
    pub freed: Option<Trace>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    pub kind: FaultKind,
    pub address: usize,
    pub block: Option<Block>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    DoubleFree,
    InvalidFree,
    Overflow,
    Underflow,
    WriteAfterFree,
    UseAfterFree,
    SizeMismatch,
    FamilyMismatch,
    MetadataCorruption,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    pub start: usize,
    pub size: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    thread: u32,
}

impl Trace {
    pub fn frames(&self) -> &[usize] {
        &[]
    }

    pub fn thread(&self) -> u32 {
        self.thread
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "guarder: {}", self.fault)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} at {:#x}", self.kind, self.address)
    }
}

impl fmt::Display for FaultKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::DoubleFree => "double free",
            Self::InvalidFree => "invalid free",
            Self::Overflow => "heap overflow",
            Self::Underflow => "heap underflow",
            Self::WriteAfterFree => "write after free",
            Self::UseAfterFree => "use after free",
            Self::SizeMismatch => "size mismatch",
            Self::FamilyMismatch => "family mismatch",
            Self::MetadataCorruption => "metadata corruption",
        })
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }
}
