//! Backtraces: taking them, and printing them with function names.

use core::fmt;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicUsize};

use super::demangle::Name;
use super::symbols::{PROGRAM, Symbols};
use crate::sys::module::Module;
use crate::sys::unwind::Frame;
use crate::sys::{file, task};

const DEPTH: usize = 32;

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

    /// How many frames at the start are the allocator's. They would only push the program's down.
    fn own_frames(&self, namer: &mut Namer) -> usize {
        let mut own = 0;
        for (index, &address) in self.frames().iter().enumerate() {
            match namer.function(address) {
                Some((name, _)) if name.is_in_crate("guarder") => own = index + 1,
                Some((name, _)) if name.is_in_crate("core") => {}
                _ => break,
            }
        }
        own
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut namer = Namer::default();
        let shown = self.frames().iter().skip(self.own_frames(&mut namer));
        for (number, &address) in shown.enumerate() {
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

/// Keeps the last module's file open, since neighbouring frames tend to share it.
#[derive(Default)]
pub(super) struct Namer {
    module: Option<Module>,
    symbols: Option<Symbols>,
}

impl Namer {
    pub fn write_frame(&mut self, out: &mut fmt::Formatter, address: usize) -> fmt::Result {
        if let Some((name, distance)) = self.function(address) {
            write!(out, "{name}+{distance:#x} ")?;
        }
        let Some(module) = Module::containing(address) else {
            return writeln!(out, "({address:#x})");
        };
        let mut buffer = [0; 512];
        let path = match module.path() {
            Some(path) => path.to_bytes(),
            None => file::read_link(PROGRAM, &mut buffer).unwrap_or(b"program"),
        };
        let offset = address.wrapping_sub(module.bias);
        writeln!(out, "({}+{offset:#x})", Printable(path))
    }

    fn function(&mut self, address: usize) -> Option<(Name<'_>, usize)> {
        let module = Module::containing(address)?;
        if self.module.replace(module) != Some(module) {
            self.symbols = Symbols::of(&module);
        }
        let offset = address.wrapping_sub(module.bias);
        let (name, distance) = self.symbols.as_ref()?.function_at(offset)?;
        Some((Name(name), distance))
    }
}

/// Text from outside, which must not be able to start a line of its own in a log.
pub(super) struct Printable<'a>(pub &'a [u8]);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            let invalid = chunk.invalid().iter().map(|_| '?');
            for character in chunk.valid().chars().chain(invalid) {
                let is_control = character.is_ascii_control();
                fmt::Write::write_char(out, if is_control { '?' } else { character })?;
            }
        }
        Ok(())
    }
}
