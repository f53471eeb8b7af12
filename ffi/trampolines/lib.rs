//! The `memcpy`, `memmove` and `memset` that `libguarder.so` exports: each jumps to where it is told.
//!
//! They have a crate to themselves because GNU ld's `--wrap` passes over a name in the object file
//! that defines it, and the allocator's own copies would then come here. `no_builtins` keeps this
//! crate in an object of its own, also under link-time optimization. So it must not panic, nor call
//! Rust code that is not inlined.

#![no_std]
#![no_builtins]
#![allow(unsafe_code)]

use core::mem::transmute;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

/// Any of the six. `second` is the source or the byte. Only the `_chk` forms, which
/// `_FORTIFY_SOURCE` calls, are given `room`; the others pass on a register that nobody reads.
pub type Function =
    unsafe extern "C" fn(to: *mut u8, second: usize, len: usize, room: usize) -> *mut u8;

/// Where to jump. It starts empty, and so needs no relocation: another library's `ifunc` resolver
/// may copy before the loader has come to ours.
///
/// Each belongs in `.data.rel.ro`, or one stray write could redirect every copy.
#[derive(Default)]
pub struct Target(AtomicUsize);

impl Target {
    /// An empty one.
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// # Safety
    /// The address is that of a function that does what callers of this target expect, and the
    /// target can be written.
    #[inline(always)]
    pub unsafe fn set(&self, address: Option<usize>) {
        self.0.store(address.unwrap_or(0), Relaxed);
    }

    /// The function, if there is one.
    #[inline(always)]
    pub fn get(&self) -> Option<Function> {
        // SAFETY: the number is zero, or what `set` was promised to be a function.
        unsafe { transmute::<usize, Option<Function>>(self.0.load(Relaxed)) }
    }

    /// The function, or else `other`.
    #[inline(always)]
    pub fn or(&self, other: Function) -> Function {
        self.get().unwrap_or(other)
    }
}

macro_rules! export {
    ($($index:literal: $name:ident or $stand_in:ident,)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(to: *mut u8, second: usize, len: usize, room: usize) -> *mut u8 {
            // SAFETY: either does this function's job, and the caller answers for the ranges.
            unsafe {
                match TARGETS[$index].get() {
                    Some(target) => target(to, second, len, room),
                    None => $stand_in(to, second, len),
                }
            }
        }
    )*};
}

export! {
    0: memcpy or move_early,
    1: memmove or move_early,
    2: memset or fill_early,
    3: __memcpy_chk or move_early,
    4: __memmove_chk or move_early,
    5: __memset_chk or fill_early,
}

#[unsafe(link_section = ".data.rel.ro")]
static TARGETS: [Target; 6] = [const { Target::new() }; 6];

/// Sends the functions, in the order above, to these addresses.
///
/// # Safety
/// Each does the job of its function, and `.data.rel.ro` can be written.
#[inline(never)]
pub unsafe fn aim(addresses: &[usize; 6]) {
    for (target, &address) in TARGETS.iter().zip(addresses) {
        // SAFETY: the caller's promise.
        unsafe { target.set(Some(address)) };
    }
}

/// A `memmove` that serves until the library's constructor has run.
///
/// # Safety
/// As for `memmove`.
#[inline(never)]
pub unsafe extern "C" fn move_bytes(to: *mut u8, from: usize, len: usize, _: usize) -> *mut u8 {
    // SAFETY: the contract is the same.
    unsafe { move_early(to, from, len) }
}

/// Likewise a `memset`.
///
/// # Safety
/// As for `memset`.
#[inline(never)]
pub unsafe extern "C" fn fill_bytes(to: *mut u8, byte: usize, len: usize, _: usize) -> *mut u8 {
    // SAFETY: the contract is the same.
    unsafe { fill_early(to, byte, len) }
}

// These are private, since a call of a public function needs a relocation.

#[cold]
#[inline(never)]
unsafe fn move_early(to: *mut u8, from: usize, len: usize) -> *mut u8 {
    let forwards = (to as usize) < from;
    for step in 0..len {
        let index = if forwards { step } else { len - 1 - step };
        // SAFETY: the caller answers for both ranges.
        unsafe { *to.add(index) = *(from as *const u8).add(index) };
    }
    to
}

#[cold]
#[inline(never)]
unsafe fn fill_early(to: *mut u8, byte: usize, len: usize) -> *mut u8 {
    for index in 0..len {
        // SAFETY: the caller answers for the range.
        unsafe { *to.add(index) = byte as u8 };
    }
    to
}
