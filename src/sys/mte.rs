//! Arm's Memory Tagging Extension. Each granule of 16 bytes has a tag of four bits, and an access
//! faults unless its pointer has the same one. New and discarded pages have tag zero.

use core::arch::asm;
use core::marker::PhantomData;
use core::sync::atomic::Ordering::Relaxed;

use super::pages::Span;
use super::syscall;
use super::tags::{self, SHIFT};

pub(crate) const GRANULE: usize = 16;
/// The bit of a thread's state that suspends its checks.
const OVERRIDE: u64 = 1 << 25;

pub(crate) fn tag_of(pointer: usize) -> u8 {
    (pointer >> SHIFT) as u8 & 0xf
}

pub(crate) fn tagged(address: usize, tag: u8) -> usize {
    address | (usize::from(tag) << SHIFT)
}

/// Shows that the instructions exist.
#[derive(Clone, Copy)]
pub(crate) struct Mte(());

impl Mte {
    /// Checks the accesses of this thread and its descendants, to all that we map from now on.
    pub fn enable(is_synchronous: bool) -> Result<Self, &'static str> {
        const SET_TAGGED_ADDR_CTRL: usize = 55;
        tags::obstacle().map_or(Ok(()), Err)?;
        // The first bit lets system calls take tagged pointers.
        let control = if is_synchronous { 0b011 } else { 0b101 };
        // SAFETY: the call takes no pointer.
        unsafe { syscall(libc::SYS_prctl, [SET_TAGGED_ADDR_CTRL, control, 0, 0, 0]) }
            .map_err(|_| "the kernel refuses tagged pointers")?;
        tags::ARE_ON.store(true, Relaxed);
        Ok(Self(()))
    }

    /// # Safety
    /// `address` can be read.
    pub unsafe fn tag_at(self, mut address: usize) -> u8 {
        // SAFETY: the caller's promise.
        unsafe {
            asm!(".arch_extension memtag", "ldg {0}, [{0}]", inout(reg) address,
                options(nostack, readonly, preserves_flags));
        }
        tag_of(address)
    }

    /// Gives `tag` to each granule that `span` touches.
    ///
    /// # Safety
    /// Those are writable, and from now on the program reaches them only with that tag.
    pub unsafe fn paint(self, span: Span, tag: u8) {
        let mut rest = span.outer_pages(GRANULE);
        // SAFETY: the caller's promise.
        unsafe {
            while let Some(pair) = rest.take(2 * GRANULE) {
                asm!(".arch_extension memtag", "st2g {0}, [{0}]", in(reg) tagged(pair.start, tag),
                    options(nostack, preserves_flags));
            }
            if rest.len > 0 {
                asm!(".arch_extension memtag", "stg {0}, [{0}]", in(reg) tagged(rest.start, tag),
                    options(nostack, preserves_flags));
            }
        }
    }

    /// Suspends this thread's checks until the result is dropped. Calls may nest. A signal handler
    /// and the kernel are checked all the same.
    #[inline(always)]
    pub fn suspend(self) -> Unchecked {
        let before;
        // SAFETY: the register exists. Without `nomem`, no access is moved across this.
        unsafe {
            asm!(".arch_extension memtag", "mrs {}, tco", "msr tco, #1", out(reg) before,
                options(nostack, preserves_flags));
        }
        Unchecked(before, PhantomData)
    }

    /// The thread that a signal has interrupted goes on without checks.
    pub fn suspend_for_good(self, context: &mut libc::ucontext_t) {
        context.uc_mcontext.pstate |= OVERRIDE;
    }
}

/// Holds the state that this thread goes back to.
#[must_use]
pub(crate) struct Unchecked(u64, PhantomData<*const ()>);

impl Drop for Unchecked {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the value was read from the register.
        unsafe {
            asm!(".arch_extension memtag", "msr tco, {}", in(reg) self.0,
                options(nostack, preserves_flags));
        }
    }
}
