//! Reading and zeroing long spans, 32 bytes at a time, on x86-64 processors that can.
//!
//! # Safety
//! As in `bytes`, and the span's length `is_suitable`.

use core::arch::asm;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use crate::sys::pages::Span;

static IS_AVAILABLE: AtomicBool = AtomicBool::new(false);

cpufeatures::new!(has_avx2, "avx2");

pub(crate) fn detect() {
    IS_AVAILABLE.store(has_avx2::get(), Relaxed);
}

pub(super) fn is_suitable(len: usize) -> bool {
    len > 128 && IS_AVAILABLE.load(Relaxed)
}

/// Ends with `vzeroupper`, which changes every vector register.
macro_rules! avx2 {
    ($($line:literal),*; $($operands:tt)*) => {
        asm!(
            $($line,)* "vzeroupper", $($operands)*,
            out("xmm0") _, out("xmm1") _, out("xmm2") _, out("xmm3") _,
            out("xmm4") _, out("xmm5") _, out("xmm6") _, out("xmm7") _,
            out("xmm8") _, out("xmm9") _, out("xmm10") _, out("xmm11") _,
            out("xmm12") _, out("xmm13") _, out("xmm14") _, out("xmm15") _,
        )
    };
}

#[inline(always)]
pub(super) unsafe fn is_zero(span: Span) -> bool {
    let differing: usize;
    // SAFETY: the last 128 bytes are read first, and the loop stops before them or within them.
    unsafe {
        avx2!(
            "vmovdqu ymm0, [{last}]", "vmovdqu ymm1, [{last} + 32]",
            "vpor ymm0, ymm0, [{last} + 64]", "vpor ymm1, ymm1, [{last} + 96]",
            "2:",
            "vpor ymm0, ymm0, [{at}]", "vpor ymm1, ymm1, [{at} + 32]",
            "vpor ymm0, ymm0, [{at} + 64]", "vpor ymm1, ymm1, [{at} + 96]",
            "sub {at}, -128", "cmp {at}, {last}", "jb 2b",
            "vpor ymm0, ymm0, ymm1", "xor {at:e}, {at:e}", "vptest ymm0, ymm0", "setnz {at:l}";
            at = inout(reg) span.start => differing, last = in(reg) span.end() - 128,
            options(nostack, readonly)
        );
    }
    differing == 0
}

#[inline(always)]
pub(super) unsafe fn wipe(span: Span) {
    // SAFETY: as in `is_zero`.
    unsafe {
        avx2!(
            "vpxor xmm0, xmm0, xmm0",
            "2:",
            "vmovdqu [{at}], ymm0", "vmovdqu [{at} + 32], ymm0",
            "vmovdqu [{at} + 64], ymm0", "vmovdqu [{at} + 96], ymm0",
            "sub {at}, -128", "cmp {at}, {last}", "jb 2b",
            "vmovdqu [{last}], ymm0", "vmovdqu [{last} + 32], ymm0",
            "vmovdqu [{last} + 64], ymm0", "vmovdqu [{last} + 96], ymm0";
            at = inout(reg) span.start => _, last = in(reg) span.end() - 128,
            options(nostack)
        );
    }
}
