//! Looks at a call and then lets it go on untouched, whatever its arguments. Stable Rust cannot
//! define a function that takes `...`.

use core::arch::naked_asm;
use core::ptr;

const WORDS: usize = if cfg!(target_arch = "x86_64") { 6 } else { 8 };

/// The registers that may hold arguments, as [`enter`] leaves them on the stack.
#[repr(C)]
pub(super) struct Call {
    words: [usize; WORDS],
    vectors: [u128; 8],
    /// The return address, and `rax` or the frame pointer. The other arguments follow.
    linkage: [usize; 2],
}

/// What a `va_list` holds. A function takes one by reference, and uses it up.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct List {
    next_word: u32,
    next_vector: u32,
    stack: usize,
    registers: usize,
}

/// What a `va_list` holds. A function takes one by reference, and uses it up.
#[cfg(target_arch = "aarch64")]
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct List {
    stack: usize,
    words_end: usize,
    vectors_end: usize,
    next_word: i32,
    next_vector: i32,
}

impl Call {
    /// The first arguments.
    #[inline(always)]
    pub fn words<const N: usize>(&self) -> [usize; N] {
        core::array::from_fn(|index| self.words[index])
    }

    /// The arguments after the first `fixed`.
    #[inline(always)]
    pub fn rest(&self, fixed: usize) -> List {
        let start = ptr::from_ref(self) as usize;
        let stack = start + size_of::<Self>();
        #[cfg(target_arch = "x86_64")]
        return List {
            next_word: 8 * fixed as u32,
            next_vector: 8 * WORDS as u32,
            stack,
            registers: start,
        };
        #[cfg(target_arch = "aarch64")]
        return List {
            stack,
            words_end: self.vectors.as_ptr() as usize,
            vectors_end: self.linkage.as_ptr() as usize,
            next_word: -8 * (WORDS - fixed) as i32,
            next_vector: -(size_of_val(&self.vectors) as i32),
        };
    }

    /// A copy of the `va_list` that follows the first `fixed` arguments.
    ///
    /// # Safety
    /// There is one.
    #[inline(always)]
    pub unsafe fn list(&self, fixed: usize) -> List {
        // SAFETY: the caller's promise.
        unsafe { *(self.words[fixed] as *const List) }
    }
}

/// What becomes of a call.
#[repr(C)]
pub(super) struct Verdict {
    result: usize,
    next: usize,
}

impl Verdict {
    /// It goes on to that function.
    pub fn go_to(next: usize) -> Self {
        Self { result: 0, next }
    }

    /// It returns.
    pub fn give(result: usize) -> Self {
        Self { result, next: 0 }
    }
}

/// Is jumped to, with an `extern "C" fn(&Call) -> Verdict` in `r11` or `x9`.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn enter() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "sub rsp, 184; .cfi_def_cfa_offset 192",
        "mov [rsp], rdi; mov [rsp + 8], rsi; mov [rsp + 16], rdx",
        "mov [rsp + 24], rcx; mov [rsp + 32], r8; mov [rsp + 40], r9",
        ".irp n, 0,1,2,3,4,5,6,7; movups [rsp + 48 + 16 * \\n], xmm\\n; .endr",
        "mov [rsp + 176], rax",
        "mov rdi, rsp; call r11",
        "mov r11, rdx; test r11, r11; cmovnz rax, [rsp + 176]",
        "mov rdi, [rsp]; mov rsi, [rsp + 8]; mov rdx, [rsp + 16]",
        "mov rcx, [rsp + 24]; mov r8, [rsp + 32]; mov r9, [rsp + 40]",
        ".irp n, 0,1,2,3,4,5,6,7; movups xmm\\n, [rsp + 48 + 16 * \\n]; .endr",
        "lea rsp, [rsp + 184]; .cfi_def_cfa_offset 8",
        "jz 2f; jmp r11",
        "2: ret",
        ".cfi_endproc",
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "sub sp, sp, #208; .cfi_def_cfa_offset 208",
        "stp x29, x30, [sp, #192]; .cfi_offset x29, -16; .cfi_offset x30, -8",
        "stp x0, x1, [sp]; stp x2, x3, [sp, #16]; stp x4, x5, [sp, #32]; stp x6, x7, [sp, #48]",
        "stp q0, q1, [sp, #64]; stp q2, q3, [sp, #96]; stp q4, q5, [sp, #128]; stp q6, q7, [sp, #160]",
        "mov x0, sp; blr x9",
        "mov x16, x1; cbz x16, 2f",
        "ldp x0, x1, [sp]; ldp x2, x3, [sp, #16]; ldp x4, x5, [sp, #32]; ldp x6, x7, [sp, #48]",
        "ldp q0, q1, [sp, #64]; ldp q2, q3, [sp, #96]; ldp q4, q5, [sp, #128]; ldp q6, q7, [sp, #160]",
        "2: ldp x29, x30, [sp, #192]; .cfi_restore x29; .cfi_restore x30",
        "add sp, sp, #208; .cfi_def_cfa_offset 0",
        "cbz x16, 3f; br x16",
        "3: ret",
        ".cfi_endproc",
    );
}
