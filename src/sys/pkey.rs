//! Memory protection keys: pages that a thread can reach only while it says so.

use core::marker::PhantomData;

use super::pages::{self, Access, Span};
use super::{Errno, syscall};

/// Each key has two bits in the register of rights: one denies access, and one denies writing.
const DENY_ACCESS: u32 = 0b01;
const DENY_ALL: u32 = 0b11;

/// A key whose pages are inaccessible outside [`Key::unlock`], or no key at all.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Key {
    /// Its bits in the register of rights.
    bits: u32,
}

impl Key {
    pub const NONE: Self = Self { bits: 0 };

    /// Every thread starts out denied: this one by the call, and the others by the kernel's
    /// default, which signal handlers get too.
    pub fn allocate() -> Result<&'static Self, Errno> {
        /// Read-only, as all that decides where metadata lies must be.
        static KEYS: [Key; 16] = {
            let (mut keys, mut number) = ([Key::NONE; 16], 1);
            while number < keys.len() {
                keys[number].bits = DENY_ALL << (2 * number);
                number += 1;
            }
            keys
        };
        if !rights::exist() {
            return Err(Errno(libc::EOPNOTSUPP));
        }
        // SAFETY: the call takes no pointer.
        let number = unsafe { syscall(libc::SYS_pkey_alloc, [0, DENY_ACCESS as usize]) }?;
        // Key 0 is everybody's, so only a sandbox that fakes success answers with it.
        KEYS.get(number)
            .filter(|_| number != 0)
            .ok_or(Errno(libc::ENOSYS))
    }

    /// # Safety
    /// No page has the key, and it is not used again.
    pub unsafe fn free(self) {
        if self != Self::NONE {
            // SAFETY: the call takes no pointer.
            let _ = unsafe { syscall(libc::SYS_pkey_free, [self.number()]) };
        }
    }

    fn number(self) -> usize {
        self.bits.trailing_zeros() as usize / 2
    }

    /// Gives the key to the inaccessible mapping `span`. `sample` is a smaller one that has it
    /// already: a copy of that keeps the key, and needs no call that a sandbox might forbid.
    ///
    /// # Safety
    /// Both are the caller's.
    pub unsafe fn cover(self, span: Span, sample: Option<Span>) -> Result<(), Errno> {
        if self == Self::NONE {
            return Ok(());
        }
        // SAFETY: neither has contents, and the copy is not handed on.
        unsafe {
            match sample.and_then(|sample| pages::detach(sample, 0).ok()) {
                Some(copy) => {
                    pages::attach(copy, span, Access::None).inspect_err(|_| pages::unmap(copy))
                }
                None => self.protect(span, Access::None, self.number()),
            }
        }
    }

    /// Makes `span`, which this key covers, read-only and readable without it.
    ///
    /// # Safety
    /// As for `pages::protect`.
    pub unsafe fn publish(self, span: Span) -> Result<(), Errno> {
        // SAFETY: the caller owns the span.
        unsafe { self.protect(span, Access::Read, 0) }
    }

    unsafe fn protect(self, span: Span, access: Access, number: usize) -> Result<(), Errno> {
        let args = [span.start, span.len, access as usize, number];
        // SAFETY: the caller owns the span.
        unsafe {
            match self {
                Self::NONE => pages::protect(span, access),
                _ => syscall(libc::SYS_pkey_mprotect, args).map(drop),
            }
        }
    }

    /// Lets this thread reach the key's pages until the result is dropped. Calls may nest.
    #[inline(always)]
    pub fn unlock(self) -> Unlocked {
        let mut before = 0;
        if self != Self::NONE {
            // SAFETY: a key was allocated, so the register exists.
            unsafe {
                let now = rights::get();
                if now & self.bits != 0 {
                    rights::set(now & !self.bits);
                    before = now;
                }
            }
        }
        Unlocked {
            before,
            this_thread: PhantomData,
        }
    }
}

/// A thread's access to the pages of a key.
#[must_use]
pub(crate) struct Unlocked {
    /// The rights to go back to. Zero if they were left as they were.
    before: u32,
    this_thread: PhantomData<*const ()>,
}

impl Drop for Unlocked {
    #[inline(always)]
    fn drop(&mut self) {
        if self.before != 0 {
            // SAFETY: the value was read from the register.
            unsafe { rights::set(self.before) }
        }
    }
}

/// The PKRU register. `get` and `set` need it to `exist`.
#[cfg(target_arch = "x86_64")]
mod rights {
    use core::arch::asm;
    use core::arch::x86_64::{__cpuid_count, __get_cpuid_max};

    /// Whether the processor has keys, and the kernel has switched them on.
    #[allow(unused_unsafe)] // These intrinsics are safe in newer versions of Rust.
    pub fn exist() -> bool {
        const OSPKE: u32 = 1 << 4;
        // SAFETY: every x86-64 processor has `cpuid`.
        unsafe { __get_cpuid_max(0).0 >= 7 && __cpuid_count(7, 0).ecx & OSPKE != 0 }
    }

    #[inline(always)]
    pub unsafe fn get() -> u32 {
        let rights;
        // SAFETY: the register exists.
        unsafe {
            asm!("rdpkru", out("eax") rights, in("ecx") 0, out("edx") _,
                options(nostack, nomem, preserves_flags));
        }
        rights
    }

    #[inline(always)]
    pub unsafe fn set(rights: u32) {
        // SAFETY: the register exists. Without `nomem`, no access is moved across this.
        unsafe {
            asm!("wrpkru", in("eax") rights, in("ecx") 0, in("edx") 0,
                options(nostack, preserves_flags));
        }
    }
}

/// AArch64's permission overlays are not used, so no key is ever allocated.
#[cfg(not(target_arch = "x86_64"))]
mod rights {
    pub fn exist() -> bool {
        false
    }

    pub unsafe fn get() -> u32 {
        0
    }

    pub unsafe fn set(_: u32) {}
}
