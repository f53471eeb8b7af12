//! Backtraces: taking them, and printing them with function names.

use core::fmt;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicUsize};

use super::frame::Namer;
use crate::sys::module::Module;
use crate::sys::task;
use crate::sys::unwind::Frame;

const DEPTH: usize = 32;
const IS_C_LIBRARY: bool = cfg!(all(feature = "serves-libc", not(feature = "malloc")));

/// Where a thread was. Displays as one line for each frame, and allocates nothing to do so.
///
/// ```
/// fn describe(trace: &guarder::Trace) -> String {
///     format!("thread {}, {} frames:\n{trace}", trace.thread(), trace.frames().len())
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    frames: [usize; DEPTH],
    count: u32,
    thread: u32,
}

impl Trace {
    /// Starts in the function that this is written in.
    #[inline(always)]
    pub(crate) fn capture() -> Self {
        // The frame must outlast the walk, so this may not become a tail call.
        core::hint::black_box(Self::of(Frame::here().walk()))
    }

    #[inline(never)]
    pub(crate) fn of(walk: impl Iterator<Item = Frame>) -> Self {
        Self::new(task::thread(), walk.map(|frame| frame.instruction()))
    }

    pub(super) fn new(thread: u32, instructions: impl Iterator<Item = usize>) -> Self {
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
    ///
    /// ```
    /// fn outermost(trace: &guarder::Trace) -> Option<usize> {
    ///     trace.frames().last().copied()
    /// }
    /// ```
    pub fn frames(&self) -> &[usize] {
        self.frames.get(..self.count as usize).unwrap_or_default()
    }

    /// The kernel's number for the thread.
    ///
    /// ```
    /// fn is_main(trace: &guarder::Trace) -> bool {
    ///     trace.thread() == std::process::id()
    /// }
    /// ```
    pub fn thread(&self) -> u32 {
        self.thread
    }

    /// The frames without the allocator's at the start, which would only push the program's down.
    pub(super) fn program_frames(&self) -> &[usize] {
        // `libguarder.so` is all ours, and so needs no names: its file may be stripped or out of reach.
        let library = Module::containing(Self::program_frames as *const () as usize)
            .filter(|ours| IS_C_LIBRARY && ours.path().is_some());
        let (mut namer, mut own) = (Namer::default(), 0);
        for (index, &address) in self.frames().iter().enumerate() {
            if library.is_some() && Module::containing(address) == library {
                own = index + 1;
                continue;
            }
            match namer.function(address) {
                Some((name, _)) if name.is_in_crate("guarder") => own = index + 1,
                Some((name, _)) if name.is_in_crate("core") => {}
                _ => break,
            }
        }
        &self.frames()[own..]
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut namer = Namer::default();
        for (number, &address) in self.program_frames().iter().enumerate() {
            write!(out, "    #{number} ")?;
            namer.write_frame(out, address)?;
        }
        Ok(())
    }
}

/// Where a sampled block was allocated and freed.
#[derive(Default)]
pub(crate) struct History {
    pub allocated: SharedTrace,
    pub freed: SharedTrace,
}

impl History {
    pub fn clear(&self) {
        self.allocated.thread.store(0, Relaxed);
        self.freed.thread.store(0, Relaxed);
    }
}

/// A trace, or none. A reader that races with a writer gets frames of both, which is harmless.
#[derive(Default)]
pub(crate) struct SharedTrace {
    /// Ends at the first zero.
    frames: [AtomicUsize; DEPTH],
    thread: AtomicU32,
}

impl SharedTrace {
    pub fn set(&self, trace: &Trace) {
        for (place, &frame) in self.frames.iter().zip(&trace.frames) {
            place.store(frame, Relaxed);
        }
        self.thread.store(trace.thread, Relaxed);
    }

    pub fn get(&self) -> Option<Trace> {
        let frames = self.frames.iter().map(|frame| frame.load(Relaxed));
        let trace = Trace::new(self.thread.load(Relaxed), frames.take_while(|&it| it != 0));
        (trace.thread != 0).then_some(trace)
    }
}
