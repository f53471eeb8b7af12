//! The other allocators of a process: the one that it would have had without us, for
//! `allocator=system`, and any that comes before ours.

use core::ffi::{CStr, c_int, c_void};
use core::mem::{transmute, transmute_copy};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicUsize};

use super::is_ours;
use crate::raw::{self, exports};

/// glibc's `struct mallinfo` and `struct mallinfo2`, which differ in their type of number.
#[repr(C)]
#[derive(Default)]
pub(super) struct Mallinfo<T> {
    pub arena: T,
    pub ordblks: T,
    pub smblks: T,
    pub hblks: T,
    pub hblkhd: T,
    pub usmblks: T,
    pub fsmblks: T,
    pub uordblks: T,
    pub fordblks: T,
    pub keepcost: T,
}

/// The next allocator's entry points, in the order of [`NAMES`].
#[repr(C)]
pub(super) struct System {
    pub free: unsafe extern "C" fn(*mut c_void),
    pub calloc: extern "C" fn(usize, usize) -> *mut c_void,
    pub realloc: unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void,
    pub memalign: extern "C" fn(usize, usize) -> *mut c_void,
    pub malloc_usable_size: unsafe extern "C" fn(*mut c_void) -> usize,
    pub malloc_trim: extern "C" fn(usize) -> c_int,
    pub mallopt: extern "C" fn(c_int, c_int) -> c_int,
    pub mallinfo2: extern "C" fn() -> Mallinfo<usize>,
    pub malloc_info: unsafe extern "C" fn(c_int, *mut libc::FILE) -> c_int,
    pub malloc_stats: extern "C" fn(),
    pub malloc: extern "C" fn(usize) -> *mut c_void,
}

const COUNT: usize = size_of::<System>() / size_of::<usize>();

/// One string, as an array of strings would cost every program a relocation for each.
const NAMES: &[u8] = b"free calloc realloc memalign malloc_usable_size malloc_trim \
    mallopt mallinfo2 malloc_info malloc_stats malloc";

static FOUND: [AtomicUsize; COUNT] = [const { AtomicUsize::new(0) }; COUNT];

/// The allocator to forward to, if guarder is switched off.
#[inline(always)]
pub(super) fn get() -> Option<&'static System> {
    raw::hands_back().then(entry_points)
}

#[cold]
fn entry_points() -> &'static System {
    if FOUND[COUNT - 1].load(Acquire) == 0 {
        find_all();
    }
    // SAFETY: the last is stored last, so all hold functions of these types, and never change.
    unsafe { transmute_copy(&&FOUND) }
}

#[cold]
fn find_all() {
    for (found, name) in FOUND.iter().zip(NAMES.split(|&byte| byte == b' ')) {
        let function = match name {
            // musl's would call our `aligned_alloc`, and so come back here.
            b"memalign" if cfg!(target_env = "musl") => next(b"aligned_alloc"),
            _ => next(name).or_else(|| stand_in(name)),
        };
        let Some(function) = function else {
            refuse(c"guarder: allocator=system needs a program linked to a shared C library\n");
        };
        let _ = found.compare_exchange(0, function, Release, Acquire);
    }
}

/// The definition that would have won the name without ours.
pub(crate) fn next(name: &[u8]) -> Option<usize> {
    let modules = exports::up_to_libc().skip_while(|module| !module.is_own);
    modules.skip(1).find_map(|module| module.address(name))
}

/// musl has none of these, and glibc has `mallinfo2` from 2.33 on.
fn stand_in(name: &[u8]) -> Option<usize> {
    extern "C" fn do_nothing() -> c_int {
        0
    }
    match name {
        b"mallinfo2" => Some(widened_mallinfo as *const () as usize),
        b"malloc_trim" | b"mallopt" | b"malloc_info" | b"malloc_stats" => {
            Some(do_nothing as *const () as usize)
        }
        _ => None,
    }
}

extern "C" fn widened_mallinfo() -> Mallinfo<usize> {
    next(b"mallinfo").map_or_else(Mallinfo::default, |function| {
        // SAFETY: this is the function's type, and both structs are ten numbers.
        unsafe {
            let narrow = transmute::<usize, extern "C" fn() -> Mallinfo<u32>>(function)();
            let numbers = transmute::<Mallinfo<u32>, [u32; 10]>(narrow);
            transmute::<[usize; 10], Mallinfo<usize>>(numbers.map(|number| number as usize))
        }
    })
}

/// Whether calls of `name`, whose address the loader gave as `bound`, arrive here.
///
/// The address alone does not tell. An executable that is not position-independent, and takes a
/// function's address, makes a stub of its own the address that every module sees.
pub(crate) fn arrives_here(name: &[u8], bound: *const ()) -> bool {
    is_ours(bound) || exports::is_won_by_us(name)
}

/// [`arrives_here`] for `free`, worked out once.
pub(super) fn free_arrives_here(bound: *const ()) -> bool {
    const UNKNOWN: u8 = 2;
    static ANSWER: AtomicU8 = AtomicU8::new(UNKNOWN);
    if ANSWER.load(Relaxed) == UNKNOWN {
        ANSWER.store(arrives_here(b"free", bound).into(), Relaxed);
    }
    ANSWER.load(Relaxed) == 1
}

/// Ends the process.
pub(crate) fn refuse(message: &CStr) -> ! {
    // SAFETY: the pointer and the length are those of one string.
    unsafe {
        libc::write(2, message.as_ptr().cast(), message.count_bytes());
        libc::abort()
    }
}
