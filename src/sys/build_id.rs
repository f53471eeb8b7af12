//! The identifier that a linker gives each build, read from memory so that no file is needed.

use core::slice;

use super::module::{Module, segments_after_header};
use super::pages::Span;
use super::unwind::{GRANULE, is_readable, memory_equals};

const NT_GNU_BUILD_ID: usize = 3;

impl Module {
    /// The main program.
    pub fn program() -> Option<Self> {
        // SAFETY: `getauxval` only reads the auxiliary vector.
        Self::containing(unsafe { libc::getauxval(libc::AT_ENTRY) } as usize)
    }

    /// `None` if the module was linked without one.
    pub fn build_id(&self) -> Option<&[u8]> {
        let notes = self.segments()?.iter();
        notes
            .filter(|it| it.p_type == libc::PT_NOTE)
            .find_map(|it| {
                let start = self.bias.wrapping_add(it.p_vaddr as usize);
                let length = it.p_memsz as usize;
                if !is_readable(start) || !is_readable(start.wrapping_add(length).wrapping_sub(1)) {
                    return None;
                }
                // SAFETY: the segment is mapped, and stays so while the module is loaded.
                let bytes = unsafe { slice::from_raw_parts(start as *const u8, length) };
                find_build_id(bytes, (it.p_align as usize).max(4))
            })
    }

    /// The pages of the segment that holds `address`, and where in the file they begin.
    pub fn segment_containing(&self, address: usize) -> Option<(Span, usize)> {
        let loaded = self.segments()?.iter();
        loaded
            .filter(|it| it.p_type == libc::PT_LOAD)
            .find_map(|it| {
                let start = self.bias.wrapping_add(it.p_vaddr as usize);
                let pages = Span::between(start, start + it.p_memsz as usize).outer_pages(GRANULE);
                let offset = (it.p_offset as usize).wrapping_sub(start - pages.start);
                pages.contains(address).then_some((pages, offset))
            })
    }

    fn segments(&self) -> Option<&[libc::Elf64_Phdr]> {
        if self.path().is_some() {
            // SAFETY: a library's first page holds its ELF header, as was just seen.
            return memory_equals(self.bias, b"\x7fELF")
                .then(|| unsafe { segments_after_header(self.bias) });
        }
        // SAFETY: the kernel passes the place and number of the program's headers, which are mapped.
        unsafe {
            let [start, count] = [libc::AT_PHDR, libc::AT_PHNUM].map(|key| libc::getauxval(key));
            Some(slice::from_raw_parts(start as *const _, count as usize))
        }
    }
}

/// A note is two lengths and a type, then its owner's name and its contents, each padded.
fn find_build_id(mut notes: &[u8], alignment: usize) -> Option<&[u8]> {
    loop {
        let word = |at: usize| Some(u32::from_le_bytes(*notes.get(at..)?.first_chunk()?) as usize);
        let start = (12 + word(0)?).next_multiple_of(alignment);
        let end = start + word(4)?;
        if word(8)? == NT_GNU_BUILD_ID && notes.get(12..16)? == b"GNU\0" {
            return notes.get(start..end);
        }
        notes = notes.get(end.next_multiple_of(alignment)..)?;
    }
}
