//! What is known of one call instruction: the sizes it passed on, and the way out of its frame.

#![allow(unsafe_code)]

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicUsize};

use super::map::rarely;
use super::stride::{Position, Stride};
use crate::sys::module::Module;
use crate::sys::unwind::Layout;

/// No allocation of these sizes can succeed.
const NO_SIZE_YET: usize = usize::MAX - 1;
const MANY_SIZES: usize = usize::MAX;

pub(super) enum Verdict {
    NewSite,
    Site,
    NewWrapper,
    Wrapper,
}

pub(super) struct Call {
    size: AtomicUsize,
    /// `None` for a frame without unwind tables, or of an unusual shape.
    stride: Option<Stride>,
    /// The size of the frame when the stride first led to real code. Zero until then.
    height: AtomicU32,
    /// The same, but always zero in code that may be unloaded.
    lasting_height: AtomicU32,
    /// A digest of the unwind entry behind `stride` if `dlclose` could take that away, else zero.
    edition: u32,
}

impl Call {
    pub fn returning_to(address: usize) -> Self {
        let instruction = address.wrapping_sub(1);
        let permanent = Module::permanent_containing(instruction);
        let unloadable = permanent
            .is_none()
            .then(|| Module::containing_without_lock(instruction))
            .flatten();
        let layout = permanent
            .or(unloadable)
            .and_then(|module| Layout::within(&module, instruction));
        Self {
            size: AtomicUsize::new(NO_SIZE_YET),
            stride: layout.and_then(Stride::of),
            height: AtomicU32::new(0),
            lasting_height: AtomicU32::new(0),
            edition: unloadable.map_or(0, |module| Layout::edition(&module, instruction)),
        }
    }

    #[inline(always)]
    pub fn is_wrapper(&self) -> bool {
        self.has_passed(MANY_SIZES)
    }

    #[inline(always)]
    pub fn has_passed(&self, size: usize) -> bool {
        self.size.load(Relaxed) == size
    }

    /// Records that this call passed on `size`, and says what that makes it.
    pub fn judge(&self, size: usize) -> Verdict {
        match self.note_first(size) {
            NO_SIZE_YET => Verdict::NewSite,
            MANY_SIZES => Verdict::Wrapper,
            first if first == size => Verdict::Site,
            _ if self.size.swap(MANY_SIZES, Relaxed) == MANY_SIZES => Verdict::Wrapper,
            _ => Verdict::NewWrapper,
        }
    }

    /// Records `size` if it is the first. Returns what was recorded before.
    pub fn note_first(&self, size: usize) -> usize {
        let first = |before| (before == NO_SIZE_YET).then_some(size);
        let (Ok(before) | Err(before)) = self.size.fetch_update(Relaxed, Relaxed, first);
        before
    }

    /// As `leave`, for a frame of its usual size, and without a look at the unwind tables.
    #[inline(always)]
    pub fn leave_as_before(&self, position: Position, in_doubt: &mut bool) -> Option<Position> {
        let mut height = self.lasting_height.load(Relaxed);
        if height == 0 || *in_doubt {
            rarely();
            // If other code has been loaded here, this step may be wrong, and so may all after it.
            // Within one page they cannot fault.
            *in_doubt = true;
            height = self.height.load(Relaxed);
            (height != 0 && position.shares_page_up_to(height)).then_some(())?;
        }
        // SAFETY: a height is recorded only for a stride, once it was confirmed at this address.
        unsafe { self.stride.unwrap_unchecked().repeat(position, height) }
    }

    /// Steps to the caller of the function that made this call, if that can be done safely.
    pub fn leave(&self, position: Position) -> Option<Position> {
        let stride = self.stride?;
        let instruction = position.return_address.wrapping_sub(1);
        if self.edition != 0 {
            let module = Module::containing_without_lock(instruction)?;
            if Layout::edition(&module, instruction) != self.edition {
                // Other code was loaded in its place.
                return land(Stride::of(Layout::within(&module, instruction)?)?, position);
            }
        }
        let height = self.height.load(Relaxed);
        // SAFETY: the stride was confirmed at this address, and the code there is still the same.
        let usual = (height != 0).then(|| unsafe { stride.repeat(position, height) });
        usual.flatten().or_else(|| {
            let above = land(stride, position)?;
            if height == 0 {
                self.height.store(position.height_to(above), Relaxed);
                if self.edition == 0 {
                    self.lasting_height
                        .store(position.height_to(above), Relaxed);
                }
            }
            Some(above)
        })
    }
}

/// Takes a stride, if it leads to a loaded module. Tables can lie: hand-written code may move the
/// stack pointer without telling them, and a coroutine's first frame has no caller.
fn land(stride: Stride, position: Position) -> Option<Position> {
    let above = stride.try_out(position)?;
    let instruction = above.return_address.wrapping_sub(1);
    let module = Module::containing_without_lock(instruction);
    module
        .or_else(|| Module::permanent_containing(instruction))
        .map(|_| above)
}
