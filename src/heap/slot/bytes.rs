//! Reading and zeroing a program's memory.
//!
//! All of it is assembly, for two reasons: an inspector reads bytes that another thread may be
//! writing, and a program may have hooked `memset`.
//!
//! # Safety
//! Every function needs its bytes to be accessible, and those that write need them to be the
//! caller's. A span starts and ends on a multiple of 16, unless a function says otherwise.

use core::arch::asm;
#[cfg(target_arch = "x86_64")]
use core::arch::x86_64::*;
use core::hint::select_unpredictable;

#[cfg(target_arch = "x86_64")]
use super::avx2;
use crate::sys::{self, pages::Span};

const LEAST_PAGE: usize = 4096;

/// The byte just before `address`.
#[inline(always)]
pub(crate) unsafe fn load_before(address: usize) -> u32 {
    let value;
    // SAFETY: the caller vouches for the byte.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("movzx {:e}, byte ptr [{} - 1]", lateout(reg) value, in(reg) address,
            options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("ldurb {:w}, [{}, -1]", lateout(reg) value, in(reg) address,
            options(nostack, readonly, preserves_flags));
    }
    value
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
        asm!("lock or byte ptr [{}], 0", in(reg) address, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("ldxrb {0:w}, [{1}]", "stxrb {2:w}, {0:w}, [{1}]", out(reg) _, in(reg) address,
            out(reg) _, options(nostack, preserves_flags));
    }
}

/// Runs an instruction on pieces of 16 bytes that together cover `$span`, which is not empty. Pieces may
/// overlap, so that sizes up to 64 need no branch, and tiny ones no loop.
#[cfg(target_arch = "x86_64")]
macro_rules! for_pieces {
    ($span:expr, $instruction:literal, $($operands:tt)*) => {{
        let (Span { start, len }, step) = ($span, (($span.len + 16) >> 2) & 16);
        if len <= 64 {
            asm!(".irp at, 0, {1}, {2}-16, {3}-16", $instruction, ".endr",
                in(reg) start, in(reg) step, in(reg) len - step, in(reg) len, $($operands)*);
        } else {
            asm!(".irp at, 0, 16, 32, 48", $instruction, ".endr",
                "2:", ".irp at, {1}, {1}+16, {1}+32, {1}+48", $instruction, ".endr", "sub {1}, 64", "ja 2b",
                in(reg) start, inout(reg) len - 64 => _, $($operands)*);
        }
    }};
}

#[cfg(target_arch = "x86_64")]
fn is_zero_vector(bits: __m128i) -> bool {
    // SAFETY: every x86-64 processor has SSE2.
    unsafe { _mm_cvtsi128_si64(_mm_packs_epi16(bits, bits)) == 0 }
}

/// `span` is not empty.
#[inline(always)]
pub(crate) unsafe fn is_zero(span: Span) -> bool {
    // SAFETY: the caller vouches for the span.
    unsafe { are_zero(&[span.start], span.len) }
}

/// Whether `len` bytes, and at least 16, are zero at each of `starts`.
#[inline(always)]
pub(crate) unsafe fn are_zero(starts: &[usize], len: usize) -> bool {
    let mut spans = starts.iter().map(|&start| Span { start, len });
    // SAFETY: the caller vouches for the spans.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        {
            if avx2::is_suitable(len) {
                return spans.all(|span| avx2::is_zero(span));
            }
            let mut bits = _mm_setzero_si128();
            for span in spans {
                for_pieces!(span, r"orps {bits}, [{0} + \at]", bits = inout(xmm_reg) bits,
                    options(nostack, readonly));
            }
            is_zero_vector(bits)
        }
        #[cfg(target_arch = "aarch64")]
        spans.all(|span| is_filled(span, 0))
    }
}

/// `span` is not empty.
#[inline(always)]
pub(crate) unsafe fn wipe(span: Span) {
    // SAFETY: the caller vouches for the span.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        match avx2::is_suitable(span.len) {
            true => avx2::wipe(span),
            false => for_pieces!(span, r"movaps [{0} + \at], {zero}",
                zero = in(xmm_reg) _mm_setzero_si128(), options(nostack)),
        }
        #[cfg(target_arch = "aarch64")]
        fill(span, 0);
    }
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

/// Whether the 16 bytes before `end` are zero from number `first` on.
#[inline(always)]
pub(crate) unsafe fn is_zero_from(first: usize, end: usize) -> bool {
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        {
            let zero_bytes: u32;
            asm!("pcmpeqb {0}, [{1} - 16]", "pmovmskb {2:e}, {0}",
                inout(xmm_reg) _mm_setzero_si128() => _, in(reg) end,
                lateout(reg) zero_bytes, options(nostack, readonly, preserves_flags));
            (zero_bytes ^ 0xffff) >> first == 0
        }
        #[cfg(target_arch = "aarch64")]
        {
            (u128::from(load_u64(end - 16)) | u128::from(load_u64(end - 8)) << 64) >> (8 * first)
                == 0
        }
    }
}

/// As `is_zero`, for a span of any length and alignment. It reads the whole of the piece in which
/// the span starts.
pub(crate) unsafe fn is_any_zero(span: Span) -> bool {
    let middle = span.inner_pages(16);
    // SAFETY: the caller vouches for the span.
    unsafe {
        let zero = |start, end| (start..end).fold(0, |bits, at| bits | load_before(at + 1)) == 0;
        if middle.start > span.end() {
            return zero(span.start, span.end());
        }
        (middle.start == span.start || is_zero_from(span.start % 16, middle.start))
            && is_zero_or_empty(middle)
            && zero(middle.end(), span.end())
    }
}

/// Whether every word of `span`, which starts and ends on a multiple of 8, is `value`.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_mut))]
pub(crate) unsafe fn is_filled(mut span: Span, value: u64) -> bool {
    // SAFETY: the caller vouches for the span.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if let Some(pieces) = span.take(span.len & !15).filter(|it| it.len > 0) {
            let mut bits = _mm_setzero_si128();
            for_pieces!(pieces, r"movups {piece}, [{0} + \at]; xorps {piece}, {value}; orps {bits}, {piece}",
                bits = inout(xmm_reg) bits, piece = out(xmm_reg) _,
                value = in(xmm_reg) _mm_set1_epi64x(value as i64), options(nostack, readonly));
            if !is_zero_vector(bits) {
                return false;
            }
        }
        span.pages(8).all(|word| load_u64(word.start) == value)
    }
}

/// Sets every word of `span`, which starts and ends on a multiple of 8, to `value`.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_mut))]
pub(crate) unsafe fn fill(mut span: Span, value: u64) {
    // SAFETY: the caller vouches for the span. Volatile, so that it stays a store.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if let Some(pieces) = span.take(span.len & !15).filter(|it| it.len > 0) {
            for_pieces!(pieces, r"movups [{0} + \at], {value}",
                value = in(xmm_reg) _mm_set1_epi64x(value as i64), options(nostack));
        }
        span.pages(8)
            .for_each(|word| (word.start as *mut u64).write_volatile(value));
    }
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
