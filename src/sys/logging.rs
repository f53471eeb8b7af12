//! The calls that only a log needs.

use core::ffi::CStr;
use core::mem;

use super::file::{Descriptor, File, Identity};
use super::{Errno, sandbox, signal, syscall};

/// How a log tells one message from the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framing {
    /// It is a file, and has lines.
    Lines,
    /// It is the system log, and each write is a message.
    Datagrams,
    /// It is the system log, and each message ends in a NUL.
    Stream,
}

/// A connection to the system log. A write waits at most a second for room.
pub(crate) fn system_log() -> Option<(File, Framing)> {
    match connect(libc::SOCK_DGRAM) {
        Err(Errno(libc::EPROTOTYPE)) => Some((connect(libc::SOCK_STREAM).ok()?, Framing::Stream)),
        socket => Some((socket.ok()?, Framing::Datagrams)),
    }
}

fn connect(kind: i32) -> Result<File, Errno> {
    const PATH: &[u8] = b"/dev/log";
    let kind = (kind | libc::SOCK_CLOEXEC) as usize;
    let patience = [1_u64, 0];
    // SAFETY: an address is all integers. The kernel only reads it and the `timeval`, whose sizes
    // it is told.
    unsafe {
        let mut address: libc::sockaddr_un = mem::zeroed();
        address.sun_family = libc::AF_UNIX as _;
        (address.sun_path.iter_mut().zip(PATH)).for_each(|(to, &byte)| *to = byte as _);
        let socket = File(syscall(
            libc::SYS_socket,
            [libc::AF_UNIX as usize, kind, 0],
        )?);
        let [level, name] = [libc::SOL_SOCKET, libc::SO_SNDTIMEO].map(|it| it as usize);
        let (value, size) = (patience.as_ptr() as usize, size_of_val(&patience));
        syscall(libc::SYS_setsockopt, [socket.0, level, name, value, size])?;
        let (place, size) = (&raw const address as usize, size_of_val(&address));
        syscall(libc::SYS_connect, [socket.0, place, size])?;
        Ok(socket)
    }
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
    /// Says whether the file took all of `bytes`. One that is full or has no reader makes the kernel
    /// send a signal, which would end the program, so that is caught.
    pub fn write_quietly(self, bytes: &[u8]) -> bool {
        const SIGNALS: [(i32, i32); 2] =
            [(libc::EFBIG, libc::SIGXFSZ), (libc::EPIPE, libc::SIGPIPE)];
        if sandbox::is_entered() {
            return self.write(bytes).is_ok();
        }
        let mask = signal::block(&SIGNALS.map(|(_, signal)| signal));
        let outcome = self.write(bytes);
        for (errno, signal) in SIGNALS {
            if outcome == Err(Errno(errno)) {
                signal::discard(signal);
            }
        }
        mask.map(signal::set_mask);
        outcome.is_ok()
    }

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
