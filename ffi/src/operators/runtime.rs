//! Borrows from whichever C++ runtime the program has, when a `new` fails.

use core::arch::global_asm;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::transmute_copy;
use core::ptr::NonNull;
use core::slice;

use super::unwinding::Next;
use crate::malloc::system::refuse;
use crate::raw::exports::Exports;

/// A weak reference, and the name to search for if the loader left it null.
#[repr(C)]
struct Symbol {
    linked: Option<NonNull<c_void>>,
    name: [u8; 32],
}

macro_rules! symbols {
    ($($symbol:ident = $name:literal,)*) => {$(
        global_asm!(
            ".pushsection .data.rel.ro.guarder_runtime, \"aw\"",
            ".balign 8",
            concat!(".weak ", $name),
            concat!(".globl guarder_", $name),
            concat!(".hidden guarder_", $name),
            concat!("guarder_", $name, ": .quad ", $name),
            concat!(".asciz \"", $name, "\""),
            concat!(".org guarder_", $name, " + {}"),
            ".popsection",
            const size_of::<Symbol>(),
        );
        unsafe extern "C" {
            #[link_name = concat!("guarder_", $name)]
            safe static $symbol: Symbol;
        }
    )*};
}

symbols! {
    GET_NEW_HANDLER = "_ZSt15get_new_handlerv",
    BAD_ALLOC_TYPE = "_ZTISt9bad_alloc",
    BAD_ALLOC_VTABLE = "_ZTVSt9bad_alloc",
    ALLOCATE_EXCEPTION = "__cxa_allocate_exception",
    THROW = "__cxa_throw",
    BEGIN_CATCH = "__cxa_begin_catch",
    END_CATCH = "__cxa_end_catch",
    PERSONALITY = "__gxx_personality_v0",
}

/// Whether a runtime was there, for all to see, when the program started.
pub(super) fn is_linked() -> bool {
    PERSONALITY.linked.is_some()
}

pub(super) fn new_handler() -> Option<NonNull<()>> {
    // SAFETY: the type of `std::get_new_handler`.
    unsafe { GET_NEW_HANDLER.find::<extern "C" fn() -> Option<NonNull<()>>>() }?()
}

/// Makes a `std::bad_alloc`, and returns the call that throws it.
pub(super) fn throw_bad_alloc() -> Next {
    /// A vtable's functions follow an offset and a pointer to the type.
    const VTABLE_HEADER: usize = 2 * size_of::<usize>();
    // SAFETY: the Itanium C++ ABI gives these types. The exception is just its vtable pointer,
    // and needs no destructor.
    unsafe {
        let allocate = ALLOCATE_EXCEPTION.require::<extern "C" fn(usize) -> *mut usize>();
        let exception = allocate(size_of::<usize>());
        exception.write(BAD_ALLOC_VTABLE.require::<usize>() + VTABLE_HEADER);
        let arguments = [exception as usize, BAD_ALLOC_TYPE.require(), 0];
        Next::finish_with(THROW.require(), arguments)
    }
}

/// Tells the unwinder what a frame of ours catches, by asking the runtime.
pub(super) extern "C" fn personality(
    version: c_int,
    actions: c_int,
    class: u64,
    exception: *mut c_void,
    context: *mut c_void,
) -> c_int {
    type Personality = extern "C" fn(c_int, c_int, u64, *mut c_void, *mut c_void) -> c_int;
    // SAFETY: the Itanium C++ ABI gives this type.
    let personality = unsafe { PERSONALITY.require::<Personality>() };
    personality(version, actions, class, exception, context)
}

/// The empty body of a `catch (...)`.
pub(super) extern "C" fn discard(exception: *mut c_void) {
    // SAFETY: the Itanium C++ ABI gives these types.
    unsafe {
        BEGIN_CATCH.require::<extern "C" fn(*mut c_void) -> *mut c_void>()(exception);
        END_CATCH.require::<extern "C" fn()>()();
    }
}

impl Symbol {
    /// # Safety
    /// `T` is the type of the symbol's address.
    unsafe fn find<T>(&self) -> Option<T> {
        let name = CStr::from_bytes_until_nul(&self.name).ok()?.to_bytes();
        let address = self.linked.or_else(|| search(name))?;
        // SAFETY: the caller's promise.
        Some(unsafe { transmute_copy(&address) })
    }

    /// # Safety
    /// As for [`Self::find`].
    unsafe fn require<T>(&self) -> T {
        // SAFETY: the caller's promise.
        let find = || unsafe { self.find() };
        let load_and_find = || {
            load_shared_runtime();
            find()
        };
        find().or_else(load_and_find).unwrap_or_else(|| {
            refuse(c"guarder: operator new failed, and the program has no std::bad_alloc\n")
        })
    }
}

/// A program that hides its runtime can still catch what another one throws.
#[cold]
fn load_shared_runtime() {
    type Open = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;
    // Before glibc 2.34, a program without libdl has only the second.
    if let Some(open) = search(b"dlopen").or_else(|| search(b"__libc_dlopen_mode")) {
        // SAFETY: both have this type, and the name ends in NUL.
        unsafe { transmute_copy::<_, Open>(&open)(c"libstdc++.so.6".as_ptr(), libc::RTLD_LAZY) };
    }
}

/// Looks in every library, since a C program may have loaded C++ with `RTLD_LOCAL`.
/// The result is not kept: the library may be unloaded.
#[cold]
fn search(name: &[u8]) -> Option<NonNull<c_void>> {
    type Search<'a> = (&'a [u8], Option<usize>);

    extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
        // SAFETY: the loader describes a module that it keeps loaded, and passes our `Search` back.
        unsafe {
            let (info, (name, found)) = (&*info, &mut *search.cast::<Search>());
            let segments = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let bias = info.dlpi_addr as usize;
            *found = (segments.iter().find(|s| s.p_type == libc::PT_DYNAMIC))
                .and_then(|dynamic| Exports::of(bias, bias.wrapping_add(dynamic.p_vaddr as usize)))
                .and_then(|exports| exports.address(name));
            found.is_some().into()
        }
    }

    let mut search: Search = (name, None);
    // SAFETY: `visit` expects a `Search`, and this one outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    NonNull::new(search.1? as *mut c_void)
}
