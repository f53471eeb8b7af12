//! One step up the stack, reduced from the unwind tables to three offsets.

#![allow(unsafe_code)]

use core::num::NonZeroI32;

use crate::sys::unwind::{self, Base, Frame, Layout, Rule};

/// A live frame of this thread, stopped at a call.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub return_address: usize,
    sp: usize,
    fp: usize,
}

impl Position {
    #[inline(always)]
    pub fn here() -> Self {
        let frame = Frame::here();
        Self {
            // As if this instruction were a call.
            return_address: frame.pc + 1,
            sp: frame.sp,
            fp: frame.fp,
        }
    }

    /// Whether `height` bytes of stack lie in one page with what this call has pushed.
    #[inline(always)]
    pub fn shares_page_up_to(self, height: u32) -> bool {
        (self.sp - 1) ^ (self.sp + height as usize - 1) < unwind::GRANULE
    }

    /// The size of this frame, or zero if that is absurd.
    pub fn height_to(self, caller: Self) -> u32 {
        caller.sp.wrapping_sub(self.sp).try_into().unwrap_or(0)
    }
}

/// The way from one call instruction's frame to its caller's.
#[derive(Clone, Copy)]
pub(super) struct Stride {
    /// The caller's stack pointer counts from the frame pointer, as it must if the frame's size
    /// varies. Otherwise it counts from the stack pointer.
    from_fp: bool,
    caller_sp: i32,
    /// These two count from the caller's stack pointer.
    return_address: NonZeroI32,
    saved_fp: Option<NonZeroI32>,
}

impl Stride {
    /// `None` unless the frame has the shape that compilers give to ordinary functions.
    pub fn of(layout: Layout) -> Option<Self> {
        let in_frame = |rule| match rule {
            Rule::SavedAt(Base::CallerSp, offset @ ..0) => NonZeroI32::new(offset.try_into().ok()?),
            _ => None,
        };
        let Rule::Is(base, caller_sp @ 1..) = layout.caller_sp else {
            return None;
        };
        Some(Self {
            from_fp: base == Base::Fp,
            caller_sp: caller_sp.try_into().ok()?,
            return_address: in_frame(layout.return_address)?,
            saved_fp: match layout.caller_fp {
                Rule::Unchanged => None,
                rule => Some(in_frame(rule)?),
            },
        })
    }

    /// `None` unless the frame is `height` bytes again.
    ///
    /// # Safety
    /// `height` is that of a frame which this stride was seen to describe. Either `from` is stopped
    /// in the same code, or that many bytes of its stack are readable.
    #[inline(always)]
    pub unsafe fn repeat(self, from: Position, height: u32) -> Option<Position> {
        let sp = from.sp + height as usize;
        let as_before = !self.from_fp || sp == plus(from.fp, self.caller_sp);
        // SAFETY: the caller's promise.
        as_before.then(|| unsafe { self.take(from, sp) })
    }

    /// # Safety
    /// The words that the stride names below `sp` are readable.
    #[inline(always)]
    unsafe fn take(self, from: Position, sp: usize) -> Position {
        // SAFETY: the caller's promise.
        let saved = |offset| unsafe { (plus(sp, offset) as *const usize).read_volatile() };
        Position {
            return_address: unwind::without_signature(saved(self.return_address.get())),
            sp,
            fp: self.saved_fp.map_or(from.fp, |offset| saved(offset.get())),
        }
    }

    /// Takes a stride that may be wrong, if it leads up a readable stack.
    pub fn try_out(self, from: Position) -> Option<Position> {
        let sp = plus(if self.from_fp { from.fp } else { from.sp }, self.caller_sp);
        let is_on_stack = |offset| {
            let word = plus(sp, offset);
            let same_page = word / unwind::GRANULE == from.sp.wrapping_sub(1) / unwind::GRANULE;
            word >= from.sp && word.is_multiple_of(8) && (same_page || unwind::is_readable(word))
        };
        // Both ABIs align the stack for a call, which tables that miss a push rarely do.
        let plausible = sp.is_multiple_of(16)
            && is_on_stack(self.return_address.get())
            && self.saved_fp.is_none_or(|offset| is_on_stack(offset.get()));
        // SAFETY: right or wrong, the stride reads only the words just checked.
        plausible.then(|| unsafe { self.take(from, sp) })
    }
}

#[inline(always)]
fn plus(address: usize, offset: i32) -> usize {
    address.wrapping_add_signed(offset as isize)
}
