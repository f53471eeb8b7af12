//! What the kernel will say of this process's own memory.

mod mappings;
mod own_file;
mod page_map;
mod registers;

pub(crate) use self::mappings::Mappings;
pub(crate) use self::page_map::{PageMap, Residency, Run, SURVEYED};
pub(crate) use self::registers::preserved_registers;
use super::{Errno, syscall, task};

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
