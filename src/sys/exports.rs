//! The tables in which the loader looks up what a module exports.

use core::ffi::{c_char, c_ulong};
use core::iter;
use core::mem::transmute;

use libc::Elf64_Sym;

use super::link_map::{LinkMap, dynamic_entries};
use super::pages::{self, Access, Span};
use super::weak::weak;

const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_SONAME: usize = 14;
const DT_JMPREL: usize = 23;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_VERSYM: usize = 0x6fff_fff0;
const DT_VERDEF: usize = 0x6fff_fffc;
const SHN_UNDEF: u16 = 0;
const STT_GNU_IFUNC: u8 = 10;

/// The modules in the order that the loader searches them, up to and with the C library.
/// None in a static program.
pub fn up_to_libc() -> impl Iterator<Item = Exports> {
    // SAFETY: a program with a shared libc loads it at start, and so all that precedes it.
    let (mut modules, mut is_over) = (unsafe { all() }, false);
    iter::from_fn(move || {
        let module = (!is_over).then(|| modules.next())??;
        is_over = module.is_libc;
        Some(module)
    })
}

/// Every module, in that order.
///
/// # Safety
/// None is unloaded while this is in use.
pub unsafe fn all() -> impl Iterator<Item = Exports> {
    let mut next = LinkMap::linked_program();
    iter::from_fn(move || {
        // SAFETY: the caller's promise.
        unsafe {
            loop {
                let map = next?;
                next = map.next.as_ref();
                if let Some(exports) = Exports::of(map.bias, map.dynamic_section) {
                    return Some(exports);
                }
            }
        }
    })
}

/// Whether the first definition of that name is in the module of this code.
pub fn is_won_by_us(name: &[u8]) -> bool {
    let ours = |module: Exports| module.defines(name).then_some(module.is_own);
    up_to_libc().find_map(ours) == Some(true)
}

/// The definition that wins a name of the C library's, if this version of it has one.
///
/// A reference would tie the built library to the version it was built on, and `dlsym` allocates,
/// locks, and is not in libc before glibc 2.34.
pub fn find(name: &[u8]) -> Option<usize> {
    up_to_libc().find_map(|module| module.address(name))
}

/// A symbol's name with its hash, for those who ask many modules or hash at compile time.
#[derive(Clone, Copy)]
pub struct Name<'a> {
    /// Without a NUL.
    pub text: &'a [u8],
    /// That of [`Name::new`]. With any other, nothing is found.
    pub hash: u32,
}

impl<'a> Name<'a> {
    /// Hashes it as GNU's tables do.
    pub const fn new(text: &'a [u8]) -> Self {
        let (mut hash, mut rest) = (5381_u32, text);
        while let [byte, later @ ..] = rest {
            (hash, rest) = (hash.wrapping_mul(33).wrapping_add(*byte as u32), later);
        }
        Self { text, hash }
    }
}

/// What one module exports. Valid until it is unloaded.
pub struct Exports {
    /// Whether the module is that of this code.
    pub is_own: bool,
    /// Whether it is the C library, whatever its file is called.
    pub is_libc: bool,
    bias: usize,
    tables: Tables,
}

/// Addresses from the dynamic section. A table that the module lacks is null.
#[derive(Default)]
struct Tables {
    gnu_hash: *const u32,
    old_hash: *const u32,
    symbols: *mut Elf64_Sym,
    names: *const c_char,
    /// The number of each symbol's version.
    version_numbers: *const u16,
    versions: *const Version,
    /// The last of the tables that a linker puts before a module's code.
    call_relocations: usize,
}

/// `Elf64_Verdef`. The distances are in bytes from its start.
#[repr(C)]
struct Version {
    format_and_flags: u32,
    number: u16,
    name_count: u16,
    hash: u32,
    distance_to_name: u32,
    distance_to_next: u32,
}

impl Exports {
    /// # Safety
    /// The addresses are those of a loaded module.
    pub unsafe fn of(bias: usize, dynamic_section: usize) -> Option<Self> {
        // The loader adds the bias itself only to some entries, and only if the section is writable.
        let address = |value: usize| {
            let readings = [value, value.wrapping_add(bias)];
            let [plain, biased] = readings.map(|address| address.abs_diff(dynamic_section));
            // Valgrind loads a program so low that the wrong reading may be the nearer.
            let is_in_module = (bias..dynamic_section).contains(&value);
            readings[usize::from(biased < plain && !is_in_module)]
        };
        let (mut tables, mut own_name) = (Tables::default(), 0);
        // SAFETY: the caller's promise.
        for [tag, value] in unsafe { dynamic_entries(dynamic_section) } {
            match tag {
                DT_GNU_HASH => tables.gnu_hash = address(value) as _,
                DT_HASH => tables.old_hash = address(value) as _,
                DT_SYMTAB => tables.symbols = address(value) as _,
                DT_STRTAB => tables.names = address(value) as _,
                DT_VERSYM => tables.version_numbers = address(value) as _,
                DT_VERDEF => tables.versions = address(value) as _,
                DT_JMPREL => tables.call_relocations = address(value),
                DT_SONAME => own_name = value,
                _ => {}
            }
        }
        let has_index = !tables.gnu_hash.is_null() || !tables.old_hash.is_null();
        if !has_index || tables.symbols.is_null() || tables.names.is_null() {
            return None;
        }
        let is_libc = match cfg!(target_env = "musl") {
            // Its name differs from system to system. A linker puts code before the dynamic section.
            true => (bias..dynamic_section).contains(&weak!("__libc_start_main")),
            // SAFETY: the offset is the module's own, or that of the empty name.
            false => unsafe { tables.after(own_name, b"libc.so.6") == Some(0) },
        };
        Some(Self {
            is_own: dynamic_section == weak!("_DYNAMIC"),
            is_libc,
            bias,
            tables,
        })
    }

    /// Whether the module has a definition of that name.
    pub fn defines(&self, name: &[u8]) -> bool {
        self.definition(Name::new(name)).is_some()
    }

    /// The address that the loader would bind that name to.
    pub fn address(&self, name: &[u8]) -> Option<usize> {
        Some(self.address_of(self.definition(Name::new(name))?))
    }

    /// The same, for a caller that was linked to the C library's function of that name. The loader
    /// passes over a definition that has another library's version.
    #[inline]
    pub fn address_for_libc(&self, name: Name) -> Option<usize> {
        let index = self.definition(name)?;
        (self.is_libc || !self.has_foreign_version(index)).then(|| self.address_of(index))
    }

    fn address_of(&self, index: usize) -> usize {
        // SAFETY: the index came from `definition`.
        let symbol = unsafe { self.tables.symbols.add(index).read() };
        let address = self.bias.wrapping_add(symbol.st_value as usize);
        if symbol.st_info & 0xf != STT_GNU_IFUNC {
            return address;
        }
        // SAFETY: such a symbol is a function that chooses the definition, given these features.
        unsafe {
            let choose = transmute::<usize, extern "C" fn(c_ulong) -> usize>(address);
            choose(libc::getauxval(libc::AT_HWCAP))
        }
    }

    #[cold]
    fn has_foreign_version(&self, index: usize) -> bool {
        /// Lower numbers mean that the symbol has no version.
        const FIRST_NAMED: u16 = 2;
        let mut version = self.tables.versions;
        if version.is_null() || cfg!(target_env = "musl") {
            return false;
        }
        // SAFETY: a module that defines versions has a number for each symbol, and each version
        // leads to its name and to the next.
        unsafe {
            let number = *self.tables.version_numbers.add(index) & 0x7fff;
            while (*version).number != number && (*version).distance_to_next != 0 {
                version = version.byte_add((*version).distance_to_next as usize);
            }
            let name = *version
                .byte_add((*version).distance_to_name as usize)
                .cast::<u32>();
            number >= FIRST_NAMED && self.tables.after(name as usize, b"GLIBC_").is_none()
        }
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
                if let Some(index) = self.definition(Name::new(name)) {
                    (*self.tables.symbols.add(index)).st_value =
                        address.wrapping_sub(self.bias) as u64;
                }
            }
            pages::protect(pages, Access::Read).ok()
        }
    }

    /// The pages of the symbols, if they hold nothing but read-only tables.
    fn symbol_pages(&self) -> Option<Span> {
        let symbols = Span::between(self.tables.symbols as usize, self.tables.names as usize);
        let pages = symbols.outer_pages(pages::page_size());
        (symbols.len > 0 && pages.end() <= self.tables.call_relocations).then_some(pages)
    }

    /// The index of the symbol that defines that name.
    #[inline(never)]
    fn definition(&self, name: Name) -> Option<usize> {
        let tables = &self.tables;
        // SAFETY: the module is loaded, and its tables are as the loader trusts them to be.
        unsafe {
            let is_definition = |&index: &usize| {
                let symbol = &*tables.symbols.add(index);
                symbol.st_shndx != SHN_UNDEF
                    && tables.after(symbol.st_name as usize, name.text) == Some(0)
            };
            match tables.gnu_hash.is_null() {
                false => with_hash(name.hash, tables.gnu_hash).find(is_definition),
                // These are rare. The second word counts the symbols.
                true => (0..*tables.old_hash.add(1) as usize).find(is_definition),
            }
        }
    }
}

impl Tables {
    /// The byte that follows `prefix` in the name at `offset`, if that name begins so.
    ///
    /// # Safety
    /// The offset is that of a name, and `prefix` holds no NUL.
    #[inline(always)]
    unsafe fn after(&self, offset: usize, prefix: &[u8]) -> Option<u8> {
        // SAFETY: each byte that is read follows one that was not the NUL.
        let byte = |at| unsafe { *self.names.add(offset + at).cast::<u8>() };
        let begins_so = (0..prefix.len()).all(|at| byte(at) == prefix[at]);
        begins_so.then(|| byte(prefix.len()))
    }
}

/// The indices of the symbols that have that hash.
///
/// # Safety
/// The table is a header, a filter, the first symbol of each bucket, and the hash of each symbol,
/// whose low bit marks the last of its bucket.
#[inline(always)]
unsafe fn with_hash(hash: u32, table: *const u32) -> impl Iterator<Item = usize> {
    // SAFETY: the caller's promise.
    unsafe {
        let [bucket_count, first_hashed, filter_len, _] = *table.cast::<[u32; 4]>();
        let buckets = table.add(4 + 2 * filter_len as usize);
        let hash_of = move |index| *buckets.add((bucket_count + index - first_hashed) as usize);
        let first = (hash.checked_rem(bucket_count)).map(|bucket| *buckets.add(bucket as usize));
        let next = move |&index: &u32| (hash_of(index) & 1 == 0).then_some(index + 1);
        let bucket = iter::successors(first.filter(|&index| index != 0), next);
        bucket.filter_map(move |index| (hash_of(index) | 1 == hash | 1).then_some(index as usize))
    }
}
