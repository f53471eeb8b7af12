//! The tables in which the loader looks up what a module exports.

use core::ffi::{CStr, c_char, c_ulong};
use core::iter;
use core::mem::transmute;

use libc::Elf64_Sym;

use super::link_map::{LinkMap, dynamic_entry};
use super::pages::{self, Access, Span};
use super::weak::weak;

const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_JMPREL: usize = 23;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const SHN_UNDEF: u16 = 0;
const STT_GNU_IFUNC: u8 = 10;

/// The modules in the order that the loader searches them, up to and with the C library.
/// None in a static program.
pub fn up_to_libc() -> impl Iterator<Item = Exports> {
    // SAFETY: a program with a shared libc loads it at start, and so all that precedes it.
    let maps = LinkMap::linked_program().map(|first| unsafe { first.onwards(LinkMap::is_libc) });
    maps.into_iter().flatten().filter_map(Exports::listed)
}

/// Every module, in that order.
///
/// # Safety
/// None is unloaded while this is in use.
pub unsafe fn all() -> impl Iterator<Item = Exports> {
    // SAFETY: the caller's promise.
    let maps = LinkMap::linked_program().map(|first| unsafe { first.onwards(|_| false) });
    maps.into_iter().flatten().filter_map(Exports::listed)
}

/// The definition that wins a name of the C library's, if this version of it has one.
///
/// A reference would tie the built library to the version it was built on, and `dlsym` allocates,
/// locks, and is not in libc before glibc 2.34.
pub fn find(name: &[u8]) -> Option<usize> {
    up_to_libc().find_map(|module| module.address(name))
}

/// What one module exports. Valid until it is unloaded.
pub struct Exports {
    /// Whether the module is that of this code.
    pub is_own: bool,
    /// Whether it is the C library.
    pub is_libc: bool,
    bias: usize,
    index: Index,
    symbols: *mut Elf64_Sym,
    names: *const c_char,
    /// The last of the tables that a linker puts before a module's code.
    call_relocations: Option<usize>,
}

/// The two kinds of hash table.
enum Index {
    Gnu(*const u32),
    SystemV(*const u32),
}

impl Exports {
    fn listed(map: &LinkMap) -> Option<Self> {
        // SAFETY: the loader describes a loaded module.
        let exports = unsafe { Self::of(map.bias, map.dynamic_section) }?;
        Some(Self {
            is_libc: map.is_libc(),
            ..exports
        })
    }

    /// # Safety
    /// The addresses are those of a loaded module.
    pub unsafe fn of(bias: usize, dynamic_section: usize) -> Option<Self> {
        let address = |tag| {
            // SAFETY: the caller's promise.
            let value = unsafe { dynamic_entry(dynamic_section, tag) }?;
            // The loader adds the bias itself only if the section is writable.
            let readings = [value, value.wrapping_add(bias)].into_iter();
            readings.min_by_key(|address| address.abs_diff(dynamic_section))
        };
        Some(Self {
            is_own: dynamic_section == weak!("_DYNAMIC"),
            is_libc: false,
            bias,
            index: match address(DT_GNU_HASH) {
                Some(table) => Index::Gnu(table as _),
                None => Index::SystemV(address(DT_HASH)? as _),
            },
            symbols: address(DT_SYMTAB)? as _,
            names: address(DT_STRTAB)? as _,
            call_relocations: address(DT_JMPREL),
        })
    }

    /// Whether the module has a definition of that name.
    pub fn defines(&self, name: &[u8]) -> bool {
        self.definition(name).is_some()
    }

    /// The address that the loader would bind that name to.
    pub fn address(&self, name: &[u8]) -> Option<usize> {
        // SAFETY: the symbol is in the table.
        let symbol = unsafe { self.definition(name)?.read() };
        let address = self.bias.wrapping_add(symbol.st_value as usize);
        if symbol.st_info & 0xf != STT_GNU_IFUNC {
            return Some(address);
        }
        // SAFETY: such a symbol is a function that chooses the definition, given these features.
        Some(unsafe {
            let choose = transmute::<usize, extern "C" fn(c_ulong) -> usize>(address);
            choose(libc::getauxval(libc::AT_HWCAP))
        })
    }

    /// Gives functions new addresses, for whoever looks them up from now on.
    ///
    /// # Safety
    /// Each new function can stand in for the old.
    pub(crate) unsafe fn redirect<'a>(
        &self,
        functions: impl Iterator<Item = (&'a [u8], usize)>,
    ) -> Option<()> {
        let pages = self.symbol_pages()?;
        // SAFETY: the pages stay readable, and hold no code.
        unsafe {
            pages::protect(pages, Access::ReadWrite).ok()?;
            for (name, address) in functions {
                if let Some(symbol) = self.definition(name) {
                    (*symbol).st_value = address.wrapping_sub(self.bias) as u64;
                }
            }
            pages::protect(pages, Access::Read).ok()
        }
    }

    /// The pages of the symbols, if they hold nothing but read-only tables.
    fn symbol_pages(&self) -> Option<Span> {
        let symbols = Span::between(self.symbols as usize, self.names as usize);
        let pages = symbols.outer_pages(pages::page_size());
        (symbols.len > 0 && pages.end() <= self.call_relocations?).then_some(pages)
    }

    fn definition(&self, name: &[u8]) -> Option<*mut Elf64_Sym> {
        // SAFETY: the module is loaded, and its tables are as the loader trusts them to be.
        unsafe {
            let defined = |index: u32| {
                let symbol = self.symbols.add(index as usize);
                let own_name = CStr::from_ptr(self.names.add((*symbol).st_name as usize));
                ((*symbol).st_shndx != SHN_UNDEF && own_name.to_bytes() == name).then_some(symbol)
            };
            match self.index {
                Index::Gnu(table) => with_the_hash_of(name, table).find_map(defined),
                // These are rare. The second word counts the symbols.
                Index::SystemV(table) => (0..*table.add(1)).find_map(defined),
            }
        }
    }
}

/// The indices of the symbols that may have that name.
///
/// # Safety
/// The table is a header, a filter, the first symbol of each bucket, and the hash of each symbol,
/// whose low bit marks the last of its bucket.
unsafe fn with_the_hash_of(name: &[u8], table: *const u32) -> impl Iterator<Item = u32> {
    let hash = (name.iter()).fold(5381_u32, |hash, &byte| {
        hash.wrapping_mul(33).wrapping_add(byte.into())
    });
    // SAFETY: the caller's promise.
    unsafe {
        let [bucket_count, first_hashed, filter_len, _] = *table.cast::<[u32; 4]>();
        let buckets = table.add(4 + 2 * filter_len as usize);
        let hash_of = move |index| *buckets.add((bucket_count + index - first_hashed) as usize);
        let first = (hash.checked_rem(bucket_count)).map(|bucket| *buckets.add(bucket as usize));
        let next = move |&index: &u32| (hash_of(index) & 1 == 0).then_some(index + 1);
        let bucket = iter::successors(first.filter(|&index| index != 0), next);
        bucket.filter(move |&index| hash_of(index) | 1 == hash | 1)
    }
}
