//! Mapping, protecting and releasing pages.

use core::ffi::c_long;

use super::{Errno, syscall, tags};

/// The size of a huge page where pages are 4 KiB. Elsewhere it is only an alignment.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// A range of addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Span {
    pub start: usize,
    pub len: usize,
}

impl Span {
    /// The span from `start` up to `end`; empty if there is nothing between them.
    pub const fn between(start: usize, end: usize) -> Self {
        let len = end.saturating_sub(start);
        Self { start, len }
    }

    pub const fn end(self) -> usize {
        self.start + self.len
    }

    pub const fn contains(self, address: usize) -> bool {
        address.wrapping_sub(self.start) < self.len
    }

    /// The whole pages within the span.
    pub const fn inner_pages(self, page: usize) -> Self {
        Self::between(round_up(self.start, page), round_down(self.end(), page))
    }

    /// The pages that the span touches.
    pub const fn outer_pages(self, page: usize) -> Self {
        Self::between(round_down(self.start, page), round_up(self.end(), page))
    }

    /// The pages of a span that starts and ends with one.
    pub fn pages(self, page: usize) -> impl Iterator<Item = Self> {
        let mut rest = self;
        core::iter::from_fn(move || rest.take(page))
    }

    /// The longest runs of those pages that are all `wanted`.
    pub fn runs(self, page: usize, wanted: impl Fn(Self) -> bool) -> impl Iterator<Item = Self> {
        let mut pages = self.pages(page);
        core::iter::from_fn(move || {
            let first = pages.find(|&page| wanted(page))?;
            let beyond = pages.find(|&page| !wanted(page));
            Some(Self::between(
                first.start,
                beyond.map_or(self.end(), |page| page.start),
            ))
        })
    }

    /// Removes and returns the first `len` bytes, if there are that many.
    pub fn take(&mut self, len: usize) -> Option<Self> {
        let start = self.start;
        self.len = self.len.checked_sub(len)?;
        self.start += len;
        Some(Self { start, len })
    }
}

/// `unit` is a power of two.
pub(crate) const fn round_down(value: usize, unit: usize) -> usize {
    value & !(unit - 1)
}

/// `unit` is a power of two.
pub(crate) const fn round_up(value: usize, unit: usize) -> usize {
    round_down(value + (unit - 1), unit)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    None = libc::PROT_NONE as isize,
    Read = libc::PROT_READ as isize,
    ReadWrite = (libc::PROT_READ | libc::PROT_WRITE) as isize,
}

/// Advice to the kernel, which may refuse it, or claim success and do nothing.
#[derive(Clone, Copy)]
pub(crate) enum Advice {
    Discard = libc::MADV_DONTNEED as isize,
    HugePages = libc::MADV_HUGEPAGE as isize,
    NoHugePages = libc::MADV_NOHUGEPAGE as isize,
    PopulateForReading = libc::MADV_POPULATE_READ as isize,
    Populate = libc::MADV_POPULATE_WRITE as isize,
    KeepFromChildren = libc::MADV_DONTFORK as isize,
    ZeroInChildren = libc::MADV_WIPEONFORK as isize,
    InstallGuard = 102,
    RemoveGuard = 103,
    /// No kernel knows this one, so whoever accepts it is not listening.
    Nonsense = 0x7fff,
}

pub(crate) fn page_size() -> usize {
    // SAFETY: `getauxval` only reads the auxiliary vector.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// Maps `len` zeroed bytes, at `hint` if that is free and the kernel agrees.
pub(crate) fn map(hint: usize, len: usize, access: Access) -> Result<Span, Errno> {
    // SAFETY: without `MAP_FIXED`, no existing mapping is replaced.
    let start = unsafe { map_anonymous(Span { start: hint, len }, access, 0) }?;
    Ok(Span { start, len })
}

/// Maps exactly `span`. False if something is in the way.
pub(crate) fn map_at(span: Span, access: Access) -> Result<bool, Errno> {
    // SAFETY: no existing mapping is replaced. An emulator may take the address for a hint, and
    // what it has mapped elsewhere is not handed on.
    unsafe {
        match map_anonymous(span, access, libc::MAP_FIXED_NOREPLACE) {
            Ok(start) if start == span.start => return Ok(true),
            Ok(start) => unmap(Span { start, ..span }),
            Err(Errno(libc::EEXIST)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(false)
}

/// Whether anything is mapped at `address`, with any protection.
pub(crate) fn is_mapped(address: usize) -> bool {
    let span = Span::between(address, address + 1).outer_pages(page_size());
    let outcome = map_at(span, Access::None);
    if outcome == Ok(true) {
        // SAFETY: mapped just now, and not handed on.
        unsafe { unmap(span) };
    }
    outcome == Ok(false)
}

/// Whether reading `address` would succeed. The kernel tries it, so nothing faults.
pub(crate) fn is_readable(address: usize) -> bool {
    let (word, no_time) = (address & !3, [0_u64; 2]);
    let wait = (libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG) as usize;
    let args = [word, wait, 0x5eed, no_time.as_ptr() as usize];
    // SAFETY: the call only reads the word and the timeout.
    unsafe { syscall(libc::SYS_futex, args) != Err(Errno(libc::EFAULT)) }
}

/// Whether the kernel would grant `len` more writable bytes.
pub(crate) fn would_grant(len: usize) -> bool {
    // SAFETY: mapped just now, and not handed on.
    let give_back = |trial| unsafe { unmap(trial) };
    len == 0 || map(0, len, Access::ReadWrite).map(give_back).is_ok()
}

/// Replaces `span` with zeroed pages, which also undoes any lock, advice or protection on it.
///
/// # Safety
/// `span` is the caller's, and nothing relies on its contents.
pub(crate) unsafe fn replace(span: Span, access: Access) -> Result<(), Errno> {
    // SAFETY: the caller owns what is replaced.
    unsafe { map_anonymous(span, access, libc::MAP_FIXED) }.map(drop)
}

unsafe fn map_anonymous(at: Span, access: Access, flags: i32) -> Result<usize, Errno> {
    /// No later change of protection takes it away.
    const PROT_MTE: i32 = 0x20;
    let flags = (flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as usize;
    let access = access as usize | tags::if_on(PROT_MTE) as usize;
    let args = [at.start, at.len, access, flags, usize::MAX, 0];
    // SAFETY: the caller answers for `flags`.
    unsafe { memory_call(libc::SYS_mmap, args) }
}

/// # Safety
/// `span` is empty, or is the caller's and is never used again.
pub(crate) unsafe fn unmap(span: Span) {
    // SAFETY: the caller owns the span.
    unsafe {
        if span.len > 0 && memory_call(libc::SYS_munmap, [span.start, span.len]).is_err() {
            // At the limit on mappings, none can be split. The addresses leak, but not the contents.
            let _ = advise(span, Advice::Discard);
        }
    }
}

/// # Safety
/// `span` is the caller's, and nothing relies on an access that this takes away.
pub(crate) unsafe fn protect(span: Span, access: Access) -> Result<(), Errno> {
    // SAFETY: the caller owns the span.
    unsafe { memory_call(libc::SYS_mprotect, [span.start, span.len, access as usize]) }.map(drop)
}

/// # Safety
/// If the advice discards or guards pages, they are the caller's and nothing relies on them.
pub(crate) unsafe fn advise(span: Span, advice: Advice) -> Result<(), Errno> {
    // SAFETY: the caller owns whatever the advice destroys.
    unsafe { memory_call(libc::SYS_madvise, [span.start, span.len, advice as usize]) }.map(drop)
}

/// Puts guard markers on all of `span`, or on none: the kernel stops at a part that is locked.
///
/// # Safety
/// `span` is the caller's, and nothing relies on its contents.
pub(crate) unsafe fn install_guard(span: Span) -> Result<(), Errno> {
    // SAFETY: the caller owns the span.
    unsafe {
        advise(span, Advice::InstallGuard).inspect_err(|_| _ = advise(span, Advice::RemoveGuard))
    }
}

/// Faults in `span` for writing, which costs less than a fault for each page.
pub(crate) fn populate(span: Span) -> Result<(), Errno> {
    // SAFETY: this advice changes no contents.
    unsafe { advise(span, Advice::Populate) }
}

/// Maps the shared zero page wherever `span` has no page, which costs no memory. Best effort.
pub(crate) fn populate_for_reading(span: Span) {
    // SAFETY: this advice changes no contents.
    let _ = unsafe { advise(span, Advice::PopulateForReading) };
}

/// Undoes whatever a program may have done to keep `span` from being read and written.
///
/// # Safety
/// `span` is the caller's, and nothing relies on an access to it faulting.
pub(crate) unsafe fn restore(span: Span) -> Result<(), Errno> {
    // SAFETY: the caller owns the span. Where this advice is refused, there are no markers.
    unsafe {
        let _ = advise(span, Advice::RemoveGuard);
        protect(span, Access::ReadWrite)
    }
}

/// Whether the kernel keeps all of `span` as one mapping, so that its pages are alike in what backs
/// them, and in their protection, lock and advice.
///
/// # Safety
/// `span` and the page after it are the caller's, and are mapped.
pub(crate) unsafe fn is_one_mapping(span: Span, page: usize) -> bool {
    // SAFETY: the next page is in the way, so nothing changes. The kernel says so, or that the
    // limit on locked memory is, only once it has found that the span is one mapping.
    let refusal = unsafe { extend(span, page) };
    matches!(refusal, Err(Errno(libc::ENOMEM | libc::EAGAIN)))
}

/// Adds `len` zeroed bytes to the mapping that ends with `span`, if nothing is in the way.
///
/// # Safety
/// The mapping, and the addresses that it gains, are the caller's.
pub(crate) unsafe fn extend(span: Span, len: usize) -> Result<(), Errno> {
    // SAFETY: the caller owns both parts, and nothing moves.
    unsafe { memory_call(libc::SYS_mremap, [span.start, span.len, span.len + len, 0]) }.map(drop)
}

/// Where the kernel gives huge pages unasked, one canary would bring in 2 MiB. Best effort.
pub(crate) fn avoid_huge(span: Span) {
    // SAFETY: this advice changes no contents.
    let _ = unsafe { advise(span, Advice::NoHugePages) };
}

/// Asks for huge pages in `span`. Best effort.
pub(crate) fn prefer_huge(span: Span) {
    // SAFETY: this advice changes no contents.
    let _ = unsafe { advise(span, Advice::HugePages) };
}

/// Whether the kernel would accept `advice`, and is really being asked.
pub(crate) fn heeds(advice: Advice) -> bool {
    // SAFETY: the span is empty.
    let accepts = |advice| unsafe { advise(Span::default(), advice) }.is_ok();
    accepts(advice) && !accepts(Advice::Nonsense)
}

/// Moves the pages of `span` to a new mapping, near `hint`. `span` stays mapped and reads as zero,
/// so no other thread's `mmap` can land in it.
///
/// # Safety
/// `span` is the caller's, and nothing relies on its contents staying there.
pub(crate) unsafe fn detach(span: Span, hint: usize) -> Result<Span, Errno> {
    let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP) as usize;
    // The kernel refuses even a hint that overlaps the source.
    let overlaps = hint.abs_diff(span.start) < span.len;
    let hint = if overlaps { span.end() } else { hint };
    let args = [span.start, span.len, span.len, flags, hint];
    // SAFETY: the caller owns the source, and the kernel picks a free destination.
    let start = unsafe { memory_call(libc::SYS_mremap, args) }?;
    Ok(Span { start, ..span })
}

/// Moves the mapping `from` over `to`, cut or extended with zeroed pages to fill it. If their lengths
/// differ, the kernel refuses unless what it moves is one mapping.
///
/// # Safety
/// Both are the caller's, and nothing relies on the contents of `to`. On success `from` is
/// unmapped. On failure `to` is as it was, or new with `access`, or at worst unmapped.
pub(crate) unsafe fn attach(from: Span, to: Span, access: Access) -> Result<(), Errno> {
    let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;
    let args = [from.start, from.len, to.len, flags, to.start];
    // SAFETY: the caller owns both spans.
    unsafe { memory_call(libc::SYS_mremap, args) }
        .map(drop)
        .inspect_err(|_| {
            // SAFETY: this replaces nothing. The kernel may have unmapped `to` before it failed.
            let _ = unsafe { map_anonymous(to, access, libc::MAP_FIXED_NOREPLACE) };
        })
}

/// Every call on memory passes through here, so that a fuzzer can make any of them fail.
unsafe fn memory_call<const N: usize>(number: c_long, args: [usize; N]) -> Result<usize, Errno> {
    #[cfg(any(test, fuzzing))]
    if let Some(stand_in) = STAND_IN.get() {
        return stand_in(number, &args);
    }
    // SAFETY: the caller answers for the call.
    unsafe { syscall(number, args) }
}

#[cfg(any(test, fuzzing))]
type Kernel = fn(c_long, &[usize]) -> Result<usize, Errno>;

#[cfg(any(test, fuzzing))]
std::thread_local! {
    pub(crate) static STAND_IN: core::cell::Cell<Option<Kernel>> = const { core::cell::Cell::new(None) };
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(len: usize) -> Span {
        let span = map(0, len, Access::ReadWrite).unwrap();
        // SAFETY: mapped just now.
        unsafe { (span.start as *mut u8).write_bytes(7, len) };
        span
    }

    fn last_byte(span: Span) -> u8 {
        // SAFETY: the tests pass only spans that they have mapped.
        unsafe { ((span.end() - 1) as *const u8).read_volatile() }
    }

    #[test]
    #[cfg_attr(target_arch = "aarch64", ignore = "qemu-user cannot detach pages")]
    fn pages_are_detached_whatever_the_hint() {
        for distance in [-1, 0, 1].map(|steps| steps * HUGE_PAGE as isize) {
            let span = filled(2 * HUGE_PAGE);
            // SAFETY: the pages are this test's.
            unsafe {
                let moved = detach(span, span.start.wrapping_add_signed(distance)).unwrap();
                assert_eq!((last_byte(moved), last_byte(span)), (7, 0));
                [moved, span].into_iter().for_each(|span| unmap(span));
            }
        }
    }

    #[test]
    fn only_pages_that_are_alike_are_one_mapping() {
        let page = page_size();
        let whole = filled(4 * page);
        let span = Span::between(whole.start, whole.end() - page);
        let middle = Span::between(span.start + page, span.end() - page);
        // SAFETY: the pages are this test's.
        unsafe {
            assert!(is_one_mapping(span, page));
            protect(middle, Access::None).unwrap();
            assert!(!is_one_mapping(span, page) && is_mapped(middle.start));
            restore(span).unwrap();
            assert!(is_one_mapping(span, page));
            unmap(whole);
        }
    }
}
