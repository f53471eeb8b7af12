//! A file in `/proc` that describes this process, and stays open.
//!
//! Opening it for each use would take the lowest descriptor from under the program. It would also
//! fail once the program has run out of descriptors, or has changed its user or its root.

use core::ffi::CStr;

use crate::sys::file::{Descriptor, File, Identity};
use crate::sys::{Errno, syscall, task};

/// The least numbers to try. The first is one that no shell script is likely to choose.
const NUMBERS: [usize; 3] = [614, 100, 10];

pub(super) struct OwnFile {
    pub descriptor: Descriptor,
    identity: Option<Identity>,
    process: u32,
}

impl OwnFile {
    pub fn open(path: &CStr) -> Result<Self, Errno> {
        let low = File::for_reading(path)?;
        let move_up = |least| low.descriptor().duplicate(least);
        let file = NUMBERS.into_iter().find_map(move_up).unwrap_or(low);
        let descriptor = core::mem::ManuallyDrop::new(file).descriptor();
        Ok(Self {
            descriptor,
            identity: descriptor.identity(),
            process: task::process(),
        })
    }

    /// False in a child, and if the program has closed or replaced the descriptor.
    pub fn is_valid(&self) -> bool {
        self.process == task::process() && self.is_open()
    }

    fn is_open(&self) -> bool {
        self.identity.is_some() && self.descriptor.identity() == self.identity
    }
}

impl Drop for OwnFile {
    fn drop(&mut self) {
        if self.is_open() {
            self.descriptor.close();
        }
    }
}

impl Descriptor {
    pub(super) fn read_at(self, offset: usize, into: &mut [u8]) -> Result<usize, Errno> {
        let (start, len) = (into.as_mut_ptr() as usize, into.len());
        // SAFETY: the kernel writes at most the buffer.
        unsafe { syscall(libc::SYS_pread64, [self.0, start, len, offset]) }
    }
}
