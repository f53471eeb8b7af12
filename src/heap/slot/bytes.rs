//! Reading and zeroing a program's memory.
//!
//! All of it is assembly, for two reasons: an inspector reads bytes that another thread may be
//! writing, and a program may have hooked `memset`.
//!
//! # Safety
//! Every function needs its bytes to be accessible, and those that write need them to be the
//! caller's. A span starts and ends on a multiple of 16, unless a function says otherwise.

use core::arch::asm;
use core::hint::select_unpredictable;

#[cfg(target_arch = "x86_64")]
use super::avx2;
use crate::sys::{self, pages::Span};

const LEAST_PAGE: usize = 4096;

#[inline(always)]
pub(crate) unsafe fn load_u8(address: usize) -> u8 {
    let value: u32;
    // SAFETY: the caller vouches for the address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("movzx {:e}, byte ptr [{}]", lateout(reg) value, in(reg) address,
            options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("ldrb {:w}, [{}]", lateout(reg) value, in(reg) address,
            options(nostack, readonly, preserves_flags));
    }
    value as u8
}

#[inline(always)]
pub(crate) unsafe fn load_u64(address: usize) -> u64 {
    let value;
    // SAFETY: the caller vouches for the address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, [{}]", lateout(reg) value, in(reg) address,
            options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("ldr {}, [{}]", lateout(reg) value, in(reg) address,
            options(nostack, readonly, preserves_flags));
    }
    value
}

/// A plain store is enough: only assembly reads these bytes from another thread.
#[inline(always)]
pub(crate) unsafe fn store<T>(address: usize, value: T) {
    // SAFETY: the caller vouches for the address.
    unsafe { (address as *mut T).write_unaligned(value) }
}

/// Faults in the page at `address` for writing, and changes no byte. A read would fault twice.
pub(crate) unsafe fn touch(address: usize) {
    // SAFETY: the caller vouches for the address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("or byte ptr [{}], 0", in(reg) address, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("ldxrb {0:w}, [{1}]", "stxrb {2:w}, {0:w}, [{1}]", out(reg) _, in(reg) address,
            out(reg) _, options(nostack, preserves_flags));
    }
}

/// Calls `four` with groups of four addresses whose 16-byte pieces together cover `span`, which is
/// not empty. Pieces may overlap, so that sizes up to 64 need no branch.
#[inline(always)]
fn cover(span: Span, mut four: impl FnMut([usize; 4])) {
    let (start, last) = (span.start, span.end() - 16);
    if span.len <= 64 {
        let step = ((span.len + 16) >> 2) & 16;
        return four([start, start + step, last - step, last]);
    }
    let mut line = start;
    while line < last - 48 {
        four([line, line + 16, line + 32, line + 48]);
        line += 64;
    }
    four([last - 48, last - 32, last - 16, last]);
}

/// `span` is not empty.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(crate) unsafe fn is_zero(span: Span) -> bool {
    use core::arch::x86_64::{_mm_cmpeq_epi8, _mm_movemask_epi8, _mm_setzero_si128};
    // SAFETY: the caller vouches for the span, and every x86-64 processor has SSE2.
    unsafe {
        let mut bits = _mm_setzero_si128();
        if span.len <= 64 {
            let step = ((span.len + 16) >> 2) & 16;
            asm!(
                "movaps {bits}, [{start}]",
                "orps {bits}, [{start} + {step}]",
                "orps {bits}, [{start} + {len} - 16]",
                "orps {bits}, [{start} + {rest} - 16]",
                bits = out(xmm_reg) bits, start = in(reg) span.start, step = in(reg) step,
                len = in(reg) span.len, rest = in(reg) span.len - step,
                options(nostack, readonly, preserves_flags),
            );
        } else if avx2::is_suitable(span) {
            return avx2::is_zero(span);
        } else {
            asm!(
                "movaps {other}, [{start}]",
                "orps {bits}, [{start} + 16]",
                "orps {other}, [{start} + 32]",
                "orps {bits}, [{start} + 48]",
                "2:",
                "orps {other}, [{start} + {left}]",
                "orps {bits}, [{start} + {left} + 16]",
                "orps {other}, [{start} + {left} + 32]",
                "orps {bits}, [{start} + {left} + 48]",
                "sub {left}, 64",
                "ja 2b",
                "orps {bits}, {other}",
                bits = inout(xmm_reg) bits, other = out(xmm_reg) _,
                start = in(reg) span.start, left = inout(reg) span.len - 64 => _,
                options(nostack, readonly),
            );
        }
        _mm_movemask_epi8(_mm_cmpeq_epi8(bits, _mm_setzero_si128())) == 0xffff
    }
}

/// `span` is not empty.
#[cfg(target_arch = "aarch64")]
#[inline(always)]
pub(crate) unsafe fn is_zero(span: Span) -> bool {
    let mut bits = 0_u64;
    cover(span, |pieces| {
        for address in pieces {
            let (low, high): (u64, u64);
            // SAFETY: the caller vouches for the span.
            unsafe {
                asm!("ldp {}, {}, [{}]", out(reg) low, out(reg) high, in(reg) address,
                    options(nostack, readonly, preserves_flags));
            }
            bits |= low | high;
        }
    });
    bits == 0
}

/// `span` is not empty.
#[inline(always)]
pub(crate) unsafe fn wipe(span: Span) {
    #[cfg(target_arch = "x86_64")]
    type Piece = core::arch::x86_64::__m128i;
    #[cfg(target_arch = "aarch64")]
    type Piece = core::arch::aarch64::uint8x16_t;
    #[cfg(target_arch = "x86_64")]
    if avx2::is_suitable(span) {
        // SAFETY: the caller vouches for the span.
        return unsafe { avx2::wipe(span) };
    }
    cover(span, |pieces| {
        for address in pieces {
            // SAFETY: the caller vouches for the span. Volatile, so that it stays a store.
            unsafe { (address as *mut Piece).write_volatile(core::mem::zeroed()) }
        }
    });
}

/// As `is_zero`, for a span that may be empty. Whether it is, is often a matter of chance, so this
/// does not branch on it.
#[inline(always)]
pub(crate) unsafe fn is_zero_or_empty(span: Span) -> bool {
    static ZEROES: u128 = 0;
    let start = select_unpredictable(span.len == 0, &raw const ZEROES as usize, span.start);
    let len = span.len.max(16);
    // SAFETY: the caller vouches for the span.
    unsafe { is_zero(Span { start, len }) }
}

/// Whether the piece of 16 bytes that holds `last` is zero after it.
#[inline(always)]
pub(crate) unsafe fn is_zero_after(last: usize) -> bool {
    let (piece, position) = (last & !15, last % 16);
    // SAFETY: the caller vouches for the piece.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        {
            let zero_bytes: u32;
            asm!("pxor {0}, {0}", "pcmpeqb {0}, [{1}]", "pmovmskb {2:e}, {0}", out(xmm_reg) _,
                in(reg) piece, lateout(reg) zero_bytes, options(nostack, readonly, preserves_flags));
            (zero_bytes ^ 0xffff) >> position <= 1
        }
        #[cfg(target_arch = "aarch64")]
        {
            let bytes = u128::from(load_u64(piece)) | u128::from(load_u64(piece + 8)) << 64;
            bytes >> (8 * position) <= 0xff
        }
    }
}

/// As `is_zero`, for a span of any length and alignment. It reads the whole of the piece in which
/// the span starts.
pub(crate) unsafe fn is_any_zero(span: Span) -> bool {
    let middle = span.inner_pages(16);
    // SAFETY: the caller vouches for the span.
    unsafe {
        let zero = |start, end| (start..end).fold(0, |bits, address| bits | load_u8(address)) == 0;
        if middle.start > span.end() {
            return zero(span.start, span.end());
        }
        (middle.start == span.start || is_zero_after(span.start - 1))
            && is_zero_or_empty(middle)
            && zero(middle.end(), span.end())
    }
}

/// Whether every word of `span`, which starts and ends on a multiple of 8, is `value`.
#[inline]
pub(crate) unsafe fn is_filled(span: Span, value: u64) -> bool {
    // SAFETY: the caller vouches for the span.
    let differing = |word: usize| unsafe { load_u64(span.start + 8 * word) ^ value };
    (0..span.len / 8).fold(0, |bits, word| bits | differing(word)) == 0
}

/// Sets every word of `span`, which starts and ends on a multiple of 8, to `value`.
#[inline]
pub(crate) unsafe fn fill(span: Span, value: u64) {
    // SAFETY: the caller vouches for the span.
    (0..span.len / 8).for_each(|word| unsafe { store(span.start + 8 * word, value) });
}

/// The parts of `span` that lie in one page each.
fn by_page(span: Span) -> impl Iterator<Item = Span> {
    let mut rest = span;
    core::iter::from_fn(move || {
        let len = rest.len.min(LEAST_PAGE - rest.start % LEAST_PAGE);
        rest.take(len).filter(|part| part.len > 0)
    })
}

/// As `is_any_zero`, but quick to see that a page is in use.
#[inline(always)]
unsafe fn is_blank(part: Span) -> bool {
    // SAFETY: the caller vouches for the part.
    unsafe { (part.len < 8 || load_u64(part.start) == 0) && is_any_zero(part) }
}

/// Zeroes a span of any length and alignment, but writes to no page that is zero already. Reading
/// a page that was never touched costs no memory.
pub(crate) unsafe fn wipe_used_pages(span: Span) {
    let mut used_from = span.start;
    // SAFETY: the caller vouches for the span.
    unsafe {
        for blank in by_page(span).filter(|&part| is_blank(part)) {
            wipe_long(Span::between(used_from, blank.start));
            used_from = blank.end();
        }
        wipe_long(Span::between(used_from, span.end()));
    }
}

/// Copies a span of any length to `to`, but writes to no page that is zero and would stay so.
pub(crate) unsafe fn copy_used_pages(from: Span, to: usize) {
    // SAFETY: the caller vouches for both ranges, which do not overlap.
    unsafe {
        for target in by_page(Span { start: to, ..from }) {
            let start = from.start + (target.start - to);
            if !(is_blank(Span { start, ..target }) && is_blank(target)) {
                sys::copy(start as *const u8, target.start as *mut u8, target.len);
            }
        }
    }
}

/// Zeroes a span of any length and alignment.
pub(crate) unsafe fn wipe_long(span: Span) {
    // SAFETY: the caller vouches for the span.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if span.len >= 2048 {
            return asm!("rep stosb", inout("rdi") span.start => _, inout("rcx") span.len => _,
                in("al") 0_u8, options(nostack, preserves_flags));
        }
        let mut middle = span.inner_pages(16);
        match middle.len {
            0 => middle.start = span.end(),
            _ => wipe(middle),
        }
        for address in (span.start..middle.start).chain(middle.end()..span.end()) {
            (address as *mut u8).write_volatile(0);
        }
    }
}
