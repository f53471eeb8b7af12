//! Stand-ins for the functions that moved from libpthread into libc with glibc 2.34.
//!
//! A reference to one would tie `libguarder.so` to its side of that move. So `build.rs` has the
//! linker send our calls here, where they are looked up by name.

use core::arch::global_asm;
use core::ffi::c_int;
use core::mem::transmute;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::raw::exports;

const NAMES: &[u8] =
    b"pthread_key_create pthread_key_delete pthread_setspecific pthread_getcpuclockid";
const COUNT: usize = 4;
static FOUND: [AtomicUsize; COUNT] = [const { AtomicUsize::new(0) }; COUNT];

/// Each takes at most two words, and returns an error number.
type Function = unsafe extern "C" fn(usize, usize) -> c_int;

/// In assembly, since Rust would export the names.
macro_rules! wrap {
    ($($index:literal $name:literal,)*) => {$(
        global_asm!(
            concat!(".pushsection .text.__wrap_", $name, ", \"ax\""),
            ".balign 4",
            concat!(".globl __wrap_", $name, "; .hidden __wrap_", $name),
            concat!("__wrap_", $name, ": ", jump!(), " {}"),
            ".popsection",
            sym call::<$index>,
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

wrap! {
    0 "pthread_key_create",
    1 "pthread_key_delete",
    2 "pthread_setspecific",
    3 "pthread_getcpuclockid",
}

unsafe extern "C" fn call<const INDEX: usize>(first: usize, second: usize) -> c_int {
    if FOUND[COUNT - 1].load(Acquire) == 0 {
        find_all();
    }
    // SAFETY: the caller's contract is that of the function, which is stored by now.
    unsafe { transmute::<usize, Function>(FOUND[INDEX].load(Relaxed))(first, second) }
}

#[cold]
fn find_all() {
    /// A program without libpthread has one thread, whose exit needs no notice.
    extern "C" fn succeed(_: usize, _: usize) -> c_int {
        0
    }
    for (found, name) in FOUND.iter().zip(NAMES.split(|&byte| byte == b' ')) {
        // SAFETY: the first call makes the key as the library loads, when no module can be unloaded.
        let function = unsafe { exports::all() }.find_map(|module| module.address(name));
        found.store(function.unwrap_or(succeed as *const () as usize), Release);
    }
}
