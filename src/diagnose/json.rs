//! The lines of `log_format=json`. Keys may be added; any other change needs a new version.

use core::fmt::{self, Write};

use super::escape::{Hex, Lossy, Quoted};
use super::frame::{Namer, Place, Program};
use super::signature::Signature;
use super::{Access, Report, Time, Trace};
use crate::sys::{sandbox, task};

const VERSION: u32 = 1;

/// Writes one object and ends its line. `members` writes those after the ones that all lines have.
pub(super) fn write_line(
    out: &mut dyn Write,
    time: Time,
    members: impl FnOnce(&mut dyn Write) -> fmt::Result,
) -> fmt::Result {
    let (program, pid) = (Quoted(Program), sandbox::process());
    write!(out, r#"{{"version":{VERSION},"time":"{time}","#)?;
    write!(out, r#""program":{program},"pid":{pid},"#)?;
    members(out)?;
    out.write_str("}\n")
}

pub(super) fn write_report(out: &mut dyn Write, report: &Report) -> fmt::Result {
    let (fault, signature) = (&report.fault, Signature::of(report));
    write!(out, r#""kind":"{}","signature":"{signature}""#, fault.kind)?;
    write!(out, r#","address":"{:#x}""#, fault.address)?;
    if let Some(block) = fault.block {
        let (start, size) = (block.start, block.size);
        write!(out, r#","block":{{"start":"{start:#x}","size":{size}}}"#)?;
    }
    if let Some(size) = fault.claimed_size {
        write!(out, r#","freed_as":{size}"#)?;
    }
    if fault.late_mark().is_some() {
        out.write_str(r#","found_late":true"#)?;
    }
    match fault.access {
        Some(Access::Read) => out.write_str(r#","access":"read""#)?,
        Some(Access::Write) => out.write_str(r#","access":"write""#)?,
        None => {}
    }
    write!(out, r#","thread":{}"#, report.detected.thread())?;
    let name = &mut [0; _];
    write!(
        out,
        r#","thread_name":{}"#,
        Quoted(Lossy(task::thread_name(name)))
    )?;
    write_trace(out, "detected", &report.detected)?;
    for (event, trace) in [("allocated", &report.allocated), ("freed", &report.freed)] {
        if let Some(trace) = trace {
            write_trace(out, event, trace)?;
        }
    }
    Ok(())
}

pub(super) fn write_trace(out: &mut dyn Write, event: &str, trace: &Trace) -> fmt::Result {
    let mut namer = Namer::default();
    write!(out, r#","{event}":["#)?;
    for (index, &address) in trace.program_frames().iter().enumerate() {
        out.write_str(if index == 0 { "{" } else { ",{" })?;
        let place = Place::of(address);
        write_member(out, "module", place.as_ref())?;
        write_member(
            out,
            "build_id",
            place.as_ref().and_then(Place::build_id).map(Hex),
        )?;
        write!(
            out,
            r#""offset":"{:#x}","#,
            place.map_or(address, |it| it.offset)
        )?;
        match namer.function(address) {
            Some((name, _)) => write!(out, r#""function":{}}}"#, Quoted(name))?,
            None => out.write_str(r#""function":null}"#)?,
        }
    }
    out.write_char(']')
}

fn write_member(out: &mut dyn Write, key: &str, text: Option<impl fmt::Display>) -> fmt::Result {
    match text {
        Some(text) => write!(out, r#""{key}":{},"#, Quoted(text)),
        None => write!(out, r#""{key}":null,"#),
    }
}
