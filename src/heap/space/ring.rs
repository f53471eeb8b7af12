//! A `VecDeque` in the arena.

use core::ptr::NonNull;

use super::Arena;

pub(crate) struct Ring<T> {
    /// The positions from `front` up to `back` are written. Both wrap around.
    items: NonNull<T>,
    front: usize,
    back: usize,
    /// Zero, or a power of two.
    capacity: usize,
}

// SAFETY: the items belong to the ring, not to a thread.
unsafe impl<T: Send> Send for Ring<T> {}

impl<T> Default for Ring<T> {
    fn default() -> Self {
        Self {
            items: NonNull::dangling(),
            front: 0,
            back: 0,
            capacity: 0,
        }
    }
}

impl<T> Ring<T> {
    pub fn len(&self) -> usize {
        self.back.wrapping_sub(self.front)
    }

    #[inline(always)]
    fn place(&self, position: usize) -> *mut T {
        let index = position & self.capacity.wrapping_sub(1);
        self.items.as_ptr().wrapping_add(index)
    }

    /// Makes room for `count` more. On `None` nothing has changed.
    #[inline(always)]
    pub fn reserve(&mut self, count: usize, arena: &Arena) -> Option<()> {
        match self.len() + count <= self.capacity {
            true => Some(()),
            false => self.grow(self.len() + count, arena),
        }
    }

    #[cold]
    fn grow(&mut self, least: usize, arena: &Arena) -> Option<()> {
        let (capacity, len) = (least.next_power_of_two().max(8), self.len());
        let items = arena.allocate(capacity * size_of::<T>())?.cast();
        for (index, item) in core::iter::from_fn(|| self.pop_front()).enumerate() {
            // SAFETY: the memory is fresh, and longer than the ring.
            unsafe { items.add(index).write(item) };
        }
        (self.items, self.capacity, self.front, self.back) = (items, capacity, 0, len);
        Some(())
    }

    /// Adds `items` at the back, or gives them back if there is no memory for them.
    #[inline(always)]
    pub fn extend<I: ExactSizeIterator<Item = T>>(
        &mut self,
        items: I,
        arena: &Arena,
    ) -> Result<(), I> {
        let count = items.len();
        if self.reserve(count, arena).is_none() {
            return Err(items);
        }
        let mut ring = Self { ..*self };
        for item in items.take(count) {
            // SAFETY: there is room for that many, so the place is unused.
            unsafe { ring.place(ring.back).write(item) };
            ring.back = ring.back.wrapping_add(1);
        }
        self.back = ring.back;
        Ok(())
    }

    pub fn push_back(&mut self, item: T, arena: &Arena) -> Result<(), impl Sized> {
        self.extend([item].into_iter(), arena)
    }

    /// Adds as many of `items` at the front as there is room for. The others are not read.
    #[inline(always)]
    pub fn extend_front(&mut self, items: impl Iterator<Item = T>) {
        let mut ring = Self { ..*self };
        for item in items.take(self.capacity - self.len()) {
            ring.front = ring.front.wrapping_sub(1);
            // SAFETY: there is room, so the place is unused.
            unsafe { ring.place(ring.front).write(item) };
        }
        self.front = ring.front;
    }

    pub fn pop_front(&mut self) -> Option<T> {
        self.take_front(1).next()
    }

    /// Removes up to `count` items, oldest first. Those that are not read are lost.
    #[inline(always)]
    pub fn take_front(&mut self, count: usize) -> impl ExactSizeIterator<Item = T> {
        let (count, before) = (count.min(self.len()), Self { ..*self });
        self.front = self.front.wrapping_add(count);
        // SAFETY: each was written and is read once, while the ring stays borrowed.
        (0..count).map(move |age| unsafe { before.place(before.front.wrapping_add(age)).read() })
    }
}
