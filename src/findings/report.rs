//! A fault with its backtraces.

use core::time::Duration;

use super::Fault;

/// A fault, and the code that was involved. Displays as guarder prints it.
///
/// It holds addresses and offsets, and never the contents of memory.
///
/// ```
/// use guarder::{FaultKind, Guarder, Report};
///
/// #[global_allocator]
/// static ALLOCATOR: Guarder = Guarder::new();
///
/// fn on_fault(report: &Report) {
///     if let (FaultKind::DoubleFree, Some(first)) = (report.fault.kind, &report.freed) {
///         eprintln!("first freed by thread {}:\n{first}", first.thread());
///     }
/// }
/// ALLOCATOR.set_fault_hook(Some(on_fault));
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// What was found.
    pub fault: Fault,
    /// Where it was found.
    pub detected: Trace,
    /// Where the block was allocated, if it was [sampled](crate::Options::sample).
    pub allocated: Option<Trace>,
    /// Where a sampled block was freed, if that was before the fault.
    pub freed: Option<Trace>,
    /// Since the start of 1970.
    pub(crate) time: Duration,
}

/// Where a thread was. Displays as one line for each frame, and allocates nothing to do so.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    frames: [usize; Self::DEPTH],
    count: u32,
    thread: u32,
}

impl Trace {
    pub(crate) const DEPTH: usize = 32;

    pub(crate) fn new(thread: u32, instructions: impl Iterator<Item = usize>) -> Self {
        let mut trace = Self {
            thread,
            ..Self::default()
        };
        for (place, instruction) in trace.frames.iter_mut().zip(instructions) {
            *place = instruction;
            trace.count += 1;
        }
        trace
    }

    /// Up to 32 code addresses, innermost first. Each lies within its call, ready for `addr2line`.
    pub fn frames(&self) -> &[usize] {
        self.frames.get(..self.count as usize).unwrap_or_default()
    }

    /// The kernel's number for the thread.
    pub fn thread(&self) -> u32 {
        self.thread
    }
}
