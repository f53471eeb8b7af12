//! A descriptor that is kept from start-up, and that the program may close or reuse at any time.

use core::mem::ManuallyDrop;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::sys::file::{Descriptor, Identity};
use crate::sys::{logging, sandbox};

/// Takes no lock, since a report may come from a signal handler or a child of `fork`.
pub(super) struct Spare {
    /// Zero is none.
    number: AtomicUsize,
    file: Remembered,
    root: Remembered,
}

impl Spare {
    pub const fn new() -> Self {
        Self {
            number: AtomicUsize::new(0),
            file: Remembered::new(),
            root: Remembered::new(),
        }
    }

    /// Keeps a copy of `original`, with a number of `lowest` or more.
    pub fn keep(&self, original: Descriptor, lowest: usize) {
        if let Some(copy) = original.duplicate(lowest).map(ManuallyDrop::new) {
            self.file.set(copy.descriptor().identity());
            self.root.set(logging::root_folder());
            self.number.store(copy.descriptor().0, Relaxed);
        }
    }

    /// `None` also if the program has closed it, and perhaps given its number to another file.
    /// In a sandbox that cannot be asked, so [`Self::verify`] has the last word.
    pub fn get(&self) -> Option<Descriptor> {
        let spare = Descriptor(self.number.load(Relaxed));
        let is_ours = || sandbox::is_entered() || self.file.is(spare.identity());
        (spare.0 != 0 && is_ours()).then_some(spare)
    }

    /// Says whether it is still there, and forgets it if not.
    pub fn verify(&self) -> bool {
        let number = self.get().map_or(0, |spare| spare.0);
        self.number.store(number, Relaxed);
        number != 0
    }

    pub fn has_root_changed(&self) -> bool {
        !self.root.is(logging::root_folder())
    }

    pub fn close(&self) {
        if let Some(spare) = self.get() {
            self.number.store(0, Relaxed);
            spare.close();
        }
    }
}

struct Remembered(AtomicU64, AtomicU64);

impl Remembered {
    const fn new() -> Self {
        Self(AtomicU64::new(0), AtomicU64::new(0))
    }

    fn set(&self, identity: Option<Identity>) {
        let (device, inode) = identity.unwrap_or_default();
        self.0.store(device, Relaxed);
        self.1.store(inode, Relaxed);
    }

    fn is(&self, identity: Option<Identity>) -> bool {
        identity == Some((self.0.load(Relaxed), self.1.load(Relaxed)))
    }
}
