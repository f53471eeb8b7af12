//! The functions that move bytes between a block and a file, a socket or a stream.
//!
//! Programs name more room than they have, and rely on short input. So input that might not fit
//! goes to a mapping of its own, and is judged by what did arrive before any of it reaches the heap.

use core::ffi::c_int;
use core::mem::ManuallyDrop;
use core::slice;

use super::Function;
use super::unhooked::{self, length};
use crate::raw::{self, Access, Scratch, shortfall};

/// How much input is asked for beyond the end of a block. Any of it is a fault, but some files
/// accept only whole sectors or records.
const BEYOND: usize = 1 << 20;

/// Makes the call with these arguments in place of the program's.
type PassOn<'a, Arguments> = &'a dyn Fn(Arguments) -> usize;

/// Lends zeroes to `work`. If the thread is cancelled meanwhile, their addresses stay reserved.
fn with_scratch<T>(len: usize, work: impl FnOnce(*mut u8) -> T) -> Option<T> {
    let mut scratch = ManuallyDrop::new(Scratch::new(len)?);
    let outcome = work(scratch.bytes().as_mut_ptr());
    drop(ManuallyDrop::into_inner(scratch));
    Some(outcome)
}

/// The bytes that a call moved, by its result.
fn moved(result: usize, len: usize) -> usize {
    len.min((result as isize).max(0) as usize)
}

/// `read` and `pread`.
#[derive(Clone, Copy)]
pub(super) struct Incoming {
    pub to: usize,
    pub len: usize,
}

impl Incoming {
    #[inline(always)]
    pub fn range(self) -> (usize, usize) {
        (self.to, self.len)
    }

    /// # Safety
    /// Here and below, the caller answers for the arguments.
    #[inline(never)]
    pub unsafe fn check_closely(self, pass_on: PassOn<Self>) -> usize {
        // SAFETY: the caller's promise.
        unsafe { self.receive(false, pass_on) }
    }

    /// `may_discard` says that the result may count bytes that were not stored.
    unsafe fn receive(self, may_discard: bool, pass_on: PassOn<Self>) -> usize {
        let Some(left) = shortfall(self.range()) else {
            return pass_on(self);
        };
        let len = self.len.min((left + 1).next_multiple_of(BEYOND));
        // SAFETY: the scratch has `len` bytes, and the block `left` or what the check allows.
        let through_scratch = with_scratch(len, |scratch| unsafe {
            if may_discard {
                unhooked::copy(scratch, self.to as _, left);
            }
            let to = scratch as usize;
            let result = pass_on(Self { to, len });
            let mut arrived = slice::from_raw_parts(scratch, moved(result, len));
            if may_discard && arrived.iter().skip(left).all(|&byte| byte == 0) {
                arrived = &arrived[..left.min(arrived.len())];
            }
            let allowed = raw::check_access(self.to, arrived.len(), Access::Write);
            unhooked::copy(self.to as _, scratch, allowed);
            result
        });
        // With no memory to spare, the check can only follow the call.
        through_scratch.unwrap_or_else(|| {
            let result = pass_on(self);
            let stored = if may_discard {
                0
            } else {
                moved(result, self.len)
            };
            raw::check_access(self.to, stored, Access::Write);
            result
        })
    }
}

/// `recv` and `recvfrom`.
#[derive(Clone, Copy)]
pub(super) struct Packet {
    pub to: usize,
    pub len: usize,
    pub flags: usize,
}

impl Packet {
    #[inline(always)]
    pub fn range(self) -> (usize, usize) {
        (self.to, self.len)
    }

    #[inline(never)]
    pub unsafe fn check_closely(self, pass_on: PassOn<Self>) -> usize {
        let Self { to, len, flags } = self;
        // With this flag TCP stores nothing.
        let may_discard = flags as c_int & libc::MSG_TRUNC != 0;
        let pass_on = |Incoming { to, len }| pass_on(Self { to, len, flags });
        // SAFETY: the caller's promise.
        unsafe { Incoming { to, len }.receive(may_discard, &pass_on) }
    }
}

/// `fread`.
#[derive(Clone, Copy)]
pub(super) struct IncomingItems {
    pub to: usize,
    pub size: usize,
    pub count: usize,
}

impl IncomingItems {
    #[inline(always)]
    pub fn range(self) -> (usize, usize) {
        (self.to, self.size.saturating_mul(self.count))
    }

    /// Counts in bytes, since the part of a last item is stored too.
    #[inline(never)]
    pub unsafe fn check_closely(self, pass_on: PassOn<Self>) -> usize {
        let Some(len @ 1..) = self.size.checked_mul(self.count) else {
            return pass_on(self);
        };
        let (to, size) = (self.to, 1);
        let pass_on = |Incoming { to, len: count }| pass_on(Self { to, size, count });
        // SAFETY: the caller's promise.
        unsafe { Incoming { to, len }.check_closely(&pass_on) / self.size }
    }
}

/// `fgets`.
#[derive(Clone, Copy)]
pub(super) struct Line {
    pub to: usize,
    pub limit: usize,
}

impl Line {
    #[inline(always)]
    pub fn range(self) -> (usize, usize) {
        (self.to, (self.limit as c_int).max(0) as usize)
    }

    /// Reads what fits, and then sees whether the line goes on.
    #[inline(never)]
    pub unsafe fn check_closely(self, pass_on: PassOn<Self>) -> usize {
        let (to, limit) = self.range();
        let Some(left) = shortfall((to, limit)) else {
            return pass_on(self);
        };
        let kept = left.saturating_sub(1);
        // SAFETY: the block has `left` bytes, the scratch `limit`, and the check allows the rest.
        unsafe {
            if kept > 0 {
                // A line may hold NULs, so only one in the last byte shows that the block is full.
                let last = (to + kept) as *mut u8;
                let before = last.replace(1);
                let result = pass_on(Self { to, limit: left });
                let is_full = *last == 0;
                if !is_full {
                    *last = before;
                }
                if !is_full || result == 0 || *last.sub(1) == b'\n' {
                    return result;
                }
            }
            let limit = BEYOND.min(limit - kept);
            let goes_on = with_scratch(limit, |rest| {
                let line = Self {
                    to: rest as usize,
                    limit,
                };
                if pass_on(line) == 0 {
                    return false;
                }
                let len = (length::<u8>(line.to, None) + 1).max(2).min(limit);
                if raw::check_access(to, kept + len, Access::Write) == kept + len {
                    unhooked::copy((to + kept) as _, rest, len);
                }
                true
            });
            if kept > 0 || goes_on == Some(true) {
                to
            } else {
                0
            }
        }
    }
}

/// `write`, `pwrite`, `send` and `sendto`.
#[derive(Clone, Copy)]
pub(super) struct Outgoing {
    pub from: usize,
    pub len: usize,
}

impl Outgoing {
    #[inline(always)]
    pub fn range(self) -> (usize, usize) {
        (self.from, self.len)
    }

    /// No byte too many is borne here, since the first is the canary's. Under `on_error=log`, zeroes
    /// go out in place of what lies beyond the slot: a program would retry a short write for ever.
    #[inline(never)]
    pub unsafe fn check_closely(self, pass_on: PassOn<Self>) -> usize {
        let Self { from, len } = self;
        // This is how programs ask whether an address can be read. The kernel will refuse it.
        let is_probe = || len == 1 && !raw::is_readable(from);
        if shortfall(self.range()).is_none() || is_probe() {
            return pass_on(self);
        }
        let allowed = raw::check_access(from, len, Access::Read);
        let padded = (allowed < len).then(|| {
            with_scratch(len, |scratch| {
                // SAFETY: the block has that many bytes, and the scratch more.
                let from = unsafe { unhooked::copy(scratch, from as _, allowed) } as usize;
                pass_on(Self { from, len })
            })
        });
        (padded.flatten()).unwrap_or_else(|| pass_on(Self { from, len: allowed }))
    }
}

/// `fwrite`.
#[derive(Clone, Copy)]
pub(super) struct OutgoingItems {
    pub from: usize,
    pub size: usize,
    pub count: usize,
}

impl OutgoingItems {
    /// libc lets the product wrap.
    #[inline(always)]
    pub fn range(self) -> (usize, usize) {
        (self.from, self.size.wrapping_mul(self.count))
    }

    #[inline(never)]
    pub unsafe fn check_closely(self, pass_on: PassOn<Self>) -> usize {
        let (from, len) = self.range();
        let pass_on = |allowed: Outgoing| {
            let count = match allowed.len == len {
                true => self.count,
                false => allowed.len / self.size,
            };
            pass_on(Self {
                from: allowed.from,
                count,
                ..self
            })
        };
        // SAFETY: the caller's promise.
        unsafe { Outgoing { from, len }.check_closely(&pass_on) }
    }
}

/// Serves another library's `ifunc` resolver, which may run before this one can find libc. Streams
/// do not work that early, since libc has not started either.
///
/// # Safety
/// The words are the function's arguments.
#[cold]
pub(super) unsafe fn before_relocation(function: Function, words: &[usize]) -> usize {
    let number = match function {
        Function::read | Function::__read_chk => libc::SYS_read,
        Function::write => libc::SYS_write,
        _ => super::too_early(),
    };
    // SAFETY: the caller's promise.
    unsafe { raw::syscall(number, [words[0], words[1], words[2]]) }.unwrap_or(usize::MAX)
}
