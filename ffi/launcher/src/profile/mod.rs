//! `guarder --profile`: reads heap profiles from processes or files, names their functions, and
//! writes their sum as a pprof file, as text or as a flame graph.

mod names;
mod pprof;
mod views;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;

use crate::Outcome;
use crate::arguments::{Format, Request};
use crate::output::{complain, mebibytes, printable};
use crate::status::process::{Process, Unreadable};
use crate::symbolize::Call;

/// Sixteen times what the library can write.
const LONGEST_FILE: u64 = 256 << 20;
/// The function under which the library counts what it had no room for.
const DROPPED: &str = "[dropped samples]";

#[derive(Default)]
struct Profile {
    /// The mean bytes between samples.
    interval: u64,
    /// A regular expression for the allocator's own functions.
    own_frames: String,
    mappings: Vec<Mapping>,
    locations: Vec<Location>,
    stacks: Vec<Stack>,
}

/// Code that lay at `start` in a process, and lies at `offset` in its file.
struct Mapping {
    start: u64,
    end: u64,
    offset: u64,
    path: PathBuf,
    build_id: String,
    /// The folder in `/proc` of a process that is running.
    process: Option<PathBuf>,
}

struct Location {
    mapping: Option<usize>,
    address: u64,
    /// Innermost first. Empty if nothing is known.
    calls: Vec<Call>,
}

struct Stack {
    /// Innermost first.
    locations: Vec<usize>,
    allocated: Amount,
    live: Amount,
}

#[derive(Clone, Copy, Default)]
struct Amount {
    blocks: u64,
    bytes: u64,
}

pub fn run(request: &Request) -> Outcome {
    if request.operands.is_empty() {
        return Err("--profile needs a process ID or a file".into());
    }
    let mut profile = Profile::default();
    for operand in &request.operands {
        let added = match operand.to_str().and_then(|it| it.parse().ok()) {
            Some(pid) => {
                add_process(&mut profile, pid).map_err(|it| format!("process {pid}: {it}"))
            }
            None => {
                add_file(&mut profile, operand).map_err(|it| format!("{}: {it}", operand.display()))
            }
        };
        added.map_err(printable)?;
    }
    names::look_up(&mut profile);
    if let dropped @ 1.. = profile.dropped_bytes() {
        complain(format_args!(
            "the profile ran out of room, and dropped the samples of {}; give profile= a larger size",
            mebibytes(dropped)
        ));
    }
    let output = match request.format {
        Format::Pprof => pprof::encode(&profile),
        Format::Svg => views::flame_graph(&profile, request.allocated),
        _ => Ok(views::text(&profile, request.allocated).into()),
    };
    let written = output.and_then(|bytes| {
        let mut stdout = io::stdout();
        stdout.write_all(&bytes).and_then(|()| stdout.flush())
    });
    written.map_err(|error| format!("cannot write the profile: {error}"))?;
    Ok(0)
}

fn add_process(profile: &mut Profile, pid: u32) -> Result<(), String> {
    let process = Process::read(pid).map_err(|it| it.to_string())?;
    // A Rust program may have its own copy of guarder, and another one preloaded for its C code.
    let addresses: Vec<_> = process.records.iter().flat_map(|it| it.profile).collect();
    if process.records.is_empty() {
        return Err("guarder is not loaded".into());
    } else if addresses.is_empty() {
        return Err("it keeps no heap profile; start it with the option profile=on".into());
    }
    for address in addresses {
        let bytes = copy(&process.memory, address).map_err(|it| it.to_string())?;
        pprof::decode(
            &bytes,
            Some(&Path::new("/proc").join(pid.to_string())),
            profile,
        )?;
    }
    Ok(())
}

/// The library keeps a length and then a file, which is valid up to that length at any moment.
fn copy(memory: &File, address: u64) -> Result<Vec<u8>, Unreadable> {
    let mut length = [0; 8];
    memory.read_exact_at(&mut length, address)?;
    let length = Some(u64::from_le_bytes(length)).filter(|&it| it <= LONGEST_FILE);
    let mut bytes = vec![0; length.ok_or(Unreadable::Damaged)? as usize];
    memory.read_exact_at(&mut bytes, address + 8)?;
    Ok(bytes)
}

fn add_file(profile: &mut Profile, path: &OsStr) -> Result<(), String> {
    let mut bytes = match path == "-" {
        true => read_all(io::stdin()),
        false => File::open(path).and_then(read_all),
    };
    if let Ok(zipped @ [0x1f, 0x8b, ..]) = bytes.as_deref() {
        bytes = read_all(MultiGzDecoder::new(zipped));
    }
    pprof::decode(&bytes.map_err(|it| it.to_string())?, None, profile)
}

fn read_all(input: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match input.take(LONGEST_FILE + 1).read_to_end(&mut bytes)? as u64 {
        ..=LONGEST_FILE => Ok(bytes),
        _ => Err(io::Error::other("it is over 256 MiB")),
    }
}

impl Profile {
    fn dropped_bytes(&self) -> u64 {
        let is_dropped = |stack: &&Stack| {
            let mut calls = (stack.locations.iter()).flat_map(|&it| &self.locations[it].calls);
            calls.next().is_some_and(|call| call.function == DROPPED)
        };
        let dropped = self.stacks.iter().filter(is_dropped);
        dropped.map(|it| it.allocated).sum::<Amount>().bytes
    }
}

impl std::iter::Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), |sum, it| Self {
            blocks: sum.blocks.saturating_add(it.blocks),
            bytes: sum.bytes.saturating_add(it.bytes),
        })
    }
}
