//! Text for a file descriptor, with no allocation and no stdio.

use core::fmt;

use super::file::Descriptor;

/// Gathers text, so that it reaches its file in few writes. Flushes when dropped.
pub(crate) struct Output {
    descriptor: Descriptor,
    pending: [u8; 1024],
    len: usize,
}

impl Output {
    pub const fn stderr() -> Self {
        Self::to(Descriptor::STDERR)
    }

    pub const fn to(descriptor: Descriptor) -> Self {
        Self {
            descriptor,
            pending: [0; _],
            len: 0,
        }
    }

    fn flush(&mut self) {
        self.descriptor.write_quietly(&self.pending[..self.len]);
        self.len = 0;
    }
}

impl fmt::Write for Output {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            if self.len == self.pending.len() {
                self.flush();
            }
            self.pending[self.len] = byte;
            self.len += 1;
        }
        Ok(())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.flush();
    }
}
