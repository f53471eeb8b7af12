//! `guarder --symbolize`: copies a log, and gives the frames of its reports their source lines.

mod debug_file;
mod json;
mod sources;
mod text;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use crate::Outcome;
use crate::arguments::Request;
use crate::output::{complain, printable};
pub use debug_file::hex;
pub use sources::{Call, Frame, Sources, demangle};

/// Far more than any report takes. A longer line is copied in pieces.
const LONGEST_ENTRY: u64 = 1 << 20;

pub fn run(request: &Request) -> Outcome {
    let file = match &request.operands[..] {
        [] => None,
        [file] => (file != "-").then_some(Path::new(file)),
        _ => return Err("--symbolize takes one file".into()),
    };
    let name = file.map_or("standard input".into(), |it| printable(it.display()));
    let unreadable = |error| format!("cannot read {name}: {error}");
    let mut input: Box<dyn BufRead> = match file {
        Some(file) => Box::new(BufReader::new(File::open(file).map_err(unreadable)?)),
        None => Box::new(io::stdin().lock()),
    };
    let mut sources = Sources::default();
    while let Some(entry) = next_entry(&mut input).map_err(unreadable)? {
        let text = String::from_utf8_lossy(&entry);
        // Notes wait for the next report, so as not to land in the middle of a backtrace.
        if text.contains("guarder: ") || json::is_report(&text) {
            sources.print_notes();
        }
        let rewritten = match json::is_report(&text) {
            true => json::rewrite(&text, &mut sources),
            false => text::rewrite(&text, &mut sources),
        };
        let written = io::stdout().write_all(rewritten.as_ref().map_or(&entry, |it| it.as_bytes()));
        written.map_err(|error| format!("cannot print: {error}"))?;
    }
    sources.print_notes();
    if sources.is_unused() {
        complain(format_args!("{name} has no backtrace from guarder"));
    }
    Ok(0)
}

/// One line, or all the lines of a JSON object that a tool such as `jq` has spread out.
fn next_entry(input: &mut dyn BufRead) -> io::Result<Option<Vec<u8>>> {
    let mut input = input.take(LONGEST_ENTRY);
    let mut entry = Vec::new();
    while input.read_until(b'\n', &mut entry)? > 0 {
        if entry.starts_with("\u{feff}".as_bytes()) {
            entry.drain(..3);
        }
        if !entry.ends_with(b"\n") && input.limit() > 0 {
            entry.push(b'\n');
        }
        if entry.ends_with(b"\r\n") {
            entry.remove(entry.len() - 2);
        }
        if !is_open_object(&entry) {
            break;
        }
    }
    Ok((!entry.is_empty()).then_some(entry))
}

/// Whether the first line is a lone brace, and the last is that line or is indented further.
fn is_open_object(entry: &[u8]) -> bool {
    let indent = |line: &[u8]| line.len() - line.trim_ascii_start().len();
    let mut lines = entry.split_inclusive(|&byte| byte == b'\n');
    (lines.next().filter(|first| first.trim_ascii() == b"{"))
        .is_some_and(|first| (lines.next_back()).is_none_or(|last| indent(last) > indent(first)))
}
