//! Finds the executable or shared library that an address belongs to.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;
use core::{mem, ptr, slice};

use super::exports;
use super::link_map::LinkMap;
use super::pages::{self, Access, Span, round_down};
use super::weak::weak;

/// Runs `change` while the part of this module that the loader made read-only can be written.
///
/// # Safety
/// The module is a shared library that the loader has relocated, and no other thread is in this function.
pub unsafe fn with_constants_writable(change: impl FnOnce()) {
    let (start, page) = (weak!("__ehdr_start"), pages::page_size());
    // SAFETY: a shared library's headers are loaded, at its bias.
    let mut segments = unsafe { segments_after_header(start) }.iter();
    let Some(constants) = segments.find(|it| it.p_type == libc::PT_GNU_RELRO) else {
        return change();
    };
    let bound = |offset| round_down(start + (constants.p_vaddr + offset) as usize, page);
    let span = Span::between(bound(0), bound(constants.p_memsz));
    // SAFETY: these are the pages that the loader protected, and they stay readable.
    unsafe {
        if pages::protect(span, Access::ReadWrite).is_ok() {
            change();
            let _ = pages::protect(span, Access::Read);
        }
    }
}

/// Whether this code is part of the executable, and not of a library.
pub(crate) fn is_in_program() -> bool {
    let start = weak!("__ehdr_start");
    // SAFETY: the linker defines that symbol only if the headers are loaded.
    start != 0
        && unsafe { segments_after_header(start).as_ptr() as u64 == libc::getauxval(libc::AT_PHDR) }
}

/// A loaded executable or shared library. Valid until it is unloaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Module {
    /// What the loader added to every address in the file.
    pub bias: usize,
    /// The address of `.eh_frame_hdr`, or 0.
    pub unwind_index: usize,
    name: *const c_char,
}

impl Module {
    /// Never allocates. From glibc 2.35 on it takes no lock either, unless the program is static.
    pub fn containing(address: usize) -> Option<Self> {
        match dl_find_object() {
            Some(find) => Self::look_up(find, address),
            None => Self::search(address),
        }
    }

    /// Finds nothing before glibc 2.35, or in a static program.
    pub fn containing_without_lock(address: usize) -> Option<Self> {
        Self::look_up(dl_find_object()?, address)
    }

    /// Takes no lock, and finds only modules that `dlclose` cannot take from under this code: its
    /// own, the program, and as a rule the libraries that the program was linked to.
    pub fn permanent_containing(address: usize) -> Option<Self> {
        Self::loaded_at_start(address).or_else(|| Self::own_containing(address))
    }

    /// Whether it is the program, or a library that came with it. False is no verdict.
    pub fn is_permanent(&self) -> bool {
        self.path().is_none() || maps_at_start().any(|map| map.name == self.name)
    }

    /// The module of this code, without its name. Needs no loader.
    fn own_containing(address: usize) -> Option<Self> {
        let start = weak!("__ehdr_start");
        // SAFETY: the linker defines that symbol only if the headers are loaded.
        let segments = (start != 0).then(|| unsafe { segments_after_header(start) })?;
        let first = segments.iter().find(|s| s.p_type == libc::PT_LOAD)?;
        Self::if_it_contains(
            address,
            segments,
            start - first.p_vaddr as usize,
            ptr::null(),
        )
    }

    fn loaded_at_start(address: usize) -> Option<Self> {
        let program = LinkMap::program()?;
        let nearest = maps_at_start()
            .filter(|map| map.bias <= address)
            .max_by_key(|map| map.bias)?;
        // SAFETY: a loaded module's program headers are mapped. A library's follow its ELF header.
        let segments = unsafe {
            if ptr::eq(nearest, program) {
                let [start, count] =
                    [libc::AT_PHDR, libc::AT_PHNUM].map(|key| libc::getauxval(key));
                slice::from_raw_parts(start as *const _, count as usize)
            } else {
                super::unwind::memory_equals(nearest.bias, b"\x7fELF").then_some(())?;
                segments_after_header(nearest.bias)
            }
        };
        Self::if_it_contains(address, segments, nearest.bias, nearest.name)
    }

    fn if_it_contains(
        address: usize,
        segments: &[libc::Elf64_Phdr],
        bias: usize,
        name: *const c_char,
    ) -> Option<Self> {
        let of_type = |kind| segments.iter().filter(move |s| s.p_type == kind);
        let start = |segment: &libc::Elf64_Phdr| bias.wrapping_add(segment.p_vaddr as usize);
        let contains = |s: &libc::Elf64_Phdr| address.wrapping_sub(start(s)) < s.p_memsz as usize;
        of_type(libc::PT_LOAD).any(contains).then(|| Self {
            bias,
            unwind_index: of_type(libc::PT_GNU_EH_FRAME).next().map_or(0, start),
            name,
        })
    }

    /// The path it was loaded from; `None` for the main program.
    pub fn path(&self) -> Option<&CStr> {
        // SAFETY: the loader keeps a module's name, a C string, while the module is loaded.
        let name = (!self.name.is_null()).then(|| unsafe { CStr::from_ptr(self.name) });
        // musl gives a static program this name, which means nothing to whoever reads a report.
        name.filter(|&name| !name.is_empty() && name != c"/proc/self/exe")
    }

    fn look_up(find: FindObject, address: usize) -> Option<Self> {
        // SAFETY: the struct holds only integers and raw pointers.
        let mut found: FoundObject = unsafe { mem::zeroed() };
        // SAFETY: the call accepts any address, and on success names a loaded module's link map.
        let link_map = unsafe { (find(address, &mut found) == 0).then(|| &*found.link_map)? };
        Some(Self {
            bias: link_map.bias,
            unwind_index: found.unwind_index,
            name: link_map.name,
        })
    }

    fn search(address: usize) -> Option<Self> {
        type Search = (usize, Option<Module>);

        extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
            // SAFETY: the loader describes one module, and passes our `Search` back.
            let (info, (address, found)) = unsafe { (&*info, &mut *search.cast::<Search>()) };
            // SAFETY: a loaded module's program headers are mapped.
            let segments = unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
            *found =
                Module::if_it_contains(*address, segments, info.dlpi_addr as usize, info.dlpi_name);
            found.is_some().into()
        }

        let mut search: Search = (address, None);
        // SAFETY: `visit` expects a `Search`, and this one outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(visit), ptr::from_mut(&mut search).cast()) };
        search.1
    }
}

/// The loader's list, up to the loader itself.
fn maps_at_start() -> impl Iterator<Item = &'static LinkMap> {
    // SAFETY: the kernel passes this entry. `dlopen` only appends to the loader's list, so
    // that part of it never changes.
    LinkMap::program().into_iter().flat_map(|program| unsafe {
        let loader = libc::getauxval(libc::AT_BASE) as usize;
        program.onwards(move |map| loader == 0 || map.bias == loader)
    })
}

/// # Safety
/// A loaded module's ELF header lies at `start`.
pub(super) unsafe fn segments_after_header(start: usize) -> &'static [libc::Elf64_Phdr] {
    // SAFETY: the program headers are mapped with it.
    unsafe {
        let header = &*(start as *const libc::Elf64_Ehdr);
        slice::from_raw_parts(
            (start + header.e_phoff as usize) as *const _,
            header.e_phnum.into(),
        )
    }
}

/// The exported function that `address` lies in. Valid until its module is unloaded.
pub(crate) fn exported_name<'a>(address: usize) -> Option<&'a CStr> {
    // SAFETY: the struct holds only pointers. The call accepts any address, and leaves the name
    // null or a C string.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        libc::dladdr(address as *const c_void, &mut found);
        (!found.dli_sname.is_null()).then(|| CStr::from_ptr(found.dli_sname))
    }
}

/// glibc's `struct dl_find_object`.
#[repr(C)]
struct FoundObject {
    flags: u64,
    mapping: [usize; 2],
    link_map: *const LinkMap,
    unwind_index: usize,
    reserved: [u64; 7],
}

type FindObject = unsafe extern "C" fn(usize, *mut FoundObject) -> c_int;

/// `_dl_find_object`, if a shared libc has it. A static program calls `malloc` while its own copy
/// is half ready.
fn dl_find_object() -> Option<FindObject> {
    const UNKNOWN: usize = 1;
    static FUNCTION: AtomicUsize = AtomicUsize::new(UNKNOWN);
    if FUNCTION.load(Relaxed) == UNKNOWN {
        FUNCTION.store(exports::find(b"_dl_find_object").unwrap_or(0), Relaxed);
    }
    // SAFETY: the address is the function's, or null.
    unsafe { mem::transmute::<usize, Option<FindObject>>(FUNCTION.load(Relaxed)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_ways_of_finding_a_module_agree() {
        let in_program = Module::containing as *const () as usize;
        let in_libc = libc::qsort as *const () as usize;
        for address in [in_program, in_libc] {
            let module = Module::search(address).unwrap();
            assert_ne!(module.unwind_index, 0);
            assert_eq!(Module::containing(address), Some(module));
            assert_eq!(Module::loaded_at_start(address), Some(module));
        }
        assert_eq!(
            Module::permanent_containing(&raw const in_libc as usize),
            None
        );
        assert_eq!(Module::search(in_program).unwrap().path(), None);
        assert_eq!((Module::search(8), Module::containing(8)), (None, None));
    }
}
