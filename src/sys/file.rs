//! Files.

use core::ffi::CStr;
use core::{mem, slice};

use super::{Errno, syscall};

const WORKING_FOLDER: usize = libc::AT_FDCWD as usize;

/// An open file, closed on drop and on `exec`.
pub(crate) struct File(pub(super) usize);

impl File {
    pub fn for_reading(path: &CStr) -> Result<Self, Errno> {
        Self::open(path, libc::O_RDONLY)
    }

    /// Opens or creates a log that only its owner can read: reports show addresses.
    pub fn for_appending(path: &CStr) -> Result<Self, Errno> {
        let creating = libc::O_WRONLY | libc::O_APPEND | libc::O_CREAT;
        // A log often lies in /tmp, where someone else may have put a link.
        Self::open(path, creating | libc::O_NOFOLLOW)
    }

    /// Fails if anything has that name. Only its owner can read the file.
    pub fn create_new(path: &CStr) -> Result<Self, Errno> {
        Self::open(path, libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL)
    }

    pub fn descriptor(&self) -> Descriptor {
        Descriptor(self.0)
    }

    fn open(path: &CStr, flags: i32) -> Result<Self, Errno> {
        let flags = (flags | libc::O_CLOEXEC | libc::O_NOCTTY | libc::O_NONBLOCK) as usize;
        let arguments = [WORKING_FOLDER, path.as_ptr() as usize, flags, 0o600];
        // SAFETY: the path is a C string.
        unsafe { syscall(libc::SYS_openat, arguments) }.map(Self)
    }

    /// Reads until `buffer` is full or the file ends, and returns the length read.
    pub fn read(&self, buffer: &mut [u8]) -> Result<usize, Errno> {
        let mut length = 0;
        while let Some(rest @ [_, ..]) = buffer.get_mut(length..) {
            let arguments = [self.0, rest.as_mut_ptr() as usize, rest.len()];
            // SAFETY: the kernel writes within `rest`.
            match unsafe { syscall(libc::SYS_read, arguments) } {
                Ok(0) => break,
                Err(Errno(libc::EINTR)) => {}
                read => length += read?,
            }
        }
        Ok(length)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        _ = unsafe { syscall(libc::SYS_close, [self.0]) };
    }
}

/// A device and an inode.
pub(crate) type Identity = (u64, u64);

/// A file descriptor that may be the program's, or closed.
#[derive(Clone, Copy)]
pub(crate) struct Descriptor(pub usize);

impl Descriptor {
    pub const STDERR: Self = Self(2);

    /// Writes as much as the file will take, and fails unless that was all.
    pub fn write(self, mut bytes: &[u8]) -> Result<(), Errno> {
        while !bytes.is_empty() {
            let arguments = [self.0, bytes.as_ptr() as usize, bytes.len()];
            // SAFETY: the kernel only reads the slice.
            match unsafe { syscall(libc::SYS_write, arguments) } {
                Err(Errno(libc::EINTR)) => {}
                Ok(0) => return Err(Errno(libc::ENOSPC)),
                written => bytes = bytes.get(written?..).unwrap_or_default(),
            }
        }
        Ok(())
    }

    /// A second descriptor for the same file, with a number of `lowest` or more.
    pub fn duplicate(self, lowest: usize) -> Option<File> {
        let arguments = [self.0, libc::F_DUPFD_CLOEXEC as usize, lowest];
        // SAFETY: takes no pointer.
        unsafe { syscall(libc::SYS_fcntl, arguments) }
            .ok()
            .map(File)
    }

    /// `None` if it is closed.
    pub fn identity(self) -> Option<Identity> {
        self.status().map(|status| (status.st_dev, status.st_ino))
    }

    pub(super) fn status(self) -> Option<libc::stat> {
        // SAFETY: `stat` is all integers, and on 64-bit Linux has the kernel's layout.
        unsafe {
            let mut status: libc::stat = mem::zeroed();
            syscall(libc::SYS_fstat, [self.0, &raw mut status as usize]).ok()?;
            Some(status)
        }
    }
}

/// A whole file, mapped for reading.
pub(crate) struct Contents {
    start: usize,
    length: usize,
}

impl Contents {
    pub fn of(path: &CStr) -> Option<Self> {
        let file = File::for_reading(path).ok()?;
        let length = file.descriptor().status()?.st_size as usize;
        let (access, sharing) = (libc::PROT_READ as usize, libc::MAP_PRIVATE as usize);
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { syscall(libc::SYS_mmap, [0, length, access, sharing, file.0, 0]) };
        start.ok().map(|start| Self { start, length })
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping lasts until drop.
        unsafe { slice::from_raw_parts(self.start as *const u8, self.length) }
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no longer borrowed.
        _ = unsafe { syscall(libc::SYS_munmap, [self.start, self.length]) };
    }
}

/// Where a symbolic link points, if that fits in `buffer`.
pub(crate) fn read_link<'a>(path: &CStr, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let (start, room) = (buffer.as_mut_ptr() as usize, buffer.len());
    let arguments = [WORKING_FOLDER, path.as_ptr() as usize, start, room];
    // SAFETY: the path is a C string, and the kernel writes within the buffer.
    let length = unsafe { syscall(libc::SYS_readlinkat, arguments) }.ok()?;
    buffer.get(..length).filter(|_| length < room)
}
