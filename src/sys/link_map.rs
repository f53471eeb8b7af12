//! The loader's list of modules, as it shows it to debuggers.

use core::ffi::{CStr, c_char, c_int};
use core::iter;
use core::ptr::NonNull;

use super::weak::weak;

/// The start of `struct link_map`.
#[repr(C)]
pub(super) struct LinkMap {
    pub bias: usize,
    pub name: *const c_char,
    pub dynamic_section: usize,
    next: *const LinkMap,
}

/// The start of `struct r_debug`.
#[repr(C)]
struct LoaderDebug {
    version: c_int,
    first: *const LinkMap,
}

impl LinkMap {
    /// The first of the list. Safe to keep: the program is never unloaded.
    pub fn program() -> Option<&'static Self> {
        #[cfg(not(target_env = "musl"))]
        let debug = weak!("_r_debug") as *const LoaderDebug;
        #[cfg(target_env = "musl")]
        let debug = {
            let pointer = weak!("_dl_debug_addr") as *const *const LoaderDebug;
            // SAFETY: the symbol is a pointer to the loader's record, if there is one.
            *unsafe { pointer.as_ref() }?
        };
        // SAFETY: the symbol is the loader's record, if there is one.
        unsafe { debug.as_ref()?.first.as_ref() }
    }

    /// The same, unless the program is static: then the list holds only what `dlopen` has added.
    pub fn linked_program() -> Option<&'static Self> {
        const DT_NEEDED: usize = 1;
        Self::program().filter(|program| {
            // SAFETY: the program is loaded.
            unsafe { dynamic_entry(program.dynamic_section, DT_NEEDED) }.is_some()
        })
    }

    pub fn is_libc(&self) -> bool {
        // SAFETY: the loader keeps a module's name, a C string, while the module is loaded.
        let name = (!self.name.is_null()).then(|| unsafe { CStr::from_ptr(self.name) });
        match cfg!(target_env = "musl") {
            // Its name differs from system to system.
            true => self.holds(weak!("__libc_start_main")),
            false => name.is_some_and(|name| name.to_bytes().ends_with(b"/libc.so.6")),
        }
    }

    /// A linker puts a library's code before its dynamic section.
    fn holds(&self, code: usize) -> bool {
        (self.bias..self.dynamic_section).contains(&code)
    }

    /// This module and the later ones, up to the first that `is_last`.
    ///
    /// # Safety
    /// None of them is unloaded while it is in use.
    pub unsafe fn onwards(&self, is_last: impl Fn(&Self) -> bool) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), move |map| match is_last(map) {
            true => None,
            // SAFETY: the caller's promise.
            false => unsafe { map.next.as_ref() },
        })
    }
}

/// The first value with that tag.
///
/// # Safety
/// `section` is zero, or the dynamic section of a loaded module.
pub(super) unsafe fn dynamic_entry(section: usize, wanted: usize) -> Option<usize> {
    let entries = NonNull::new(section as *mut [usize; 2])?;
    // SAFETY: the section is a list of tags and values, which ends at a tag of zero.
    let entries = (0..).map(|index| unsafe { entries.add(index).read() });
    let mut entries = entries.take_while(|&[tag, _]| tag != 0);
    entries.find_map(|[tag, value]| (tag == wanted).then_some(value))
}
