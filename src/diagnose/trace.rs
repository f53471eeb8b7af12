//! Backtraces: taking them, and printing them with function names.

use core::fmt;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicUsize};

use super::Trace;
use super::frame::Namer;
use crate::sys::module::Module;
use crate::sys::task;
use crate::sys::unwind::Frame;

const IS_C_LIBRARY: bool = cfg!(all(feature = "serves-libc", not(feature = "malloc")));

impl Trace {
    /// Starts in the function that this is written in.
    #[inline(always)]
    pub(crate) fn capture() -> Self {
        // The frame must outlast the walk, so this may not become a tail call.
        core::hint::black_box(Self::of(Frame::here().walk()))
    }

    #[inline(never)]
    pub(crate) fn of(walk: impl Iterator<Item = Frame>) -> Self {
        Self::new(
            task::thread_without_asking(),
            walk.map(|frame| frame.instruction()),
        )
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

/// Tells stacks apart within one run.
pub(crate) fn hash(seed: usize, frames: &[usize]) -> usize {
    let mix = |hash: usize, frame: &usize| {
        (hash.rotate_left(23) ^ frame).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    };
    frames.iter().fold(seed, mix)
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
    frames: [AtomicUsize; Trace::DEPTH],
    thread: AtomicU32,
}

impl SharedTrace {
    pub fn set(&self, trace: &Trace) {
        for (place, &frame) in self.frames.iter().zip(trace.frames().iter().chain(&[0])) {
            place.store(frame, Relaxed);
        }
        self.thread.store(trace.thread(), Relaxed);
    }

    pub fn get(&self) -> Option<Trace> {
        let frames = self.frames.iter().map(|frame| frame.load(Relaxed));
        let trace = Trace::new(self.thread.load(Relaxed), frames.take_while(|&it| it != 0));
        (trace.thread() != 0).then_some(trace)
    }
}
