//! Finds the status records in a running process, through `/proc` and without stopping it.

use std::collections::HashSet;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{fmt, io};

use super::record::{self, Record};

/// The writable data of all of a process's modules is seldom a hundredth of this.
const MOST_DATA: u64 = 1 << 30;
const MOST_RECORDS: usize = 1024;
const CHUNK: u64 = 64 << 10;

pub struct Process {
    pub program: String,
    pub resident_bytes: u64,
    /// One for each copy of guarder.
    pub records: Vec<Record>,
    pub memory: File,
}

pub enum Unreadable {
    Missing,
    NoMemory,
    Forbidden,
    TooLarge,
    Damaged,
    Version(u64),
    Other(io::Error),
}

/// A line of `/proc/PID/maps` that belongs to a file.
struct Mapping<'a> {
    addresses: Range<u64>,
    permissions: &'a str,
    /// The device and the inode.
    file: (&'a str, &'a str),
}

impl Process {
    pub fn read(pid: u32) -> Result<Self, Unreadable> {
        // A process lives on after its first thread has ended, and then only the others show its memory.
        for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
            match Self::read_through(&thread?.path()) {
                Err(Unreadable::Missing | Unreadable::NoMemory) => {}
                outcome => return outcome,
            }
        }
        Err(Unreadable::NoMemory)
    }

    fn read_through(thread: &Path) -> Result<Self, Unreadable> {
        let read =
            |name| fs::read(thread.join(name)).map(|it| String::from_utf8_lossy(&it).into_owned());
        let resident_pages = read("statm")?
            .split(' ')
            .nth(1)
            .and_then(|it| it.parse::<u64>().ok());
        let program = fs::read_link(thread.join("exe"))?;
        // This descriptor stays with one program's memory, and reads nothing once that is gone.
        let memory = File::open(thread.join("mem"))?;
        let maps = read("maps")?;
        let mappings: Vec<_> = maps.lines().filter_map(Mapping::parse).collect();
        let headers =
            program_headers(&fs::read(thread.join("auxv"))?).ok_or(Unreadable::NoMemory)?;
        let executable = mappings.iter().find(|it| it.addresses.contains(&headers));

        let code = mappings.iter().filter(|it| it.permissions.contains('x'));
        let modules: HashSet<_> = code.chain(executable).map(|it| it.file).collect();
        let data =
            (mappings.iter()).filter(|it| it.permissions == "rw-p" && modules.contains(&it.file));
        if data
            .clone()
            .map(|it| it.addresses.end - it.addresses.start)
            .sum::<u64>()
            > MOST_DATA
        {
            return Err(Unreadable::TooLarge);
        }
        let mut records = Vec::new();
        for mapping in data {
            let is_in_executable = executable.is_some_and(|it| it.file == mapping.file);
            for address in find_records(&memory, &mapping.addresses)? {
                let mut bytes = [0; record::SIZE];
                memory.read_exact_at(&mut bytes, address)?;
                records.push(Record::parse(&bytes, is_in_executable)?);
                if records.len() > MOST_RECORDS {
                    return Err(Unreadable::Damaged);
                }
            }
        }
        // A process that ended meanwhile has left a list of mappings that is cut short.
        memory.read_exact_at(&mut [0], headers)?;
        Ok(Self {
            program: program.to_string_lossy().into(),
            resident_bytes: resident_pages.unwrap_or(0) * crate::sys::page_size(),
            records,
            memory,
        })
    }
}

/// The address of the executable's program headers, from the auxiliary vector.
fn program_headers(auxv: &[u8]) -> Option<u64> {
    // A 32-bit program's words are shorter.
    [8, 4].into_iter().find_map(|word| {
        let mut entries = auxv.chunks_exact(2 * word).map(|it| it.split_at(word));
        let (_, value) = entries.find(|(key, _)| record::number(key) == libc::AT_PHDR)?;
        Some(record::number(value))
    })
}

fn find_records(memory: &File, addresses: &Range<u64>) -> Result<Vec<u64>, Unreadable> {
    let (mut found, mut buffer) = (Vec::new(), vec![0; CHUNK as usize]);
    for start in addresses.clone().step_by(CHUNK as usize) {
        let chunk = &mut buffer[..CHUNK.min(addresses.end - start) as usize];
        let length = match memory.read_at(chunk, start) {
            // The module has just been unloaded, or its file cut short.
            Err(error) if error.raw_os_error() == Some(libc::EIO) => break,
            length => length?,
        };
        let places = (start..)
            .step_by(record::ALIGNMENT)
            .zip(chunk[..length].chunks(record::ALIGNMENT));
        found.extend(
            places
                .filter(|(_, bytes)| bytes.starts_with(record::MAGIC))
                .map(|it| it.0),
        );
    }
    Ok(found)
}

impl<'a> Mapping<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.split(' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let address = |text| u64::from_str_radix(text, 16).ok();
        let mapping = Self {
            addresses: address(start)?..address(end)?,
            permissions: fields.next()?,
            file: (fields.nth(1)?, fields.next()?),
        };
        (mapping.file.1 != "0").then_some(mapping)
    }
}

impl From<io::Error> for Unreadable {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Missing,
            io::ErrorKind::PermissionDenied => Self::Forbidden,
            io::ErrorKind::UnexpectedEof => Self::NoMemory,
            _ if error.raw_os_error() == Some(libc::ESRCH) => Self::NoMemory,
            _ => Self::Other(error),
        }
    }
}

impl fmt::Display for Unreadable {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Missing => write!(out, "there is no such process"),
            Self::NoMemory => write!(out, "it has exited, or is a kernel thread"),
            Self::Forbidden => write!(
                out,
                "permission denied; reading it takes a debugger's rights, so try as root"
            ),
            Self::TooLarge => write!(
                out,
                "its modules have over 1 GiB of data, which is too much to search"
            ),
            Self::Damaged => write!(out, "its status record is damaged"),
            Self::Version(version) => write!(
                out,
                "its status record has version {version}; it is damaged, or needs a newer guarder command"
            ),
            Self::Other(error) => write!(out, "cannot read its memory: {error}"),
        }
    }
}
