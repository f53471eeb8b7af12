//! Names functions from a module's ELF file, which lists also those it does not export.

use core::ffi::CStr;

use crate::sys::file::Contents;
use crate::sys::module::Module;
use crate::sys::sandbox;
use crate::sys::unwind::memory_equals;

/// The main program's file, even if it has been renamed or deleted.
pub(super) const PROGRAM: &CStr = c"/proc/self/exe";

/// The file that a module was loaded from.
pub(super) struct Symbols(Contents);

impl Symbols {
    /// `None` also if the file has been replaced by another build, whose names would mislead.
    pub fn of(module: &Module) -> Option<Self> {
        let contents = sandbox::unless_entered(|| Contents::of(module.path().unwrap_or(PROGRAM)))?;
        let is_loaded = |(address, note)| memory_equals(module.bias.wrapping_add(address), note);
        let is_same_build = Elf(contents.bytes()).notes()?.all(is_loaded);
        is_same_build.then_some(Self(contents))
    }

    /// The mangled name of the function at `offset`, and how far into the function that is.
    pub fn function_at(&self, offset: usize) -> Option<(&str, usize)> {
        Elf(self.0.bytes()).function_at(offset)
    }
}

/// Part of a 64-bit little-endian ELF file, which may be damaged.
#[derive(Clone, Copy)]
struct Elf<'a>(&'a [u8]);

/// Reads a field of one of libc's ELF structs.
macro_rules! field {
    ($bytes:expr, $record:ident.$field:ident) => {{
        const fn width<R, F>(_: fn(R) -> F) -> usize {
            size_of::<F>()
        }
        let offset = core::mem::offset_of!(libc::$record, $field);
        $bytes.number(offset, width(|record: libc::$record| record.$field))
    }};
}

impl<'a> Elf<'a> {
    /// The note segments, which hold the build's identifier, each with its address.
    fn notes(self) -> Option<impl Iterator<Item = (usize, &'a [u8])>> {
        let start = field!(self, Elf64_Ehdr.e_phoff)?;
        let count = field!(self, Elf64_Ehdr.e_phnum)?;
        let segments = self.table::<libc::Elf64_Phdr>(start, count)?;
        Some(segments.filter_map(move |segment| {
            field!(segment, Elf64_Phdr.p_type).filter(|&kind| kind == libc::PT_NOTE as usize)?;
            let start = field!(segment, Elf64_Phdr.p_offset)?;
            let note = self.part(start, field!(segment, Elf64_Phdr.p_filesz)?)?;
            Some((field!(segment, Elf64_Phdr.p_vaddr)?, note.0))
        }))
    }

    fn function_at(self, offset: usize) -> Option<(&'a str, usize)> {
        const ALL_SYMBOLS: usize = 2;
        const EXPORTED_SYMBOLS: usize = 11;
        const FUNCTION: usize = 2;

        let start = field!(self, Elf64_Ehdr.e_shoff)?;
        let count = field!(self, Elf64_Ehdr.e_shnum)?;
        let sections = || self.table::<libc::Elf64_Shdr>(start, count);
        let of_type = |kind| sections()?.find(|s| field!(s, Elf64_Shdr.sh_type) == Some(kind));
        let symbols = of_type(ALL_SYMBOLS).or_else(|| of_type(EXPORTED_SYMBOLS))?;
        let names = self.section(sections()?.nth(field!(symbols, Elf64_Shdr.sh_link)?)?)?;

        let mut symbols = self.section(symbols)?.records::<libc::Elf64_Sym>();
        symbols.find_map(|symbol| {
            let distance = offset.checked_sub(field!(symbol, Elf64_Sym.st_value)?)?;
            field!(symbol, Elf64_Sym.st_size).filter(|&size| distance < size)?;
            field!(symbol, Elf64_Sym.st_info).filter(|info| info & 0xf == FUNCTION)?;
            let name = names.0.get(field!(symbol, Elf64_Sym.st_name)?..)?;
            let name = CStr::from_bytes_until_nul(name).ok()?.to_str().ok()?;
            Some((name, distance))
        })
    }

    fn section(self, header: Self) -> Option<Self> {
        let start = field!(header, Elf64_Shdr.sh_offset)?;
        self.part(start, field!(header, Elf64_Shdr.sh_size)?)
    }

    fn table<T>(self, start: usize, count: usize) -> Option<impl Iterator<Item = Self>> {
        Some(self.part(start, count * size_of::<T>())?.records::<T>())
    }

    fn records<T>(self) -> impl Iterator<Item = Self> {
        self.0.chunks_exact(size_of::<T>()).map(Elf)
    }

    fn part(self, start: usize, length: usize) -> Option<Self> {
        self.0.get(start..)?.get(..length).map(Elf)
    }

    fn number(self, offset: usize, width: usize) -> Option<usize> {
        let mut bytes = [0; 8];
        bytes[..width].copy_from_slice(self.part(offset, width)?.0);
        Some(usize::from_le_bytes(bytes))
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use super::*;

    #[inline(never)]
    fn not_exported() -> (Module, usize) {
        let address = not_exported as *const () as usize;
        let module = Module::containing(address).unwrap();
        (module, address - module.bias)
    }

    #[test]
    fn names_a_function_that_is_not_exported() {
        let (module, offset) = not_exported();
        let symbols = Symbols::of(&module).unwrap();
        let (name, distance) = symbols.function_at(offset + 1).unwrap();
        assert!(name.contains("not_exported") && distance == 1, "{name}");
    }

    #[test]
    fn a_damaged_file_gives_the_right_name_or_none() {
        let (_, offset) = not_exported();
        let mut file = std::fs::read("/proc/self/exe").unwrap();
        for length in [0, 10, 64, 4096, file.len() / 2] {
            assert_eq!(Elf(&file[..length]).function_at(offset), None);
        }
        for index in 0..size_of::<libc::Elf64_Ehdr>() {
            let intact = core::mem::replace(&mut file[index], 0xff);
            let found = Elf(&file).function_at(offset);
            assert!(found.is_none_or(|(name, _)| name.contains("not_exported")));
            file[index] = intact;
        }
    }
}
