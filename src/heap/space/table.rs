//! A growing array whose entries never move.

use core::marker::PhantomData;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicUsize};

use super::Arena;

const FIRST_CHUNK: usize = 8;
const CHUNKS: usize = 23;

/// Each chunk is twice the one before. Entries may be read while another is being added.
pub(crate) struct Table<T> {
    len: AtomicUsize,
    chunks: [AtomicPtr<T>; CHUNKS],
    owns: PhantomData<T>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            len: AtomicUsize::new(0),
            chunks: [const { AtomicPtr::new(core::ptr::null_mut()) }; CHUNKS],
            owns: PhantomData,
        }
    }
}

impl<T> Table<T> {
    pub fn len(&self) -> usize {
        self.len.load(Acquire)
    }

    /// The chunk of entry `index`, and its place there.
    #[inline]
    fn locate(index: usize) -> (usize, usize) {
        let level = (index + FIRST_CHUNK).ilog2();
        let chunk = level - FIRST_CHUNK.ilog2();
        (chunk as usize, index + FIRST_CHUNK - (1 << level))
    }

    #[inline]
    fn entry(&self, index: usize) -> Option<*mut T> {
        let (chunk, place) = (index < self.len()).then(|| Self::locate(index))?;
        Some(self.chunks.get(chunk)?.load(Relaxed).wrapping_add(place))
    }

    pub fn get(&self, index: usize) -> Option<&T> {
        // SAFETY: entries below `len` were written before `len` passed them.
        self.entry(index).map(|entry| unsafe { &*entry })
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (0..).map_while(|index| self.get(index))
    }

    /// Returns the new entry's index.
    ///
    /// # Safety
    /// No other thread is adding an entry.
    pub unsafe fn push_shared(&self, value: T, arena: &Arena) -> Option<usize> {
        let index = self.len();
        let (chunk, place) = Self::locate(index);
        let entries = self.chunks.get(chunk)?;
        if entries.load(Relaxed).is_null() {
            let bytes = (FIRST_CHUNK << chunk) * size_of::<T>();
            let fresh = arena.allocate_aligned(bytes, align_of::<T>())?;
            entries.store(fresh.cast().as_ptr(), Relaxed);
        }
        // SAFETY: the place is inside the chunk, and no reader looks past `len`.
        unsafe { entries.load(Relaxed).add(place).write(value) };
        self.len.store(index + 1, Release);
        Some(index)
    }
}
