//! What the kernel will say of this process's own memory.

mod mappings;
mod own_file;
mod page_map;

use core::arch::asm;

pub(crate) use self::mappings::Mappings;
pub(crate) use self::page_map::{PageMap, Residency, Run, SURVEYED};
use super::{Errno, syscall, task};

/// Copies the words at `address`, up to the first that cannot be read, and returns their number.
pub(crate) fn read(address: usize, into: &mut [usize]) -> Result<usize, Errno> {
    let (to, from) = (
        [into.as_mut_ptr() as usize, size_of_val(into)],
        [address, size_of_val(into)],
    );
    let args = [
        task::thread() as usize,
        to.as_ptr() as usize,
        1,
        from.as_ptr() as usize,
        1,
        0,
    ];
    // SAFETY: an `iovec` is two words, and the kernel writes at most the buffer.
    match unsafe { syscall(libc::SYS_process_vm_readv, args) } {
        Err(Errno(libc::EFAULT)) => Ok(0),
        outcome => outcome.map(|bytes| bytes / 8),
    }
}

const PRESERVED: usize = if cfg!(target_arch = "aarch64") { 19 } else { 6 };

/// The registers in which a caller may have left a value.
#[inline(always)]
pub(crate) fn preserved_registers() -> [usize; PRESERVED] {
    let mut registers = [0; PRESERVED];
    // SAFETY: this writes only the array.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov [rax], rbx", "mov [rax + 8], rbp", "mov [rax + 16], r12", "mov [rax + 24], r13",
            "mov [rax + 32], r14", "mov [rax + 40], r15",
            in("rax") registers.as_mut_ptr(), options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("stp x19, x20, [x0]", "stp x21, x22, [x0, 16]", "stp x23, x24, [x0, 32]",
            "stp x25, x26, [x0, 48]", "stp x27, x28, [x0, 64]", "str x29, [x0, 80]",
            "stp d8, d9, [x0, 88]", "stp d10, d11, [x0, 104]", "stp d12, d13, [x0, 120]",
            "stp d14, d15, [x0, 136]",
            in("x0") registers.as_mut_ptr(), options(nostack, preserves_flags));
    }
    registers
}
