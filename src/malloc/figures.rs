//! glibc's calls for tuning its heap and for counting it.

use core::ffi::c_int;

use super::system::{self, Mallinfo};
use crate::raw;

/// Returns 1 if there was anything to release. There is no top of the heap to leave `pad` at.
#[unsafe(no_mangle)]
extern "C" fn malloc_trim(pad: usize) -> c_int {
    system::get().map_or_else(|| raw::trim().into(), |system| (system.malloc_trim)(pad))
}

#[unsafe(no_mangle)]
extern "C" fn mallopt(parameter: c_int, value: c_int) -> c_int {
    tune(parameter, value)
}

#[unsafe(no_mangle)]
extern "C" fn __libc_mallopt(parameter: c_int, value: c_int) -> c_int {
    tune(parameter, value)
}

/// Either setting that keeps glibc from giving memory back does the same here. The others tune
/// parts that this heap does not have.
fn tune(parameter: c_int, value: c_int) -> c_int {
    const M_TRIM_THRESHOLD: c_int = -1;
    const M_MMAP_MAX: c_int = -4;
    if let Some(system) = system::get() {
        return (system.mallopt)(parameter, value);
    }
    if matches!((parameter, value), (M_TRIM_THRESHOLD, -1) | (M_MMAP_MAX, 0)) {
        raw::keep_pages();
    }
    1
}

#[unsafe(no_mangle)]
extern "C" fn mallinfo2() -> Mallinfo<usize> {
    figures()
}

#[unsafe(no_mangle)]
extern "C" fn mallinfo() -> Mallinfo<c_int> {
    narrow_figures()
}

#[unsafe(no_mangle)]
extern "C" fn __libc_mallinfo() -> Mallinfo<c_int> {
    narrow_figures()
}

/// Large blocks stand for glibc's mapped chunks, and the rest of the heap for its arena.
fn figures() -> Mallinfo<usize> {
    if let Some(system) = system::get() {
        return (system.mallinfo2)();
    }
    let stats = raw::totals();
    let (in_use, free) = (
        stats.slot_bytes,
        stats.mapped_bytes.saturating_sub(stats.slot_bytes),
    );
    Mallinfo {
        arena: in_use + free,
        uordblks: in_use,
        fordblks: free,
        hblks: stats.large_blocks,
        hblkhd: stats.large_bytes,
        ordblks: 0,
        smblks: 0,
        usmblks: 0,
        fsmblks: 0,
        keepcost: 0,
    }
}

/// Figures wrap around, as glibc's do.
fn narrow_figures() -> Mallinfo<c_int> {
    let wide = figures();
    Mallinfo {
        arena: wide.arena as c_int,
        uordblks: wide.uordblks as c_int,
        fordblks: wide.fordblks as c_int,
        hblks: wide.hblks as c_int,
        hblkhd: wide.hblkhd as c_int,
        ordblks: wide.ordblks as c_int,
        smblks: wide.smblks as c_int,
        usmblks: wide.usmblks as c_int,
        fsmblks: wide.fsmblks as c_int,
        keepcost: wide.keepcost as c_int,
    }
}

/// Prints the totals of glibc's format.
#[unsafe(no_mangle)]
extern "C" fn malloc_stats() {
    unsafe extern "C" {
        static stderr: *mut libc::FILE;
    }
    if let Some(system) = system::get() {
        return (system.malloc_stats)();
    }
    let heap = figures();
    let format = c"Total (incl. mmap):\n\
        system bytes     = %10zu\n\
        in use bytes     = %10zu\n\
        mmap regions     = %10zu\n\
        mmap bytes       = %10zu\n";
    let (system, in_use) = (heap.arena + heap.hblkhd, heap.uordblks + heap.hblkhd);
    // SAFETY: the format takes four sizes. No lock is held, so the stream may allocate.
    unsafe {
        libc::fprintf(
            stderr,
            format.as_ptr(),
            system,
            in_use,
            heap.hblks,
            heap.hblkhd,
        )
    };
}

/// Prints the totals of glibc's format.
#[unsafe(no_mangle)]
unsafe extern "C" fn malloc_info(options: c_int, stream: *mut libc::FILE) -> c_int {
    if let Some(system) = system::get() {
        // SAFETY: the caller passes an open stream.
        return unsafe { (system.malloc_info)(options, stream) };
    } else if options != 0 {
        return libc::EINVAL;
    }
    let heap = figures();
    let format = c"<malloc version=\"1\">\n\
        <total type=\"fast\" count=\"0\" size=\"0\"/>\n\
        <total type=\"rest\" count=\"0\" size=\"%zu\"/>\n\
        <total type=\"mmap\" count=\"%zu\" size=\"%zu\"/>\n\
        <system type=\"current\" size=\"%zu\"/>\n\
        </malloc>\n";
    let (free, count, size) = (heap.fordblks, heap.hblks, heap.hblkhd);
    // SAFETY: the format takes four sizes, and the caller passes an open stream.
    unsafe { libc::fprintf(stream, format.as_ptr(), free, count, size, heap.arena) };
    0
}
