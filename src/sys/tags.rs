//! What any code needs to know of Arm's memory tags. On other processors these are constants.

use core::ffi::{CStr, c_char, c_int};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use super::file::File;

const CAN_EXIST: bool = cfg!(target_arch = "aarch64");
pub(super) const SHIFT: u32 = 56;

pub(super) static ARE_ON: AtomicBool = AtomicBool::new(false);

/// The address that `pointer` leads to.
#[inline(always)]
pub(crate) const fn untagged(pointer: usize) -> usize {
    pointer & !((CAN_EXIST as usize * 0xf) << SHIFT)
}

/// `flag` once tags are on, and otherwise zero.
#[inline(always)]
pub(super) fn if_on(flag: c_int) -> c_int {
    c_int::from(CAN_EXIST && ARE_ON.load(Relaxed)) * flag
}

/// Why this process cannot have tags.
pub(crate) fn obstacle() -> Option<&'static str> {
    const HWCAP2_MTE: u64 = 1 << 18;
    // SAFETY: `getauxval` only reads the auxiliary vector.
    if !CAN_EXIST || unsafe { libc::getauxval(libc::AT_HWCAP2) } & HWCAP2_MTE == 0 {
        Some("this machine has no memory tags")
    } else if glibc_minor().is_some_and(|minor| minor < 32) {
        Some("before glibc 2.32, string functions read past a block's tags")
    } else if thread_count().is_some_and(|count| count > 1) {
        Some("threads are already running, and their system calls would refuse tagged pointers")
    } else {
        None
    }
}

fn glibc_minor() -> Option<u32> {
    unsafe extern "C" {
        safe fn gnu_get_libc_version() -> *const c_char;
    }
    if !cfg!(target_env = "gnu") {
        return None;
    }
    // SAFETY: the version is a constant string.
    let version = unsafe { CStr::from_ptr(gnu_get_libc_version()) };
    number(version.to_bytes().strip_prefix(b"2.")?, b'.', 0)
}

/// libc's own flag will not do: `pthread_create` clears it, and only then allocates.
fn thread_count() -> Option<u32> {
    let (file, mut text) = (File::for_reading(c"/proc/self/stat").ok()?, [0; 512]);
    file.read(&mut text).ok()?;
    number(text.rsplit(|&byte| byte == b')').next()?, b' ', 18)
}

fn number(text: &[u8], separator: u8, index: usize) -> Option<u32> {
    let field = text.split(|&byte| byte == separator).nth(index)?;
    str::from_utf8(field).ok()?.parse().ok()
}
