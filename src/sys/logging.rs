//! The calls that only a log needs.

use core::ffi::CStr;
use core::mem;
use core::time::Duration;

use super::file::{Descriptor, File, Identity};
use super::syscall;

/// A connection to the system log. A write waits at most a second for room.
pub(crate) fn system_log() -> Option<File> {
    const PATH: &[u8] = b"/dev/log";
    let kind = (libc::SOCK_DGRAM | libc::SOCK_CLOEXEC) as usize;
    let patience = [1_u64, 0];
    // SAFETY: an address is all integers. The kernel only reads it and the `timeval`, whose sizes
    // it is told.
    unsafe {
        let mut address: libc::sockaddr_un = mem::zeroed();
        address.sun_family = libc::AF_UNIX as _;
        (address.sun_path.iter_mut().zip(PATH)).for_each(|(to, &byte)| *to = byte as _);
        let socket = File(syscall(libc::SYS_socket, [libc::AF_UNIX as usize, kind, 0]).ok()?);
        let [level, name] = [libc::SOL_SOCKET, libc::SO_SNDTIMEO].map(|it| it as usize);
        let (value, size) = (patience.as_ptr() as usize, size_of_val(&patience));
        syscall(libc::SYS_setsockopt, [socket.0, level, name, value, size]).ok()?;
        let (place, size) = (&raw const address as usize, size_of_val(&address));
        syscall(libc::SYS_connect, [socket.0, place, size]).ok()?;
        Some(socket)
    }
}

/// The time since the start of 1970.
pub(crate) fn now() -> Duration {
    let mut time = [0_u64; 2];
    let arguments = [libc::CLOCK_REALTIME as usize, time.as_mut_ptr() as usize];
    // SAFETY: a `timespec` is two words.
    _ = unsafe { syscall(libc::SYS_clock_gettime, arguments) };
    Duration::new(time[0], time[1] as u32)
}

pub(crate) fn is_superuser() -> bool {
    // SAFETY: the call takes no argument.
    unsafe { syscall(libc::SYS_geteuid, []) == Ok(0) }
}

/// The working directory, if its path fits in `buffer`.
pub(crate) fn working_folder(buffer: &mut [u8]) -> Option<&[u8]> {
    let arguments = [buffer.as_mut_ptr() as usize, buffer.len()];
    // SAFETY: the kernel writes within the buffer.
    unsafe { syscall(libc::SYS_getcwd, arguments) }.ok()?;
    let path = CStr::from_bytes_until_nul(buffer).ok()?.to_bytes();
    path.starts_with(b"/").then_some(path)
}

/// Changes when the process changes its root.
pub(crate) fn root_folder() -> Option<Identity> {
    File::for_reading(c"/").ok()?.descriptor().identity()
}

impl Descriptor {
    pub fn close(self) {
        drop(File(self.0));
    }

    pub fn is_null_device(self) -> bool {
        self.status().is_some_and(|it| {
            it.st_mode & libc::S_IFMT == libc::S_IFCHR && it.st_rdev == libc::makedev(1, 3)
        })
    }

    /// Whether it is a regular file that has not been deleted.
    pub fn is_named_file(self) -> bool {
        (self.status())
            .is_some_and(|it| it.st_mode & libc::S_IFMT == libc::S_IFREG && it.st_nlink > 0)
    }
}
