//! Code that asks the C library itself for `malloc`, and so would pass guarder by.
//!
//! A library loaded with `RTLD_DEEPBIND` does, as PHP's extensions are. So does `dlsym` on libc's
//! handle, as under Python's `ctypes`. Their blocks would end up in the wrong allocator's `free`.

use crate::sys::exports;

/// All that give or take a block. One string, as an array would need a relocation for each.
const NAMES: &[u8] = b"malloc calloc realloc free cfree free_sized free_aligned_sized \
    aligned_alloc memalign posix_memalign valloc pvalloc malloc_usable_size \
    __libc_malloc __libc_calloc __libc_realloc __libc_free \
    __libc_memalign __libc_valloc __libc_pvalloc";

/// Taking over dirties a dozen of libc's pages, for the sake of code that only these four functions
/// can reach. So it is left to their first call, if that will come to us.
pub(super) fn can_wait() -> bool {
    let mut names = b"dlopen dlmopen dlsym dlvsym".split(|&byte| byte == b' ');
    names.all(exports::is_won_by_us)
}

/// Points libc's names at our functions: all of them or none.
pub(super) fn take_over() -> Option<()> {
    let libc = exports::up_to_libc().find(|module| module.is_libc)?;
    let ours = exports::up_to_libc().find(|module| module.is_own)?;
    let names = || {
        NAMES
            .split(|&byte| byte == b' ')
            .filter(|name| libc.defines(name))
    };
    let stand_in = |name| libc.address(name).and(ours.address(usual_name(name)));
    names().all(|name| stand_in(name).is_some()).then_some(())?;
    // SAFETY: each is our function for that name.
    unsafe { libc.redirect(names().filter_map(|name| Some((name, stand_in(name)?)))) }
}

/// An executable may export no other, and Valgrind replaces no other.
fn usual_name(name: &[u8]) -> &[u8] {
    match name {
        b"cfree" => b"free",
        _ => name.strip_prefix(b"__libc_").unwrap_or(name),
    }
}
