//! `memcpy`, `memmove` and `memset` that stay within heap blocks.
//!
//! Each checks its ranges, then goes on to the definition that would have won without ours: libc's,
//! or a hook in a later library. The allocator's own copies do not come here.

use guarder_trampolines::{Function, Target, aim, fill_bytes, move_bytes};

use crate::raw::exports::{self, Exports};
use crate::raw::{self, Access};
use crate::unhooked;

/// The index of each function is that in this list. From `FORTIFIED` on, they repeat with `room`.
const NAMES: &[u8] = b"memcpy memmove memset __memcpy_chk __memmove_chk __memset_chk";
const MEMCPY: usize = 0;
const MEMSET: usize = 2;
const FORTIFIED: usize = 3;

#[unsafe(link_section = ".data.rel.ro")]
static NEXT: [Target; 6] = [const { Target::new() }; 6];

/// Aims the exported functions at the checks, or straight past them.
///
/// # Safety
/// `.data.rel.ro` can be written.
pub(crate) unsafe fn start() {
    let Some(libc) = exports::up_to_libc().find(|module| module.is_libc) else {
        return;
    };
    // SAFETY: the caller's promise.
    unsafe { unhooked::copy_with(&libc) };
    let is_on = raw::checks_copies();
    let checks: [Function; 6] = [
        checked::<0>,
        checked::<1>,
        checked::<2>,
        checked::<3>,
        checked::<4>,
        checked::<5>,
    ];
    let mut targets = checks.map(|check| check as usize);
    for (index, name) in NAMES.split(|&byte| byte == b' ').enumerate() {
        let next = find_next(index, name, &libc);
        // musl has no fortified forms, so there ours always check the room.
        let plain = || NEXT[index % FORTIFIED].get().map(|plain| plain as usize);
        // SAFETY: it has that name, or does the same once the room is checked.
        unsafe { NEXT[index].set(next.or_else(plain)) };
        if !is_on && let Some(next) = next {
            targets[index] = next;
        }
    }
    // SAFETY: each is the function of that name, or its check.
    unsafe { aim(&targets) };
}

fn find_next(index: usize, name: &[u8], libc: &Exports) -> Option<usize> {
    let later = exports::up_to_libc().skip_while(|module| !module.is_own);
    let mut hooks = later.skip(1).filter(|module| !module.is_libc);
    // glibc has two versions of `memcpy`, and old programs count on theirs being `memmove`.
    let libcs_name = if index == MEMCPY { b"memmove" } else { name };
    (hooks.find_map(|module| module.address(name))).or_else(|| libc.address(libcs_name))
}

unsafe extern "C" fn checked<const INDEX: usize>(
    to: *mut u8,
    second: usize,
    len: usize,
    room: usize,
) -> *mut u8 {
    // This frees a register in the plain forms.
    let room = if INDEX < FORTIFIED { usize::MAX } else { room };
    let from = (INDEX % FORTIFIED != MEMSET).then_some(second as _);
    // SAFETY: the caller answers for the ranges.
    unsafe {
        if len <= room
            && raw::surely_fit(to, from, len)
            && let Some(next) = NEXT[INDEX].get()
        {
            return next(to, second, len, room);
        }
        check_closely(to, second, len, room, INDEX)
    }
}

/// Under `on_error=log`, this does the part of the job that stays within the blocks.
#[cold]
#[inline(never)]
unsafe extern "C" fn check_closely(
    to: *mut u8,
    second: usize,
    len: usize,
    room: usize,
    index: usize,
) -> *mut u8 {
    let check = raw::check_copy;
    // glibc's message about the room names neither block nor caller, so ours goes first.
    let writable = check(to, len, Access::Write);
    if len > room {
        __chk_fail();
    }
    // SAFETY: the caller answers for the ranges, and these are no longer.
    unsafe {
        if index % FORTIFIED == MEMSET {
            return NEXT[index].or(fill_bytes)(to, second, writable, room);
        }
        let readable = check(second as _, writable, Access::Read);
        NEXT[index].or(move_bytes)(to, second, readable, room)
    }
}

#[cfg(not(target_env = "musl"))]
unsafe extern "C" {
    safe fn __chk_fail() -> !;
}

#[cfg(target_env = "musl")]
fn __chk_fail() -> ! {
    crate::malloc::system::refuse(c"guarder: buffer overflow detected\n")
}
