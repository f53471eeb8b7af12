//! Memory for metadata: its own mappings, at random addresses, with a guard at each end.

use core::ptr::NonNull;

use super::GRANULE;
use super::window::Window;
use crate::heap::crypto::Random;
use crate::sys::pages::{self, Access, HUGE_PAGE, Span, round_down, round_up};
use crate::sys::{Errno, Lock, RawLock};

const CACHE_LINE: usize = 64;
const FIRST_CHUNK: usize = 5 << 18;
/// Small records are packed together, and their pages are faulted in this many bytes at a time.
const POPULATED_AHEAD: usize = 16 << 10;
const LARGEST_CHUNK: usize = 64 << 20;

/// Hands out zeroed memory that lasts as long as the heap. Nothing is ever given back, so a stale
/// pointer to metadata still points to metadata of the same type.
pub(crate) struct Arena(Lock<Chunks>);

/// Something that keeps the program away from the arena's pages.
pub(crate) trait Shield: Sync {
    /// Shields the inaccessible mapping `span`. `model` is a smaller one that is shielded already.
    ///
    /// # Safety
    /// Both are the caller's.
    unsafe fn cover(&self, span: Span, model: Option<Span>) -> Result<(), Errno>;

    /// Makes `span` read-only, and readable by all.
    ///
    /// # Safety
    /// `span` is the caller's, and is never written again.
    unsafe fn publish(&self, span: Span) -> Result<(), Errno>;
}

struct Chunks {
    window: Window,
    shield: Option<&'static dyn Shield>,
    huge_pages: bool,
    mapped: usize,
    unused: Span,
    populated_to: usize,
    newest: Option<NonNull<Chunk>>,
}

// SAFETY: the chunks belong to the arena, not to a thread.
unsafe impl Send for Chunks {}

/// The header of one mapping.
struct Chunk {
    with_guards: Span,
    older: Option<NonNull<Chunk>>,
}

impl Arena {
    /// Makes an arena that lives in its own first chunk.
    pub fn new(random: Random, shield: Option<&'static dyn Shield>) -> Option<&'static Self> {
        let mut chunks = Chunks {
            window: Window::new(random),
            shield,
            huge_pages: false,
            mapped: 0,
            unused: Span::default(),
            populated_to: 0,
            newest: None,
        };
        let home = chunks.carve(size_of::<Self>(), CACHE_LINE)?.cast();
        // SAFETY: `home` is fresh, large enough and aligned.
        unsafe {
            home.write(Self(Lock::new(chunks)));
            Some(home.as_ref())
        }
    }

    /// Zeroed bytes that share no cache line with others.
    pub fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        self.allocate_aligned(bytes, CACHE_LINE)
    }

    pub fn allocate_aligned(&self, bytes: usize, align: usize) -> Option<NonNull<u8>> {
        self.0.lock().carve(bytes, align)
    }

    /// Moves `value` into the arena.
    pub fn keep<T>(&self, value: T) -> Option<&'static mut T> {
        let mut home = self
            .allocate_aligned(size_of::<T>(), align_of::<T>())?
            .cast();
        // SAFETY: `home` is fresh, large enough and aligned.
        unsafe {
            home.write(value);
            Some(home.as_mut())
        }
    }

    /// Moves `value` to pages of its own, which become read-only. It has no interior mutability.
    pub fn keep_read_only<T>(&self, value: T) -> Option<&'static T> {
        let page = pages::page_size();
        let len = round_up(size_of::<T>(), page);
        let home = self.allocate_aligned(len, page)?.cast::<T>();
        let (start, shield) = (home.addr().get(), self.0.lock().shield);
        // SAFETY: `home` is fresh and has its pages to itself.
        unsafe {
            home.write(value);
            match shield {
                Some(shield) => shield.publish(Span { start, len }).ok()?,
                None => pages::protect(Span { start, len }, Access::Read).ok()?,
            }
            Some(home.as_ref())
        }
    }

    /// Maps what `allocate` would need for `bytes`.
    pub fn reserve(&self, bytes: usize) -> Option<()> {
        self.0
            .lock()
            .reserve(round_up(bytes, CACHE_LINE) + CACHE_LINE)
    }

    /// Asks for huge pages in later chunks, once they are long enough for that to waste little.
    pub fn prefer_huge_pages(&self) {
        self.0.lock().huge_pages = true;
    }

    /// Whether `address` lies in the arena.
    pub fn contains(&self, address: usize) -> bool {
        // SAFETY: a header lasts as long as the arena, and never changes.
        let header = |chunk: Option<NonNull<Chunk>>| chunk.map(|chunk| unsafe { chunk.as_ref() });
        let mut chunks =
            core::iter::successors(header(self.0.lock().newest), |it| header(it.older));
        chunks.any(|chunk| chunk.with_guards.contains(address))
    }

    /// A random address, far from any block, at which `len` bytes are probably free.
    pub fn guess(&self, len: usize) -> usize {
        self.0.lock().window.guess(len, GRANULE, 0).start
    }

    /// Builds an array in the arena, an entry at a time: a thread may have little stack.
    pub fn keep_array<T, const N: usize>(
        &self,
        entry: impl Fn(usize) -> T,
    ) -> Option<&'static mut [T; N]> {
        self.keep_slice(N, entry)?.try_into().ok()
    }

    pub fn keep_slice<T>(
        &self,
        len: usize,
        entry: impl Fn(usize) -> T,
    ) -> Option<&'static mut [T]> {
        let home = self
            .allocate_aligned(len * size_of::<T>(), align_of::<T>())?
            .cast::<T>();
        // SAFETY: `home` is fresh, large enough and aligned.
        unsafe {
            (0..len).for_each(|index| home.add(index).write(entry(index)));
            Some(NonNull::slice_from_raw_parts(home, len).as_mut())
        }
    }

    pub fn reseed(&self, random: Random) {
        self.0.lock().window.random = random;
    }

    pub fn raw_lock(&self) -> &RawLock {
        self.0.raw()
    }

    /// Unmaps every chunk, and with them the arena.
    ///
    /// # Safety
    /// Nothing in the arena is used again.
    pub unsafe fn destroy(arena: *const Self) {
        // SAFETY: each header is read before its chunk goes.
        unsafe {
            let mut next = (*arena).0.lock().newest;
            while let Some(chunk) = next {
                let Chunk { with_guards, older } = chunk.read();
                pages::unmap(with_guards);
                next = older;
            }
        }
    }
}

impl Chunks {
    fn reserve(&mut self, bytes: usize) -> Option<()> {
        if self.unused.len >= bytes {
            return Some(());
        }
        let least = round_up(bytes + CACHE_LINE, GRANULE);
        // In proportion, since a chunk is never given back, and under a limit the blocks need the room.
        let usual = match self.mapped {
            0 => FIRST_CHUNK,
            mapped => round_up(mapped / 8, GRANULE).min(LARGEST_CHUNK),
        };
        self.grow(usual.max(least)).or_else(|| self.grow(least))
    }

    fn carve(&mut self, bytes: usize, align: usize) -> Option<NonNull<u8>> {
        let align = align.max(CACHE_LINE);
        let bytes = round_up(bytes, align);
        self.reserve(bytes + align)?;
        if bytes >= GRANULE {
            // Large tables are used sparsely, so they go at the other end.
            let start = round_down(self.unused.end() - bytes, align);
            self.unused = Span::between(self.unused.start, start);
            return NonNull::new(start as *mut u8);
        }
        self.unused.take(self.unused.start.wrapping_neg() % align)?;
        let carved = self.unused.take(bytes)?;
        if carved.end() > self.populated_to {
            let end = round_up(carved.end(), POPULATED_AHEAD);
            _ = pages::populate(Span::between(self.populated_to, end));
            self.populated_to = end;
        }
        NonNull::new(carved.start as *mut u8)
    }

    #[inline(never)]
    fn grow(&mut self, len: usize) -> Option<()> {
        let map = |span| pages::map_at(span, Access::None).ok();
        let with_guards = (self.window).search((len + 2 * GRANULE, GRANULE), self.mapped, map)?;
        let start = with_guards.start + GRANULE;
        // SAFETY: the mapping is new, and the header lies in the part that was made writable.
        unsafe {
            let older_guard = self.newest.map(|chunk| Span {
                len: GRANULE,
                ..chunk.as_ref().with_guards
            });
            if (self.shield).is_some_and(|shield| shield.cover(with_guards, older_guard).is_err())
                || pages::protect(Span { start, len }, Access::ReadWrite).is_err()
            {
                pages::unmap(with_guards);
                return None;
            }
            let older = self.newest;
            (start as *mut Chunk).write(Chunk { with_guards, older });
        }
        if self.huge_pages && len >= 2 * HUGE_PAGE {
            pages::prefer_huge(Span { start, len });
        }
        self.mapped += len;
        self.newest = NonNull::new(start as *mut Chunk);
        self.populated_to = start;
        self.unused = Span::between(start + CACHE_LINE, start + len);
        Some(())
    }
}
