//! A `Vec` in the arena, which grows only when it is told to.

use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::Arena;

pub(crate) struct Stack<T> {
    /// The first `len` are written.
    items: NonNull<T>,
    len: u32,
    capacity: u32,
}

// SAFETY: the items belong to the stack, not to a thread.
unsafe impl<T: Send> Send for Stack<T> {}

/// The proof that a stack has room for one more.
pub(crate) struct Room<'a, T>(&'a mut Stack<T>);

impl<T> Default for Stack<T> {
    fn default() -> Self {
        Self {
            items: NonNull::dangling(),
            len: 0,
            capacity: 0,
        }
    }
}

impl<T> Stack<T> {
    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// On `None` nothing has changed.
    #[inline]
    pub fn grow_to(&mut self, capacity: usize, arena: &Arena) -> Option<()> {
        if capacity > self.capacity() {
            let items = arena.allocate(capacity * size_of::<T>())?.cast();
            // SAFETY: the memory is fresh and longer, and the old items are not read again.
            unsafe { self.items.copy_to_nonoverlapping(items, self.len()) };
            (self.items, self.capacity) = (items, capacity.try_into().ok()?);
        }
        Some(())
    }

    pub fn room(&mut self) -> Option<Room<'_, T>> {
        (self.len < self.capacity).then_some(Room(self))
    }

    /// As `room`, but doubles a full stack.
    pub fn make_room(&mut self, arena: &Arena) -> Option<Room<'_, T>> {
        self.grow_to((self.len() + 1).next_power_of_two().max(8), arena)?;
        self.room()
    }

    /// Adds as many of `items` as there is room for. The others are not read.
    pub fn extend(&mut self, items: impl Iterator<Item = T>) {
        self.extend_with(items, |item| item);
    }

    /// As `extend` of a mapped iterator, but sure to be one loop.
    #[inline(always)]
    pub fn extend_with<S>(&mut self, items: impl Iterator<Item = S>, mut make: impl FnMut(S) -> T) {
        let (first, mut len) = (self.items, self.len());
        for (index, item) in (len..self.capacity()).zip(items) {
            // SAFETY: the place is below the capacity.
            unsafe { first.add(index).write(make(item)) };
            len = index + 1;
        }
        self.len = len as u32;
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        // SAFETY: the item was written, and is no longer counted.
        Some(unsafe { self.items.add(self.len()).read() })
    }

    /// Removes every item, oldest first.
    pub fn drain(&mut self) -> impl ExactSizeIterator<Item = T> {
        self.drain_from(0)
    }

    /// Removes all but the `first` oldest.
    #[inline(always)]
    pub fn drain_from(&mut self, first: usize) -> impl ExactSizeIterator<Item = T> {
        let (items, len) = (self.items, self.len());
        self.len = len.min(first) as u32;
        // SAFETY: each was written and is read once, while the stack stays borrowed.
        (self.len()..len).map(move |index| unsafe { items.add(index).read() })
    }
}

impl<T> Room<'_, T> {
    #[inline(always)]
    pub fn put(self, item: T) {
        let len = self.0.len;
        // SAFETY: the length is below the capacity.
        unsafe { self.0.items.add(len as usize).write(item) };
        // A child of `fork` may see this stack as a signal interrupted it.
        core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::Release);
        self.0.len = len + 1;
    }
}

impl<T> Deref for Stack<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: that many items are written.
        unsafe { NonNull::slice_from_raw_parts(self.items, self.len as usize).as_ref() }
    }
}

impl<T> DerefMut for Stack<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: that many items are written, and the stack is borrowed exclusively.
        unsafe { NonNull::slice_from_raw_parts(self.items, self.len as usize).as_mut() }
    }
}
