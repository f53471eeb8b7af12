//! The full report of a fault.

use core::fmt;

use super::escape::{Lossy, Printable, ShellWord};
use super::frame::Program;
use super::signature::Signature;
use super::{FaultKind, Report, Time};
use crate::sys::{sandbox, task};

impl Report {
    /// All but the first line. Unlike that line, this needs system calls and reads files.
    pub(super) fn write_details(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        self.fault.write_bytes_concerned(out)?;
        let (time, program, signature) = (Time(self.time), Printable(Program), Signature::of(self));
        writeln!(out, "  signature {signature}, at {time} in {program}")?;
        let (process, thread) = (sandbox::process(), self.detected.thread());
        write!(out, "  detected in process {process}, thread {thread}")?;
        if thread == task::thread_without_asking() {
            write!(
                out,
                " \"{}\"",
                Printable(Lossy(task::thread_name(&mut [0; _])))
            )?;
        }
        write!(out, ":\n{}", self.detected)?;
        for (event, trace) in [("freed", &self.freed), ("allocated", &self.allocated)] {
            if let Some(trace) = trace {
                write!(out, "  {event} in thread {}:\n{trace}", trace.thread())?;
            }
        }
        self.write_next_run(out)
    }

    /// The command that shows what this report could not, if there is one.
    fn write_next_run(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        let fault = &self.fault;
        let was_found_late = fault.changed.is_some();
        let purpose = match (was_found_late, fault.block, &self.allocated) {
            (true, ..) if fault.kind != FaultKind::WriteAfterFree || self.allocated.is_none() => {
                self.write_way_round_the_kernel(out)?;
                "stop at the faulty access"
            }
            (_, Some(_), None) => "see where the block came from",
            _ => return Ok(()),
        };
        write!(out, "  to {purpose}, rerun as: guarder --preset debug")?;
        match fault.kind {
            FaultKind::Underflow => out.write_str(" -o guard_side=before")?,
            FaultKind::Overflow => {
                out.write_str(" -o guard_side=after")?;
                // The most alignment that leaves no gap, since some programs rely on it.
                let size = fault.block.map_or(1, |block| block.size);
                if !size.is_multiple_of(16) {
                    write!(out, " -o guard_align={}", 1 << size.trailing_zeros())?;
                }
            }
            _ => {}
        }
        writeln!(out, " {}", ShellWord(Printable(Program)))
    }

    /// A guard page fails a system call, and raises no signal. With the guard on the far side, the
    /// damage is found as it was here, but in a block that has a history.
    fn write_way_round_the_kernel(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        let way = match (self.fault.kind, &self.allocated) {
            (FaultKind::Overflow, None) => "guard_side=before shows where the block came from",
            (FaultKind::Underflow, None) => "guard_side=after shows where the block came from",
            _ => "strace -k shows the call that gives EFAULT or too few bytes",
        };
        writeln!(
            out,
            "  if the run below reports nothing, a system call made the write: {way}"
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "guarder: {}", self.fault)?;
        self.write_details(out)
    }
}
