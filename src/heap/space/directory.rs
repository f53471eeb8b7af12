//! A hash table that only grows, for integer keys. Its values never move.

use core::ptr::NonNull;

use super::Arena;

const FIRST_CAPACITY: usize = 32;

pub(crate) struct Directory<T: 'static> {
    /// Empty, or a power of two long and at most half full. A collision takes the next entry.
    entries: &'static mut [Entry<T>],
    count: usize,
}

// SAFETY: the values belong to the directory, not to a thread.
unsafe impl<T: Send> Send for Directory<T> {}

struct Entry<T> {
    key: u32,
    value: Option<NonNull<T>>,
}

impl<T> Default for Directory<T> {
    fn default() -> Self {
        Self {
            entries: &mut [],
            count: 0,
        }
    }
}

impl<T: Default> Directory<T> {
    /// The entry of `key`, or else the vacant one where it belongs.
    #[inline(always)]
    fn probe(&mut self, key: u32) -> Option<&mut Entry<T>> {
        let mask = self.entries.len().checked_sub(1)?;
        // Fibonacci hashing, which spreads out keys of any stride.
        let mut index = (key.wrapping_mul(0x9e37_79b9) as usize * self.entries.len()) >> 32;
        loop {
            let entry = &self.entries[index & mask];
            if entry.key == key || entry.value.is_none() {
                return Some(&mut self.entries[index & mask]);
            }
            index += 1;
        }
    }

    pub fn get_mut(&mut self, key: u32) -> Option<&mut T> {
        // SAFETY: values last as long as the arena, and are borrowed as the directory is.
        Some(unsafe { self.probe(key)?.value?.as_mut() })
    }

    /// The value for `key`, made with its default if there is none.
    #[inline]
    pub fn entry(&mut self, key: u32, arena: &Arena) -> Option<&mut T> {
        let found = self.probe(key).and_then(|entry| entry.value);
        // SAFETY: as in `get_mut`.
        Some(unsafe { found.or_else(|| self.insert(key, arena))?.as_mut() })
    }

    #[cold]
    fn insert(&mut self, key: u32, arena: &Arena) -> Option<NonNull<T>> {
        if 2 * self.count >= self.entries.len() {
            self.grow(arena)?;
        }
        let value = Some(arena.keep(T::default())?.into());
        *self.probe(key)? = Entry { key, value };
        self.count += 1;
        value
    }

    fn grow(&mut self, arena: &Arena) -> Option<()> {
        let capacity = FIRST_CAPACITY.max(2 * self.entries.len());
        let fresh = arena.allocate(capacity * size_of::<Entry<T>>())?.cast();
        // SAFETY: the memory is fresh, and its zeroes are vacant entries.
        let fresh = unsafe { NonNull::slice_from_raw_parts(fresh, capacity).as_mut() };
        for &mut Entry { key, value } in core::mem::replace(&mut self.entries, fresh) {
            if value.is_some() {
                *self.probe(key)? = Entry { key, value };
            }
        }
        Some(())
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        // SAFETY: as in `get_mut`, and each value has one entry.
        (self.entries.iter()).filter_map(|entry| Some(unsafe { entry.value?.as_mut() }))
    }
}
