//! The loader's list of modules, as it shows it to debuggers.

use core::ffi::{c_char, c_int};
use core::iter;

use super::weak::weak;

/// The start of `struct link_map`.
#[repr(C)]
pub(super) struct LinkMap {
    pub bias: usize,
    pub name: *const c_char,
    pub dynamic_section: usize,
    pub next: *const LinkMap,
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
            unsafe { dynamic_entries(program.dynamic_section) }.any(|[tag, _]| tag == DT_NEEDED)
        })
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

/// Tags and their values.
///
/// # Safety
/// `section` is zero, or the dynamic section of a loaded module.
pub(super) unsafe fn dynamic_entries(section: usize) -> impl Iterator<Item = [usize; 2]> {
    let first = section as *const [usize; 2];
    // SAFETY: the section is a list of them, which ends at a tag of zero.
    let entry = move |index| (section != 0).then(|| unsafe { first.add(index).read() });
    (0..).map_while(entry).take_while(|&[tag, _]| tag != 0)
}
