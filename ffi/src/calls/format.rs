//! `sprintf` and its kin.
//!
//! Where the limit does not keep the text within its block, the text is measured first. It cannot
//! simply be made by `snprintf`: programs count on `sprintf(p, "%s...", p)`, which that would break.

use core::ffi::c_int;
use core::mem::MaybeUninit;

use super::variadic::{List, Verdict};
use super::{Function, unhooked};
use crate::malloc::system::refuse;
use crate::raw::{self, Access};

/// A text that is shorter than this is formatted only once.
const SHORT: usize = 512;

#[derive(Clone, Copy)]
pub(super) struct Format {
    to: usize,
    limit: usize,
    format: usize,
    /// Makes glibc refuse some formats.
    flag: usize,
    /// What the compiler knows `to` to have.
    room: usize,
    /// glibc ends the program if this exceeds the room, however short the text is.
    claimed: usize,
}

impl Format {
    #[inline(always)]
    pub fn new(to: usize, limit: usize, format: usize) -> Self {
        let (flag, room, claimed) = (0, usize::MAX, 0);
        Self {
            to,
            limit,
            format,
            flag,
            room,
            claimed,
        }
    }

    #[cfg(target_env = "gnu")]
    #[inline(always)]
    pub fn fortified(self, flag: usize, room: usize, claimed: usize) -> Self {
        Self {
            flag,
            room,
            claimed,
            ..self
        }
    }

    /// # Safety
    /// The arguments are those of a call of `function`.
    #[inline(always)]
    pub unsafe fn decide(self, function: Function, arguments: impl FnOnce() -> List) -> Verdict {
        // SAFETY: the caller's promise, and the address is only jumped to.
        unsafe {
            if !raw::surely_fit(|heap| heap.holds((self.to, self.limit)))
                && let Some(result) = self.check_closely(function, arguments())
            {
                return Verdict::give(result as usize);
            }
            Verdict::go_to(function.find().unwrap_or_else(|| super::too_early()))
        }
    }

    /// Gives the result, unless the next definition is to make the call.
    #[inline(never)]
    unsafe fn check_closely(&self, function: Function, arguments: List) -> Option<c_int> {
        let left = raw::shortfall((self.to, self.limit))?;
        let mut short = MaybeUninit::<[u8; SHORT]>::uninit();
        // SAFETY: each text goes to as many bytes as there are, or as the check allows.
        unsafe {
            // `%m` reads this.
            let errno = *libc::__errno_location();
            let result = self.print(short.as_mut_ptr() as usize, SHORT, arguments)?;
            let Ok(len) = usize::try_from(result) else {
                // It fails part of the way, and nothing tells how far that is.
                *libc::__errno_location() = errno;
                return self.print(self.to, left.min(self.room), arguments);
            };
            let stored = self.limit.min(len + 1);
            let allowed = match stored <= left {
                true => stored,
                false => raw::check_access(self.to, stored, Access::Write),
            };
            let has_room = stored.max(self.claimed) <= self.room;
            if allowed == stored && has_room && len < SHORT && function.is_libcs() {
                *unhooked::copy(self.to as _, short.as_ptr().cast(), stored).add(stored - 1) = 0;
                return Some(result);
            }
            *libc::__errno_location() = errno;
            match (allowed == stored, has_room) {
                (true, _) => None,
                (false, true) => self.print(self.to, allowed, arguments),
                (false, false) => refuse(c"guarder: buffer overflow detected\n"),
            }
        }
    }

    /// libc's own `vsnprintf`.
    unsafe fn print(&self, to: usize, limit: usize, mut arguments: List) -> Option<c_int> {
        type Plain = unsafe extern "C" fn(usize, usize, usize, &mut List) -> c_int;
        type Fortified =
            unsafe extern "C" fn(usize, usize, usize, usize, usize, &mut List) -> c_int;
        let (format, list) = (self.format, &mut arguments);
        // SAFETY: the table names the one or the other, and the caller answers for the arguments.
        Some(unsafe {
            match cfg!(target_env = "gnu") {
                true => {
                    Function::Print.find::<Fortified>()?(to, limit, self.flag, limit, format, list)
                }
                false => Function::Print.find::<Plain>()?(to, limit, format, list),
            }
        })
    }
}
