//! Tells whether the loader will pass over a preloaded library for a given program.

use std::env;
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::Read;
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use libc::{Elf64_Ehdr, Elf64_Phdr};

use crate::sys;

/// How many scripts the kernel follows to reach an executable.
const NESTED_SCRIPTS: usize = 4;
/// How much of a file the kernel reads to learn its kind.
const HEAD_BYTES: u64 = 256;

/// `None` also if the program cannot be examined.
pub fn why_unprotected(program: &OsStr) -> Option<String> {
    let path = executable(locate(program)?);
    Some(format!("{} {}", path.display(), obstacle(&path)?))
}

/// The program itself, or for a script its interpreter.
pub fn executable(mut path: PathBuf) -> PathBuf {
    for _ in 0..NESTED_SCRIPTS {
        match interpreter(&path) {
            Some(next) => path = next,
            None => break,
        }
    }
    path
}

/// Searches as `execvp` does.
pub fn locate(program: &OsStr) -> Option<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Some(program.into());
    }
    let folders = env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    let mut candidates = env::split_paths(&folders).map(|folder| folder.join(program));
    candidates.find(|path| mode(path).is_some_and(|mode| mode & 0o111 != 0))
}

fn mode(path: &Path) -> Option<u32> {
    let file = path.metadata().ok()?;
    file.is_file().then_some(file.mode())
}

/// Opens regular files only: a FIFO would block.
fn open(path: &Path) -> Option<File> {
    mode(path).and_then(|_| File::open(path).ok())
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut head = Vec::new();
    open(script)?.take(HEAD_BYTES).read_to_end(&mut head).ok()?;
    let line = head.strip_prefix(b"#!")?.trim_ascii_start();
    let path = line.split(u8::is_ascii_whitespace).next()?;
    Some(OsStr::from_bytes(path).into())
}

fn obstacle(executable: &Path) -> Option<&'static str> {
    if mode(executable)? & (libc::S_ISUID | libc::S_ISGID) != 0 {
        return Some(
            "is setuid or setgid, and ignores LD_PRELOAD when that changes its privileges",
        );
    }
    if sys::has_capabilities(executable) {
        return Some("has capabilities, and ignores LD_PRELOAD when that changes its privileges");
    }
    let elf = open(executable)?;
    if field(&elf, 0)? != *b"\x7fELF" {
        return None;
    }
    if architecture(&elf)? != architecture(&open(&env::current_exe().ok()?)?)? {
        return Some("is built for another architecture");
    }
    let named = named_loader(&elf)?;
    let loader = named.as_deref().unwrap_or(executable).file_name()?;
    let is_musl = loader.as_bytes().starts_with(b"ld-musl");
    if named.is_none() && !is_musl && !loader.as_bytes().starts_with(b"ld-linux") {
        return Some("is statically linked");
    }
    (is_musl != cfg!(target_env = "musl")).then_some("is built for another C library")
}

fn architecture(elf: &File) -> Option<([u8; 1], [u8; 2])> {
    let machine = field(elf, offset_of!(Elf64_Ehdr, e_machine))?;
    Some((field(elf, libc::EI_CLASS)?, machine))
}

/// The inner value is `None` for a static program, and for a loader itself.
fn named_loader(elf: &File) -> Option<Option<PathBuf>> {
    let table = usize::from_ne_bytes(field(elf, offset_of!(Elf64_Ehdr, e_phoff))?);
    let count = u16::from_ne_bytes(field(elf, offset_of!(Elf64_Ehdr, e_phnum))?);
    for index in 0..usize::from(count) {
        let segment = table.checked_add(index * size_of::<Elf64_Phdr>())?;
        if u32::from_ne_bytes(field(elf, segment)?) == libc::PT_INTERP {
            let start = field(elf, segment + offset_of!(Elf64_Phdr, p_offset))?;
            let mut path = [0; libc::PATH_MAX as usize];
            let len = elf.read_at(&mut path, u64::from_ne_bytes(start)).ok()?;
            let path = CStr::from_bytes_until_nul(&path[..len]).ok()?;
            return Some(Some(OsStr::from_bytes(path.to_bytes()).into()));
        }
    }
    Some(None)
}

fn field<const N: usize>(file: &File, offset: usize) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset as u64).ok()?;
    Some(bytes)
}
