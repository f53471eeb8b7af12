//! The loader's functions, through which a program can reach libc's own `malloc`.
//!
//! The first call of any has libc's names pointed at ours. Each then goes on with its return address
//! in place, since that tells the loader whose search path and whose `RTLD_NEXT` is meant.

use core::ffi::{c_char, c_int};
use core::mem::transmute;

use super::Function;
use super::variadic::Verdict;
use crate::raw::{self, exports};

variadic!(dlopen, |_call| pass_on(Function::dlopen));
variadic!(dlmopen, |_call| pass_on(Function::dlmopen));
variadic!(dlsym, |_call| pass_on(Function::dlsym));
variadic!(dlvsym, |_call| pass_on(Function::dlvsym));

fn pass_on(function: Function) -> Verdict {
    // SAFETY: the address is only jumped to.
    match unsafe { function.find() }.or_else(|| from_libdl(function)) {
        Some(next) => {
            raw::take_over_libc_names();
            Verdict::go_to(next)
        }
        None => Verdict::give(0),
    }
}

/// Before glibc 2.34 these are in libdl, which a linker that has seen ours may have dropped.
#[cold]
fn from_libdl(function: Function) -> Option<usize> {
    type Open = unsafe extern "C" fn(*const c_char, c_int) -> usize;
    type Symbol = unsafe extern "C" fn(usize, *const u8) -> usize;
    // SAFETY: these are the functions' types, and both names end in NUL.
    unsafe {
        let open = transmute::<usize, Open>(exports::find(b"__libc_dlopen_mode")?);
        let symbol = transmute::<usize, Symbol>(exports::find(b"__libc_dlsym")?);
        let library = Some(open(c"libdl.so.2".as_ptr(), libc::RTLD_LAZY)).filter(|&it| it != 0)?;
        Some(symbol(library, function.c_name())).filter(|&it| it != 0)
    }
}
