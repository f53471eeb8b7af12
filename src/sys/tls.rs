//! A few thread-local words, zero in a new thread.

use core::arch::{asm, global_asm};

/// The thread's cache while the fast path may allocate from it, else zero. Negated under `profile`.
pub(crate) const ALLOCATING_CACHE: Word<0> = Word;
/// The same, for freeing, and for resizing.
pub(crate) const FREEING_CACHE: Word<24> = Word;
pub(crate) const RESIZING_CACHE: Word<80> = Word;
/// Where the thread stands in its life: see `process::thread`.
pub(crate) const THREAD: Word<8> = Word;
/// Non-zero while the thread holds every lock for `fork`.
pub(crate) const FORKING: Word<16> = Word;
/// One more than the name of the partition that the thread has entered, or zero.
pub(crate) const PARTITION: Word<32> = Word;
/// How many locks the thread holds, or is about to.
pub(crate) const LOCKS: Word<48> = Word;
/// How many of those are borrowed from a `fork`.
pub(crate) const BORROWED: Word<56> = Word;
/// How many calls of `fork` are under way that signal handlers made while `LOCKS` was not zero.
pub(crate) const UNLOCKED_FORKS: Word<64> = Word;
/// What a forked child has yet to renew: see `process::fork`.
pub(crate) const RENEWAL: Word<72> = Word;
/// Non-zero if the thread's `fork` has locked libc's list of streams.
pub(crate) const HOLDS_STREAMS: Word<40> = Word;
/// The bytes that the thread allocates up to its next sample for the heap profile, or zero at first.
pub(crate) const UNTIL_SAMPLE: Word<88> = Word;
const BYTES: usize = 96;

/// Lends its mangled name to the words, so that two versions of this crate do not share them.
static ANCHOR: u8 = 0;

global_asm!(
    ".pushsection .tbss,\"awT\",%nobits",
    ".balign 8",
    ".globl {anchor}_tls",
    ".hidden {anchor}_tls",
    ".type {anchor}_tls, %object",
    ".size {anchor}_tls, {bytes}",
    "{anchor}_tls: .zero {bytes}",
    ".popsection",
    anchor = sym ANCHOR,
    bytes = const BYTES,
);

/// The word `OFFSET` bytes into this thread's block.
pub(crate) struct Word<const OFFSET: usize, const AFRESH: u8 = 0>;

impl<const OFFSET: usize, const AFRESH: u8> Word<OFFSET, AFRESH> {
    /// The same word, found anew, so that no register holds the block's place from an earlier use.
    #[inline(always)]
    pub fn afresh(self) -> Word<OFFSET, 1> {
        Word
    }

    #[inline(always)]
    pub fn get(self) -> usize {
        const { assert!(OFFSET < BYTES) };
        let value;
        // SAFETY: the word lies inside this thread's block.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("mov {}, fs:[{} + {}]", lateout(reg) value, in(reg) block::<AFRESH>(), const OFFSET,
                options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("mrs {0}, tpidr_el0", "ldr {0}, [{0}, {1}]", out(reg) value, in(reg) block::<AFRESH>() + OFFSET,
                options(nostack, readonly, preserves_flags));
        }
        value
    }

    #[inline(always)]
    pub fn set(self, value: usize) {
        const { assert!(OFFSET < BYTES) };
        // SAFETY: the word lies inside this thread's block.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("mov fs:[{} + {}], {}", in(reg) block::<AFRESH>(), const OFFSET, in(reg) value,
                options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("mrs {0}, tpidr_el0", "str {2}, [{0}, {1}]", out(reg) _, in(reg) block::<AFRESH>() + OFFSET,
                in(reg) value, options(nostack, preserves_flags));
        }
    }
}

/// The block's distance from the thread pointer, by the initial-exec model. Every other model may
/// call `malloc` on first use.
#[cfg(feature = "serves-libc")]
#[inline(always)]
fn block<const AFRESH: u8>() -> usize {
    let distance;
    // SAFETY: this reads an entry of the global offset table, which the loader fixed.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, [rip + {}_tls@GOTTPOFF] /* {} */", out(reg) distance, sym ANCHOR,
            const AFRESH, options(nostack, pure, nomem, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("adrp {0}, :gottprel:{1}_tls", "ldr {0}, [{0}, #:gottprel_lo12:{1}_tls]",
            out(reg) distance, sym ANCHOR, options(nostack, pure, nomem, preserves_flags));
    }
    distance
}

/// The block's distance from the thread pointer, by a descriptor: glibc has room for only a few
/// initial-exec libraries under `dlopen`. In an executable the linker makes this a constant.
#[cfg(not(feature = "serves-libc"))]
#[inline(always)]
fn block<const AFRESH: u8>() -> usize {
    let distance;
    // SAFETY: these are the sequences that the ABI lays down. The call keeps every other register,
    // except that glibc before 2.40 loses x86's vector registers when it allocates the block.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("leaq {0}_tls@TLSDESC(%rip), %rax", "call *{0}_tls@TLSCALL(%rax)",
            sym ANCHOR, out("rax") distance,
            out("xmm0") _, out("xmm1") _, out("xmm2") _, out("xmm3") _, out("xmm4") _,
            out("xmm5") _, out("xmm6") _, out("xmm7") _, out("xmm8") _, out("xmm9") _,
            out("xmm10") _, out("xmm11") _, out("xmm12") _, out("xmm13") _, out("xmm14") _,
            out("xmm15") _, out("xmm16") _, out("xmm17") _, out("xmm18") _, out("xmm19") _,
            out("xmm20") _, out("xmm21") _, out("xmm22") _, out("xmm23") _, out("xmm24") _,
            out("xmm25") _, out("xmm26") _, out("xmm27") _, out("xmm28") _, out("xmm29") _,
            out("xmm30") _, out("xmm31") _, out("k1") _, out("k2") _, out("k3") _, out("k4") _,
            out("k5") _, out("k6") _, out("k7") _, options(att_syntax, pure, nomem));
        #[cfg(target_arch = "aarch64")]
        asm!("adrp x0, :tlsdesc:{0}_tls", "ldr x1, [x0, :tlsdesc_lo12:{0}_tls]",
            "add x0, x0, :tlsdesc_lo12:{0}_tls", ".tlsdesccall {0}_tls", "blr x1",
            sym ANCHOR, out("x0") distance, out("x1") _, out("x30") _, options(pure, nomem));
    }
    distance
}
