//! `memcpy`, `memmove` and `memset` that stay within heap blocks: the `checked-copies` feature.
//!
//! Each checks its ranges against the sizes that the program asked for, then calls libc's.
//! The allocator's own copies come here too. They pass, since it touches only blocks that are live
//! and slots that it has made `Busy`.

use core::ffi::{c_int, c_void};
use core::mem;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use crate::malloc::system;
use crate::raw::{self, Access};

type Move = unsafe extern "C" fn(*mut u8, *const u8, usize) -> *mut u8;
type Fill = unsafe extern "C" fn(*mut u8, c_int, usize) -> *mut u8;

#[cfg(not(target_env = "musl"))]
unsafe extern "C" {
    safe fn __chk_fail() -> !;
}

#[cfg(target_env = "musl")]
fn __chk_fail() -> ! {
    system::refuse(c"guarder: buffer overflow detected\n")
}

/// Exports a function, and the form that `_FORTIFY_SOURCE` calls where the compiler knows how much
/// room the destination has.
macro_rules! export {
    ($name:ident, $fortified:ident, $second:ty => $body:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(to: *mut u8, second: $second, len: usize) -> *mut u8 {
            // SAFETY: the caller answers for the ranges.
            unsafe { $body(to, second, len) }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $fortified(
            to: *mut u8,
            second: $second,
            len: usize,
            room: usize,
        ) -> *mut u8 {
            if len > room {
                exceeds_known_room(to, len);
            }
            // SAFETY: the caller answers for the ranges.
            unsafe { $body(to, second, len) }
        }
    };
}

export!(memcpy, __memcpy_chk, *const u8 => copy);
export!(memmove, __memmove_chk, *const u8 => copy);
export!(memset, __memset_chk, c_int => fill);

/// glibc's message names neither block nor caller, so ours goes first.
#[cold]
fn exceeds_known_room(to: *mut u8, len: usize) -> ! {
    raw::check_access(to, len, Access::Write);
    __chk_fail()
}

#[inline(always)]
unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> *mut u8 {
    let next = match raw::surely_fit([to, from], len) {
        true => libcs_move(),
        false => check_and_copy,
    };
    // SAFETY: the caller answers for the ranges.
    unsafe { next(to, from, len) }
}

#[inline(always)]
unsafe fn fill(to: *mut u8, byte: c_int, len: usize) -> *mut u8 {
    let next = if raw::surely_fit([to], len) {
        libcs_fill()
    } else {
        check_and_fill
    };
    // SAFETY: the caller answers for the range.
    unsafe { next(to, byte, len) }
}

// Under `on_error=log`, these two do the part of the job that stays within the blocks.

#[cold]
unsafe extern "C" fn check_and_copy(to: *mut u8, from: *const u8, len: usize) -> *mut u8 {
    let len = raw::check_access(to, len, Access::Write);
    // SAFETY: the caller answers for the ranges, and these are no longer.
    unsafe { libcs_move()(to, from, raw::check_access(from, len, Access::Read)) }
}

#[cold]
unsafe extern "C" fn check_and_fill(to: *mut u8, byte: c_int, len: usize) -> *mut u8 {
    // SAFETY: the caller answers for the range, and this one is no longer.
    unsafe { libcs_fill()(to, byte, raw::check_access(to, len, Access::Write)) }
}

#[inline(always)]
fn libcs_move() -> Move {
    // SAFETY: `MOVE` always holds a `Move`.
    unsafe { mem::transmute::<*mut c_void, Move>(MOVE.load(Relaxed)) }
}

#[inline(always)]
fn libcs_fill() -> Fill {
    // SAFETY: `FILL` always holds a `Fill`.
    unsafe { mem::transmute::<*mut c_void, Fill>(FILL.load(Relaxed)) }
}

static MOVE: AtomicPtr<c_void> = AtomicPtr::new(move_bytes as Move as _);
static FILL: AtomicPtr<c_void> = AtomicPtr::new(fill_bytes as Fill as _);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = find_libcs;

/// The search may itself copy, so it runs as a constructor and not inside the first copy.
extern "C" fn find_libcs() {
    for (name, pointer) in [("memmove", &MOVE), ("memset", &FILL)] {
        if let Some(next) = system::next(name.as_bytes()) {
            pointer.store(next as *mut c_void, Relaxed);
        }
    }
}

// These two serve the constructors that run before ours. They are volatile so that the compiler
// cannot turn them back into calls of what they stand in for.

unsafe extern "C" fn move_bytes(to: *mut u8, from: *const u8, len: usize) -> *mut u8 {
    for step in 0..len {
        let forwards = to.cast_const() < from;
        let index = if forwards { step } else { len - 1 - step };
        // SAFETY: the caller answers for both ranges.
        unsafe { to.add(index).write_volatile(from.add(index).read()) };
    }
    to
}

unsafe extern "C" fn fill_bytes(to: *mut u8, byte: c_int, len: usize) -> *mut u8 {
    for index in 0..len {
        // SAFETY: the caller answers for the range.
        unsafe { to.add(index).write_volatile(byte as u8) };
    }
    to
}
