//! Stand-ins for the libc functions that run while the heap is locked or half changed.
//!
//! A program may define `memcpy` itself, and allocate there. `build.rs` has the linker send our own
//! calls here instead, most of which the compiler makes unasked.

use core::arch::global_asm;
use core::ffi::c_int;

use guarder_trampolines::{Target, fill_bytes, move_bytes};

use crate::raw::exports::Exports;

#[unsafe(link_section = ".data.rel.ro")]
static MOVE: Target = Target::new();
#[unsafe(link_section = ".data.rel.ro")]
static FILL: Target = Target::new();

/// Until this is called, copies go byte by byte.
///
/// # Safety
/// `.data.rel.ro` can be written.
pub(crate) unsafe fn copy_with(libc: &Exports) {
    // SAFETY: these are the functions that `copy` and `fill` stand for.
    unsafe {
        MOVE.set(libc.address(b"memmove"));
        FILL.set(libc.address(b"memset"));
    }
}

/// In assembly, since Rust would export the names.
macro_rules! redirect {
    ($($name:literal => $function:ident,)*) => {$(
        global_asm!(
            concat!(".pushsection .text.__wrap_", $name, ", \"ax\""),
            ".balign 4",
            concat!(".globl __wrap_", $name, "; .hidden __wrap_", $name),
            concat!("__wrap_", $name, ": ", jump!(), " {}"),
            ".popsection",
            sym $function,
        );
    )*};
}

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp"
    };
}
#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        "b"
    };
}

redirect! {
    "memcpy" => copy,
    "memmove" => copy,
    "memset" => fill,
    "bcmp" => differ,
    "strlen" => length,
}

unsafe extern "C" fn copy(to: *mut u8, from: usize, len: usize, unused: usize) -> *mut u8 {
    // SAFETY: the caller's contract is that of `memmove`.
    unsafe { MOVE.or(move_bytes)(to, from, len, unused) }
}

unsafe extern "C" fn fill(to: *mut u8, byte: usize, len: usize, unused: usize) -> *mut u8 {
    // SAFETY: the caller's contract is that of `memset`.
    unsafe { FILL.or(fill_bytes)(to, byte, len, unused) }
}

// Volatile reads keep the compiler from turning these back into what they replace.

unsafe extern "C" fn differ(one: *const u8, other: *const u8, len: usize) -> c_int {
    // SAFETY: both have `len` bytes.
    let differs = |at| unsafe { one.add(at).read_volatile() != other.add(at).read() };
    (0..len).any(differs).into()
}

unsafe extern "C" fn length(text: *const u8) -> usize {
    // SAFETY: the text ends in NUL, where the search stops.
    (0..)
        .take_while(|&at| unsafe { text.add(at).read_volatile() } != 0)
        .count()
}

#[cfg(target_env = "gnu")]
extern "C" fn auxiliary_value(kind: libc::c_ulong) -> libc::c_ulong {
    unsafe extern "C" {
        safe fn __getauxval(kind: libc::c_ulong) -> libc::c_ulong;
    }
    __getauxval(kind)
}

#[cfg(target_env = "gnu")]
redirect! {
    "getauxval" => auxiliary_value,
}
