//! The front end for Rust.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use super::partition::Scope;
use super::raw::{self, Caller, Expected, Request, fast};
use super::{profile, start};
use crate::diagnose::status;
use crate::diagnose::{Report, Stats};
use crate::heap::class::ALIGN;
use crate::settings::Options;

/// The allocator. A process has one heap, with the options of whichever `Guarder` is used first.
///
/// ```
/// use guarder::Guarder;
///
/// #[global_allocator]
/// static ALLOCATOR: Guarder = Guarder::new();
///
/// assert_eq!(vec![1, 2, 3].len(), 3);
/// ```
#[derive(Debug, Default)]
pub struct Guarder {
    options: Options,
}

impl Guarder {
    /// With the `default` preset.
    pub const fn new() -> Self {
        Self::with_options(Options::new())
    }

    /// With options that are set in code.
    ///
    /// ```
    /// use guarder::{Guarder, Options};
    ///
    /// #[global_allocator]
    /// static ALLOCATOR: Guarder = Guarder::with_options(Options::strict().ignore_environment());
    ///
    /// assert!(ALLOCATOR.is_active()); // No setting can now turn it off.
    /// ```
    pub const fn with_options(options: Options) -> Self {
        Self { options }
    }

    /// Whether guarder serves this allocator's calls. It does not under `allocator=system`, nor
    /// where the `fallback` feature stands in for it.
    ///
    /// ```
    /// #[global_allocator]
    /// static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();
    ///
    /// assert!(ALLOCATOR.is_active());
    /// ```
    pub fn is_active(&self) -> bool {
        !self.hands_back()
    }

    /// Runs `work`, and puts the blocks that this thread allocates meanwhile at addresses that only
    /// the partition `name` ever uses: to keep secrets, or untrusted input, apart from all else.
    ///
    /// A block stays in its partition when it grows, and can be freed anywhere. Calls may nest.
    ///
    /// ```
    /// #[global_allocator]
    /// static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();
    /// const SECRETS: u16 = 1;
    ///
    /// let mut password = ALLOCATOR.in_partition(SECRETS, || String::from("correct horse"));
    /// password.push_str(" battery staple");
    /// let secrets = guarder::Partition::Named(SECRETS);
    /// assert!(ALLOCATOR.stats().largest_pools().any(|pool| pool.partition == secrets));
    /// ```
    pub fn in_partition<T>(&self, name: u16, work: impl FnOnce() -> T) -> T {
        let _scope = Scope::enter(name);
        work()
    }

    /// Checks every block and free slot now. Damage is reported like any other fault, so the number
    /// of faults that is returned is above zero only under [`OnError::Log`](crate::OnError::Log).
    ///
    /// ```
    /// #[global_allocator]
    /// static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();
    ///
    /// assert_eq!(ALLOCATOR.check_heap(), 0);
    /// ```
    pub fn check_heap(&self) -> usize {
        raw::check_heap()
    }

    /// Gives idle pages back to the kernel now, rather than when enough have gathered.
    ///
    /// ```
    /// #[global_allocator]
    /// static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();
    ///
    /// drop(vec![Box::new(0); 100_000]);
    /// let before = ALLOCATOR.stats().resident_bytes;
    /// ALLOCATOR.trim();
    /// assert!(ALLOCATOR.stats().resident_bytes < before);
    /// ```
    pub fn trim(&self) {
        raw::trim();
    }

    /// Counts the heap, in time proportional to its size.
    ///
    /// ```
    /// #[global_allocator]
    /// static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();
    ///
    /// let block = std::hint::black_box(vec![0_u8; 1000]);
    /// assert!(ALLOCATOR.stats().live_bytes >= block.len());
    /// ```
    pub fn stats(&self) -> Stats {
        raw::stats_with_pages()
    }

    /// The bytes in use, in a few nanoseconds and with no lock: cheap enough for every request.
    ///
    /// A small block counts as its whole slot, and so do the few slots that each thread keeps at
    /// hand. [`stats`](Self::stats) has the exact figure.
    ///
    /// ```
    /// #[global_allocator]
    /// static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();
    ///
    /// let block = std::hint::black_box(vec![0_u8; 10 << 20]);
    /// assert!((10 << 20..11 << 20).contains(&ALLOCATOR.live_bytes()));
    /// drop(block);
    /// assert!(ALLOCATOR.live_bytes() < 1 << 20);
    /// assert!((10 << 20..11 << 20).contains(&ALLOCATOR.peak_bytes()));
    /// ```
    pub fn live_bytes(&self) -> usize {
        start::started().map_or(0, |runtime| {
            let _unlocked = runtime.unlock();
            runtime.heap.bytes_in_use()
        })
    }

    /// The most that [`live_bytes`](Self::live_bytes) has ever been, whether or not anyone asked.
    /// It is as cheap.
    pub fn peak_bytes(&self) -> usize {
        status::peak_bytes().max(self.live_bytes())
    }

    /// The bytes of the heap profile, which is a pprof file. `None` unless
    /// [`Options::profile`] or its text is set. Reading it takes no lock.
    ///
    /// ```
    /// use guarder::{Guarder, Options};
    ///
    /// #[global_allocator]
    /// static ALLOCATOR: Guarder = Guarder::with_options(Options::new().profile(512 << 10));
    ///
    /// let file: Vec<u8> = ALLOCATOR.profile().unwrap().collect();
    /// assert!(String::from_utf8_lossy(&file).contains("inuse_space"));
    /// ```
    pub fn profile(&self) -> Option<impl Iterator<Item = u8> + use<>> {
        self.is_active().then(profile::bytes)?
    }

    /// The bytes from `pointer` to the end of its block's requested size: zero if it points into
    /// the heap but into no live block, and `None` if it points elsewhere. Takes no lock.
    ///
    /// ```
    /// #[global_allocator]
    /// static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();
    ///
    /// let block = vec![0_u8; 100];
    /// assert_eq!(ALLOCATOR.object_size(&block[30]), Some(70));
    /// assert_eq!(ALLOCATOR.object_size(&block), None); // The `Vec` itself is on the stack.
    /// ```
    #[inline]
    pub fn object_size<T: ?Sized>(&self, pointer: *const T) -> Option<usize> {
        raw::object_size(pointer.cast())
    }

    /// Passes each fault to `hook`, after its report is printed and before the program dies.
    ///
    /// The hook runs on the thread that met the fault, perhaps in a signal handler. It may
    /// allocate. If it panics, the program aborts.
    ///
    /// ```
    /// #[global_allocator]
    /// static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();
    ///
    /// ALLOCATOR.set_fault_hook(Some(|report| {
    ///     _ = std::fs::write("crash.txt", report.to_string());
    /// }));
    /// ```
    pub fn set_fault_hook(&self, hook: Option<fn(&Report)>) {
        if !self.hands_back() {
            raw::set_fault_hook(hook, ptr::null_mut());
        }
    }

    /// Starts the heap if need be, and says whether the system's allocator is to be used instead.
    #[inline(always)]
    fn hands_back(&self) -> bool {
        start::hands_back(&self.options)
    }

    #[inline(always)]
    fn allocate(&self, layout: Layout, zeroed: bool) -> *mut u8 {
        match fast::allocate(request(layout).zeroed_if(zeroed)) {
            Some(block) => block.as_ptr(),
            None => self.allocate_slowly(layout, zeroed),
        }
    }

    #[inline(never)]
    fn allocate_slowly(&self, layout: Layout, zeroed: bool) -> *mut u8 {
        if self.hands_back() {
            return system_allocate(layout, zeroed);
        }
        super::trap::outlast_rusts_start();
        let request = request(layout).zeroed_if(zeroed);
        // SAFETY: the caller is used only within this call.
        or_null(raw::allocate(request, &unsafe {
            Caller::here(Caller::RUST_SHIMS)
        }))
    }

    #[inline(never)]
    unsafe fn free_slowly(&self, block: *mut u8, size: usize) {
        // SAFETY: the caller gives the block up, and one allocator serves the whole run.
        unsafe {
            match self.hands_back() {
                true => libc::free(block.cast()),
                false => raw::free(block, Expected::MALLOC.exactly(size)),
            }
        }
    }

    #[inline(never)]
    unsafe fn resize_slowly(&self, block: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's contract is that of `GlobalAlloc::realloc`.
        unsafe {
            let new = Layout::from_size_align_unchecked(size, old.align());
            if !self.hands_back() {
                return or_null(raw::resize(
                    block,
                    Expected::MALLOC.exactly(old.size()),
                    request(new),
                ));
            } else if old.align() <= ALIGN {
                return libc::realloc(block.cast(), size.max(old.align())).cast();
            }
            let moved = system_allocate(new, false);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(old.size()));
                libc::free(block.cast());
            }
            moved
        }
    }
}

// SAFETY: the heap returns null or a block of the layout asked for, and never unwinds.
unsafe impl GlobalAlloc for Guarder {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.allocate(layout, false)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.allocate(layout, true)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let size = layout.size();
        // SAFETY: the caller gives the block up.
        unsafe {
            fast::free(block, Expected::MALLOC.exactly(size))
                .unwrap_or_else(|| self.free_slowly(block, size))
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller gives the block up, unless null is returned.
        unsafe {
            let expected = Expected::MALLOC.exactly(layout.size());
            let resized = (layout.align() <= ALIGN).then(|| fast::resize(block, expected, size));
            resized
                .flatten()
                .map_or_else(|| self.resize_slowly(block, layout, size), NonNull::as_ptr)
        }
    }
}

#[inline(always)]
fn request(layout: Layout) -> Request {
    Request::new(layout.size()).aligned(layout.align())
}

fn or_null(block: Option<NonNull<u8>>) -> *mut u8 {
    block.map_or(ptr::null_mut(), NonNull::as_ptr)
}

fn system_allocate(layout: Layout, zeroed: bool) -> *mut u8 {
    // SAFETY: the calls have no precondition, and a block that is returned is that long.
    unsafe {
        if zeroed && layout.align() <= ALIGN {
            return libc::calloc(1, layout.size().max(layout.align())).cast();
        }
        let block = libc::memalign(layout.align(), layout.size()).cast::<u8>();
        if zeroed && !block.is_null() {
            block.write_bytes(0, layout.size());
        }
        block
    }
}
