//! The `memcpy`, `memmove` and `memset` that `libguarder.so` exports: each jumps to its code.
//!
//! They have a crate to themselves because GNU ld's `--wrap` passes over a name in the object file
//! that defines it, and the allocator's own copies would then come here. `no_builtins` keeps this
//! crate in an object of its own, also under link-time optimization.

#![no_std]
#![no_builtins]
#![allow(unsafe_code)]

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

macro_rules! export {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            core::arch::naked_asm!(
                ".cfi_startproc",
                concat!(jump!(), " guarder_", stringify!($name)),
                ".cfi_endproc",
            )
        }
    )*};
}

export!(memcpy, memmove, memset);
