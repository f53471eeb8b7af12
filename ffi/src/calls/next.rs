//! Where each function goes after ours.
//!
//! The addresses are looked up once, all together, and are then read-only: otherwise one stray write
//! could redirect every copy. No function has a relocation or a page of its own, so one that a
//! program never calls costs it a look into libc's hash table.

use core::mem::transmute_copy;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use super::{FIRST_HELPER, Function, NAMES};
use crate::raw::exports::{self, Exports, Name};

const COUNT: usize = NAMES.len();

/// It starts as zeroes, and so can be read before the loader has relocated this library. Another
/// library's `ifunc` resolver may copy that early.
struct Table {
    addresses: [AtomicUsize; COUNT],
    is_libcs: [AtomicBool; COUNT],
    is_complete: AtomicBool,
}

#[unsafe(link_section = ".data.rel.ro")]
static TABLE: Table = Table {
    addresses: [const { AtomicUsize::new(0) }; COUNT],
    is_libcs: [const { AtomicBool::new(false) }; COUNT],
    is_complete: AtomicBool::new(false),
};

/// A name that needs no relocation, as a `&str` would.
struct Key {
    text: [u8; 23],
    len: u8,
    hash: u32,
}

static KEYS: [Key; COUNT] = {
    let mut keys = [const { Key::new("") }; COUNT];
    let mut index = 0;
    while index < COUNT {
        keys[index] = Key::new(NAMES[index]);
        index += 1;
    }
    keys
};

impl Key {
    const fn new(name: &str) -> Self {
        let (mut text, len) = ([0; _], name.len());
        text.split_at_mut(len).0.copy_from_slice(name.as_bytes());
        let (len, hash) = (len as u8, Name::new(name.as_bytes()).hash);
        Self { text, len, hash }
    }

    fn name(&self) -> Name<'_> {
        let (text, hash) = (&self.text[..self.len.into()], self.hash);
        Name { text, hash }
    }
}

impl Function {
    /// The next definition, if the table has it.
    ///
    /// # Safety
    /// `T` is the type of this function.
    #[inline(always)]
    pub(super) unsafe fn bound<T>(self) -> Option<T> {
        let address = TABLE.addresses[self as usize].load(Relaxed);
        // SAFETY: the caller's promise.
        (address != 0).then(|| unsafe { transmute_copy(&address) })
    }

    /// The next definition, if there is one and this library has been relocated.
    ///
    /// # Safety
    /// As for `bound`.
    #[inline(always)]
    pub(super) unsafe fn find<T>(self) -> Option<T> {
        // SAFETY: the caller's promise.
        unsafe { (self.bound()).or_else(|| self.search().map(|address| transmute_copy(&address))) }
    }

    #[cold]
    #[inline(never)]
    fn search(self) -> Option<usize> {
        match TABLE.is_complete.load(Acquire) {
            true => None,
            false => candidates().find_map(|module| address_in(&module, self as usize)),
        }
    }

    /// Whether the next definition is known to be no hook.
    pub(super) fn is_libcs(self) -> bool {
        TABLE.is_libcs[self as usize].load(Relaxed)
    }

    #[cfg(target_env = "gnu")]
    pub(super) fn c_name(self) -> *const u8 {
        KEYS[self as usize].text.as_ptr()
    }
}

/// The modules after ours, or libc if that comes first. Before glibc 2.34 some names are not
/// libc's, so all the others follow.
fn candidates() -> impl Iterator<Item = Exports> {
    // SAFETY: this runs as the library is loaded, when no module can be unloaded. On musl it may
    // run later, but musl never unloads one.
    let all = || unsafe { exports::all() };
    let later = all().skip_while(|module| !module.is_own && !module.is_libc);
    later.chain(all()).filter(|module| !module.is_own)
}

fn address_in(module: &Exports, index: usize) -> Option<usize> {
    let index = match index {
        FIRST_HELPER.. if !module.is_libc => return None,
        // glibc has two versions of `memcpy`, and old programs count on theirs being `memmove`.
        _ if module.is_libc && index == Function::memcpy as usize => Function::memmove as usize,
        _ => index,
    };
    module.address_for_libc(KEYS[index].name())
}

/// # Safety
/// `.data.rel.ro` can be written.
unsafe fn fill_table() {
    let mut missing = COUNT;
    for module in candidates() {
        for (index, place) in TABLE.addresses.iter().enumerate() {
            if place.load(Relaxed) == 0
                && let Some(address) = address_in(&module, index)
            {
                place.store(address, Relaxed);
                TABLE.is_libcs[index].store(module.is_libc, Relaxed);
                missing -= 1;
            }
        }
        if missing == 0 {
            break;
        }
    }
    TABLE.is_complete.store(missing < COUNT, Release);
}

// This constructor is an `ifunc`. So glibc calls `while_relocating` for its address: before any
// library's constructor, and before it makes the table read-only. That takes no system call.
#[cfg(target_env = "gnu")]
core::arch::global_asm!(
    ".globl guarder_bind; .hidden guarder_bind",
    ".type guarder_bind, %gnu_indirect_function",
    ".set guarder_bind, {}",
    ".pushsection .init_array.00099, \"aw\", %init_array",
    ".balign 8",
    ".quad guarder_bind",
    ".popsection",
    sym while_relocating,
);

#[cfg(target_env = "gnu")]
extern "C" fn while_relocating() -> extern "C" fn() {
    // SAFETY: the loader is still writing there itself.
    unsafe { fill_table() };
    constructor
}

#[cfg(target_env = "musl")]
#[used]
#[unsafe(link_section = ".init_array.00099")]
static ON_LOAD: extern "C" fn() = constructor;

/// musl has no `ifunc`. And an executable that names `_r_debug` may have a copy of it, which hides
/// the list of modules until that executable is relocated too.
extern "C" fn constructor() {
    if !TABLE.is_complete.load(Relaxed) {
        // SAFETY: the loader runs a constructor once, after relocation.
        unsafe { crate::raw::with_constants_writable(|| fill_table()) };
    }
}
