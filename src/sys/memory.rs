//! What the kernel will say of this process's own memory.

use core::arch::asm;
use core::ffi::CStr;

use super::pages::Span;
use super::{Errno, syscall, task};

struct Descriptor(usize);

impl Descriptor {
    fn open(path: &CStr) -> Result<Self, Errno> {
        let flags = (libc::O_RDONLY | libc::O_CLOEXEC) as usize;
        let args = [libc::AT_FDCWD as usize, path.as_ptr() as usize, flags];
        // SAFETY: the path is a C string.
        unsafe { syscall(libc::SYS_openat, args) }.map(Self)
    }

    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<usize, Errno> {
        let args = [self.0, into.as_mut_ptr() as usize, into.len(), offset];
        // SAFETY: the kernel writes at most the buffer.
        unsafe { syscall(libc::SYS_pread64, args) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        let _ = unsafe { syscall(libc::SYS_close, [self.0]) };
    }
}

fn as_bytes<T: Copy + Ord + From<u8>>(integers: &mut [T]) -> &mut [u8] {
    // SAFETY: this is used only for integers, for which any bytes are valid.
    unsafe { core::slice::from_raw_parts_mut(integers.as_mut_ptr().cast(), size_of_val(integers)) }
}

/// Passes on each private mapping that is writable, or is readable and has no file.
pub(crate) fn private_mappings(
    scratch: &mut [usize],
    mut each: impl FnMut(Span) -> Result<(), Errno>,
) -> Result<(), Errno> {
    // Unlike `self`, this still lists them once the first thread has exited.
    let (maps, buffer) = (
        Descriptor::open(c"/proc/thread-self/maps")?,
        as_bytes(scratch),
    );
    let (mut offset, mut kept) = (0, 0);
    while let read @ 1.. = maps.read_at(offset, &mut buffer[kept..])? {
        let filled = kept + read;
        let whole = buffer[..filled]
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |at| at + 1);
        let lines = buffer[..whole].split(|&byte| byte == b'\n');
        lines.filter_map(private_mapping).try_for_each(&mut each)?;
        buffer.copy_within(whole..filled, 0);
        (offset, kept) = (offset + read, filled - whole);
    }
    Ok(())
}

fn private_mapping(line: &[u8]) -> Option<Span> {
    let mut fields = line.split(|byte| b" -".contains(byte));
    let mut address = || usize::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
    let span = Span::between(address()?, address()?);
    let mut fields = line.split(|&byte| byte == b' ').skip(1);
    match (fields.next()?, fields.nth(2)?) {
        ([b'r', b'w', _, b'p'], _) | ([b'r', _, _, b'p'], b"0") => Some(span),
        _ => None,
    }
}

/// Says which pages have contents. A process that is not dumpable may not ask, so then all have.
pub(crate) struct PageMap(Option<Descriptor>);

impl PageMap {
    const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
    const FROM_A_FILE: u64 = 1 << 61;
    const GUARD: u64 = 1 << 58;

    pub fn open() -> Self {
        Self(Descriptor::open(c"/proc/thread-self/pagemap").ok())
    }

    /// Fills `states` for the pages from number `first` on.
    pub fn read(&self, first: usize, states: &mut [u64]) {
        let read = self
            .0
            .as_ref()
            .and_then(|file| file.read_at(8 * first, as_bytes(states)).ok());
        states[read.unwrap_or(0) / 8..].fill(Self::PRESENT_OR_SWAPPED);
    }

    /// Whether the process has put anything in the page.
    pub fn is_used(state: u64) -> bool {
        state & Self::PRESENT_OR_SWAPPED != 0 && state & (Self::FROM_A_FILE | Self::GUARD) == 0
    }
}

/// Says which pages are in memory. `mincore` would too, but systemd's filter for services kills
/// whoever calls it.
pub(crate) struct Residency {
    map: PageMap,
    page: usize,
}

impl Residency {
    pub fn new(page: usize) -> Self {
        let map = PageMap::open();
        Self { map, page }
    }

    /// Tells `each` of each page of `span`, unless the kernel will not say.
    pub fn survey(&self, span: Span, mut each: impl FnMut(Span, bool)) {
        let (mut states, mut rest) = ([0; 64], span);
        while self.map.0.is_some()
            && let Some(part) = rest.take(rest.len.min(states.len() * self.page).max(1))
        {
            self.map.read(part.start / self.page, &mut states);
            (part.pages(self.page).zip(states))
                .for_each(|(page, state)| each(page, state >> 63 != 0));
        }
    }
}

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

/// The registers in which a caller may have left a value.
#[inline(always)]
pub(crate) fn preserved_registers() -> [usize; 12] {
    let mut registers = [0; 12];
    // SAFETY: this writes only the array.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov [rax], rbx", "mov [rax + 8], rbp", "mov [rax + 16], r12", "mov [rax + 24], r13",
            "mov [rax + 32], r14", "mov [rax + 40], r15",
            in("rax") registers.as_mut_ptr(), options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("stp x19, x20, [x0]", "stp x21, x22, [x0, 16]", "stp x23, x24, [x0, 32]",
            "stp x25, x26, [x0, 48]", "stp x27, x28, [x0, 64]", "str x29, [x0, 80]",
            in("x0") registers.as_mut_ptr(), options(nostack, preserves_flags));
    }
    registers
}
