//! The report of leaked blocks.

use core::fmt::{self, Write};

use super::escape::{Printable, ShellWord};
use super::frame::{Namer, Place, Program};
use super::signature::Signature;
use super::{Trace, json};
use crate::sys::task;

/// Leaked blocks that have one stack, or no stack and one size.
pub(crate) struct Leak {
    pub blocks: usize,
    pub bytes: usize,
    /// Whether other leaked blocks point to them.
    pub is_indirect: bool,
    pub allocated: Option<Trace>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct LeakTotal {
    pub blocks: usize,
    pub bytes: usize,
    /// How many of the blocks were in no group that was printed.
    pub not_shown: usize,
    pub lacks_stacks: bool,
}

/// Displays as "1 block" or "2 blocks".
struct Count(usize, &'static str);

impl fmt::Display for Count {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "{} {}{}",
            self.0,
            self.1,
            if self.0 == 1 { "" } else { "s" }
        )
    }
}

impl Leak {
    fn kind(&self) -> &'static str {
        if self.is_indirect {
            "indirect leak"
        } else {
            "direct leak"
        }
    }

    pub(super) fn write_json(&self, out: &mut dyn Write) -> fmt::Result {
        let (kind, Self { blocks, bytes, .. }) = (self.kind(), self);
        let mut signature = Signature::of_text(format_args!("{kind}"));
        match &self.allocated {
            Some(trace) => signature.add_frames(trace),
            None => write!(signature, " {Program} {}", bytes / blocks)?,
        }
        write!(out, r#""kind":"{kind}","signature":"{signature}","#)?;
        write!(out, r#""blocks":{blocks},"bytes":{bytes},"detected":[]"#)?;
        (self.allocated.iter()).try_for_each(|trace| json::write_trace(out, "allocated", trace))
    }
}

impl fmt::Display for Leak {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (bytes, blocks) = (Count(self.bytes, "byte"), Count(self.blocks, "block"));
        write!(out, "guarder: {} of {bytes} in {blocks}", self.kind())?;
        match &self.allocated {
            Some(trace) => write!(out, "\n  allocated in thread {}:\n{trace}", trace.thread()),
            None if self.blocks > 1 => {
                writeln!(out, " of {}", Count(self.bytes / self.blocks, "byte"))
            }
            None => writeln!(out),
        }
    }
}

impl LeakTotal {
    pub(super) fn write_json(self, out: &mut dyn Write) -> fmt::Result {
        let Self {
            blocks,
            bytes,
            not_shown,
            ..
        } = self;
        write!(
            out,
            r#""leaked":{{"blocks":{blocks},"bytes":{bytes},"blocks_not_shown":{not_shown}}}"#
        )
    }
}

impl fmt::Display for LeakTotal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (bytes, blocks) = (Count(self.bytes, "byte"), Count(self.blocks, "block"));
        let (process, program) = (task::process(), Printable(Program));
        write!(
            out,
            "guarder: {bytes} in {blocks} leaked from process {process}, {program}"
        )?;
        if self.not_shown > 0 {
            write!(out, "; {} not shown", Count(self.not_shown, "block"))?;
        }
        if self.lacks_stacks {
            out.write_str("\n  to see where they came from, rerun as: guarder --preset debug")?;
            write!(out, " -o leaks=on {}", ShellWord(program))?;
        }
        writeln!(out)
    }
}

impl Trace {
    /// Whether the name of any frame's function, or the path of its module, `is_wanted`.
    pub(crate) fn has_name(&self, is_wanted: &dyn Fn(&[u8]) -> bool) -> bool {
        let mut namer = Namer::default();
        let is_wanted = |name: &dyn fmt::Display| {
            let mut text = Text([0; _], 0);
            _ = write!(text, "{name}");
            is_wanted(&text.0[..text.1])
        };
        self.program_frames().iter().any(|&address| {
            Place::of(address).is_some_and(|module| is_wanted(&module))
                || namer
                    .function(address)
                    .is_some_and(|(name, _)| is_wanted(&name))
        })
    }
}

/// The start of a name, and its length.
struct Text([u8; 1024], usize);

impl Write for Text {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            *self.0.get_mut(self.1).ok_or(fmt::Error)? = byte;
            self.1 += 1;
        }
        Ok(())
    }
}
