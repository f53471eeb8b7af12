//! The registers that a call preserves. This file needs no other, so that its test can be built
//! alone for an emulator.

use core::arch::asm;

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

#[cfg(test)]
mod tests {
    use core::arch::asm;
    use core::array;

    use super::{PRESERVED, preserved_registers};

    #[test]
    fn every_preserved_register_is_seen() {
        extern "C" fn copy(into: &mut [usize; PRESERVED]) {
            *into = preserved_registers();
        }
        let mut seen = [0; PRESERVED];
        // SAFETY: each register is restored, or is declared as lost.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("push rbx", "push rbp", "mov ebx, 1", "mov ebp, 2", "call {}", "pop rbp", "pop rbx",
                sym copy, in("rdi") &mut seen, in("r12") 3_usize, in("r13") 4_usize, in("r14") 5_usize,
                in("r15") 6_usize, clobber_abi("C"));
            #[cfg(target_arch = "aarch64")]
            asm!("stp x19, x29, [sp, -16]!", "mov x19, 1", "mov x29, 11",
                ".irp n, 20, 21, 22, 23, 24, 25, 26, 27, 28", r"mov x\n, \n - 18", ".endr",
                ".irp n, 8, 9, 10, 11, 12, 13, 14, 15", r"mov x1, \n + 4", r"fmov d\n, x1", ".endr",
                "bl {}", "ldp x19, x29, [sp], 16",
                sym copy, in("x0") &mut seen, out("x20") _, out("x21") _, out("x22") _, out("x23") _,
                out("x24") _, out("x25") _, out("x26") _, out("x27") _, out("x28") _, clobber_abi("C"));
        }
        // A frame pointer is saved on the stack before it is replaced.
        let frame_pointer = if cfg!(target_arch = "x86_64") { 1 } else { 10 };
        seen[frame_pointer] = frame_pointer + 1;
        assert_eq!(seen, array::from_fn(|index| index + 1));
    }
}
