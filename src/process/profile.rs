//! Tells the profiler of the calls that the fast path declines, and writes the profile out.
//!
//! No cache is in use meanwhile, since walking the stack calls the loader.

use core::ffi::{CStr, c_int};
use core::fmt::Write;
use core::ptr::NonNull;

use super::runtime::Runtime;
use super::start;
use crate::modes::profile::{Profiler, Sample};
use crate::sys::file::{Descriptor, File};
use crate::sys::{Errno, Output, task, tls};

/// Counts what an allocation of `size` bytes returned.
#[inline(always)]
pub(super) fn after_allocating(runtime: &Runtime, block: NonNull<u8>, size: usize) {
    if let Some(profiler) = &runtime.profiler {
        match tls::UNTIL_SAMPLE.get() {
            left if size < left => tls::UNTIL_SAMPLE.set(left - size),
            left => sample(runtime, profiler, block.as_ptr() as usize, size, left),
        }
    }
}

#[inline(never)]
fn sample(runtime: &Runtime, profiler: &Profiler, address: usize, size: usize, left: usize) {
    let _unlocked = runtime.unlock();
    tls::UNTIL_SAMPLE.set(profiler.count(address, size, left));
}

#[inline(always)]
pub(super) fn before_freeing(runtime: &Runtime, block: *mut u8) -> Option<Sample> {
    let profiler = runtime.profiler.as_ref()?;
    let _unlocked = runtime.unlock();
    profiler.forget(block as usize)
}

/// A resize counts as a free and an allocation, unless it fails.
#[inline(always)]
pub(super) fn after_failing_to_resize(runtime: &Runtime, block: *mut u8, sample: Option<Sample>) {
    if let (Some(profiler), Some(sample)) = (&runtime.profiler, sample) {
        let _unlocked = runtime.unlock();
        profiler.restore(block as usize, sample);
    }
}

/// The heap profile as a pprof file, if there is one.
pub(super) fn bytes() -> Option<impl Iterator<Item = u8>> {
    Some(start::started()?.profiler.as_ref()?.bytes())
}

/// The error is a number as in `errno`.
pub(super) fn write(descriptor: c_int) -> Result<(), c_int> {
    let (mut bytes, mut buffer) = (bytes().ok_or(libc::ENODATA)?, [0; 1024]);
    loop {
        let places = buffer.iter_mut().zip(&mut bytes);
        match places.map(|(place, byte)| *place = byte).count() {
            0 => return Ok(()),
            len => Descriptor(descriptor as usize).write(&buffer[..len]),
        }
        .map_err(|Errno(error)| error)?;
    }
}

/// Writes `PREFIX.PID.N.pb`, with the first N that is free: process IDs repeat, and one process may
/// have several copies of guarder.
#[cold]
#[inline(never)]
pub(super) fn write_at_exit(prefix: &CStr) {
    let create = |number| {
        let mut name = [0; 288];
        let (start, rest) = name.split_at_mut(prefix.count_bytes());
        start.copy_from_slice(prefix.to_bytes());
        _ = write!(Filler(rest.iter_mut()), ".{}.{number}.pb", task::process());
        File::create_new(CStr::from_bytes_until_nul(&name).unwrap_or_default())
    };
    let is_taken = |file: &Result<File, Errno>| matches!(file, Err(Errno(libc::EEXIST)));
    let error = match (0..=u32::MAX).map(create).find(|file| !is_taken(file)) {
        Some(Ok(file)) => write(file.descriptor().0 as c_int).err(),
        Some(Err(Errno(error))) => Some(error),
        None => Some(libc::EEXIST),
    };
    if let Some(error) = error {
        let prefix = prefix.to_bytes().escape_ascii();
        _ = writeln!(
            Output::stderr(),
            "guarder: cannot write a heap profile to {prefix}.*.pb (errno {error})"
        );
    }
}

struct Filler<'a>(core::slice::IterMut<'a, u8>);

impl Write for Filler<'_> {
    fn write_str(&mut self, text: &str) -> core::fmt::Result {
        (text.bytes().zip(&mut self.0)).for_each(|(byte, place)| *place = byte);
        Ok(())
    }
}
