//! Stand-ins for the libc functions that the allocator calls. `build.rs` has the linker send those
//! calls here, most of which the compiler makes unasked.
//!
//! A program may define `memcpy` itself and allocate there, while the heap is locked or half
//! changed. Until the table is filled, these go byte by byte. Volatile reads and writes keep the
//! compiler from turning their loops back into what they replace.

use core::ffi::c_int;

use super::Function;

alias!("__wrap_memcpy" => copy);
alias!("__wrap_memmove" => copy);
alias!("__wrap_memset" => fill);
alias!("__wrap_bcmp" => differ);
alias!("__wrap_strlen" => string_length);

type Copy = unsafe extern "C" fn(*mut u8, *const u8, usize) -> *mut u8;
type Fill = unsafe extern "C" fn(*mut u8, c_int, usize) -> *mut u8;

/// `memmove`.
pub(super) unsafe extern "C" fn copy(to: *mut u8, from: *const u8, len: usize) -> *mut u8 {
    // SAFETY: the caller answers for both ranges.
    unsafe {
        if let Some(copy) = Function::Move.bound::<Copy>() {
            return copy(to, from, len);
        }
        for step in 0..len {
            let at = if from > to { step } else { len - 1 - step };
            to.add(at).write_volatile(*from.add(at));
        }
    }
    to
}

unsafe extern "C" fn fill(to: *mut u8, byte: c_int, len: usize) -> *mut u8 {
    // SAFETY: the caller answers for the range.
    unsafe {
        if let Some(fill) = Function::Fill.bound::<Fill>() {
            return fill(to, byte, len);
        }
        (0..len).for_each(|at| to.add(at).write_volatile(byte as u8));
    }
    to
}

unsafe extern "C" fn differ(one: *const u8, other: *const u8, len: usize) -> c_int {
    // SAFETY: both have `len` bytes.
    let differs = |at| unsafe { one.add(at).read_volatile() != other.add(at).read() };
    (0..len).any(differs).into()
}

unsafe extern "C" fn string_length(text: usize) -> usize {
    // SAFETY: the text ends in NUL.
    unsafe { length::<u8>(text, None) }
}

/// The characters before the first NUL, up to `most`.
///
/// # Safety
/// Those can be read, and so can the NUL if it comes within `most`.
#[inline(always)]
pub(super) unsafe fn length<Unit: Default + PartialEq>(text: usize, most: Option<usize>) -> usize {
    /// Beyond any string. Old versions of `wcsnlen` overflow on a limit that is greater still.
    const ENDLESS: usize = 1 << 58;
    let most = most.map_or(ENDLESS, |most| most.min(ENDLESS));
    let function = match size_of::<Unit>() {
        1 => Function::Length,
        _ => Function::WideLength,
    };
    // SAFETY: the caller's promise.
    unsafe {
        match function.bound::<unsafe extern "C" fn(usize, usize) -> usize>() {
            Some(length) => length(text, most),
            None => length_by_hand::<Unit>(text as _, most),
        }
    }
}

#[cold]
unsafe fn length_by_hand<Unit: Default + PartialEq>(text: *const Unit, most: usize) -> usize {
    // SAFETY: the search stops at the NUL.
    let is_character = |&at: &usize| unsafe { text.add(at).read_volatile() } != Unit::default();
    (0..most).take_while(is_character).count()
}

#[cfg(target_env = "gnu")]
mod glibc {
    use core::ffi::{c_int, c_ulong};

    use super::Function;

    alias!("__wrap_getauxval" => auxiliary_value);

    extern "C" fn auxiliary_value(kind: c_ulong) -> c_ulong {
        unsafe extern "C" {
            safe fn __getauxval(kind: c_ulong) -> c_ulong;
        }
        // Through its address: on AArch64 a direct call is bound only after the table is filled.
        core::hint::black_box(__getauxval as extern "C" fn(_) -> _)(kind)
    }

    /// These moved from libpthread into libc with glibc 2.34, and a reference to one would tie the
    /// library to its side of that move. A program without libpthread has one thread, whose exit
    /// needs no notice.
    macro_rules! look_up {
        ($($name:ident),*) => {$(
            alias!(concat!("__wrap_", stringify!($name)) => $name);

            unsafe extern "C" fn $name(first: usize, second: usize, third: usize) -> c_int {
                // SAFETY: each takes at most three words, for which the caller answers.
                unsafe {
                    let next = Function::$name.find::<unsafe extern "C" fn(usize, usize, usize) -> c_int>();
                    next.map_or(0, |next| next(first, second, third))
                }
            }
        )*};
    }

    look_up!(
        pthread_key_create,
        pthread_key_delete,
        pthread_setspecific,
        pthread_getcpuclockid,
        pthread_getattr_np,
        pthread_attr_getstack
    );
}
