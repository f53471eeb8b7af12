//! What the kernel gave the program at `exec`.

use core::ffi::{CStr, c_char};

use super::weak::weak;

/// The value of a variable, given as `NAME=`. Unlike `getenv`, this cannot be hooked, and it works
/// before libc has started.
pub(crate) fn variable(prefix: &[u8]) -> Option<&'static [u8]> {
    unsafe extern "C" {
        static mut environ: *const *const c_char;
    }
    // SAFETY: both lists hold C strings and end in null. As for `getenv`, nobody may change them
    // meanwhile.
    unsafe {
        let list = match environ.is_null() {
            true => initial_variables()?,
            false => environ,
        };
        let entries = (0..).map(|index| list.add(index).read());
        (entries.take_while(|entry| !entry.is_null()))
            .find_map(|entry| after(prefix, entry.cast()))
            .map(|value| CStr::from_ptr(value.cast()).to_bytes())
    }
}

/// # Safety
/// `text` is a C string, and `prefix` holds no NUL.
unsafe fn after(prefix: &[u8], text: *const u8) -> Option<*const u8> {
    prefix.iter().try_fold(text, |next, wanted| {
        // SAFETY: no byte so far was the NUL.
        unsafe { (next.read() == *wanted).then(|| next.add(1)) }
    })
}

/// The stack begins with a count, the arguments, a null, and then the variables.
fn initial_variables() -> Option<*const *const c_char> {
    // Weak, so that the library need not name the loader among its dependencies.
    let stack_end = weak!("__libc_stack_end") as *const *const *const c_char;
    // SAFETY: this reads that variable, and then the stack up to the null.
    unsafe {
        let stack = *stack_end.as_ref()?;
        let null = (1..).find(|index| stack.add(*index).read().is_null())?;
        Some(stack.add(null + 1))
    }
}

/// Whether the program gained privileges, so that whoever started it is not to be trusted.
pub(crate) fn is_privileged() -> bool {
    // SAFETY: `getauxval` only reads the auxiliary vector.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// Whether AddressSanitizer is linked in. It sees only the blocks of its own `malloc`.
pub(crate) fn has_address_sanitizer() -> bool {
    weak!("__asan_init") != 0
}

/// The path that the program was started by.
pub(crate) fn started_as() -> Option<&'static [u8]> {
    // SAFETY: the entry is null, or a C string at the top of the stack.
    unsafe {
        let path = libc::getauxval(libc::AT_EXECFN) as *const c_char;
        (!path.is_null()).then(|| CStr::from_ptr(path).to_bytes())
    }
}
