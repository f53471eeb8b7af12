//! How many idle bytes to keep from the kernel: the heap's one policy on that.
//!
//! A program that frees memory for good should get it back at once. One that frees and allocates
//! by turns should not pay for page faults each time. So the allowance starts small, grows by twice
//! what was given up and then needed again, and shrinks by a quarter of what is given up.

const LEAST: usize = 512 << 10;

/// It never grows by more than `MOST` bytes.
#[derive(Default, Hash)]
pub(crate) struct Allowance<const MOST: usize> {
    earned: usize,
    /// Bytes that went back to the kernel, and have not been needed again.
    given_up: usize,
}

impl<const MOST: usize> Allowance<MOST> {
    pub fn bytes(&self) -> usize {
        LEAST + self.earned
    }

    pub fn note_given_up(&mut self, bytes: usize) {
        self.given_up = MOST.min(self.given_up + bytes);
        self.earned = self.earned.saturating_sub(bytes / 4);
    }

    /// Notes that `bytes` are being taken from the kernel.
    pub fn note_needed(&mut self, bytes: usize) {
        let again = bytes.min(self.given_up);
        self.given_up -= again;
        self.earned = MOST.min(self.earned + 2 * again);
    }
}
