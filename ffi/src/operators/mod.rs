//! C++'s twenty replaceable `operator new` and `operator delete`, without linking a C++ runtime.

mod binding;
mod runtime;
mod slow;
mod unwinding;

use core::ffi::c_void;

use crate::raw::{Expected, Family, Request, fast};

/// Which pair of operators is meant.
#[derive(Clone, Copy, PartialEq)]
#[repr(usize)]
enum Form {
    Single,
    Array,
    AlignedSingle,
    AlignedArray,
}

impl Form {
    const fn family(self) -> Family {
        match self {
            Self::Single | Self::AlignedSingle => Family::New,
            Self::Array | Self::AlignedArray => Family::NewArray,
        }
    }

    /// The form that an array's operators call, by the standard, unless they are replaced.
    const fn single(self) -> Self {
        match self {
            Self::Single | Self::Array => Self::Single,
            Self::AlignedSingle | Self::AlignedArray => Self::AlignedSingle,
        }
    }
}

/// Here and in `delete_or`, the closures capture nothing, so that what they know stays constant.
#[inline(always)]
fn new_or(
    size: usize,
    form: impl Fn() -> Form,
    slow: impl FnOnce(usize) -> *mut c_void,
) -> *mut c_void {
    if binding::is_direct()
        && let Some(block) = fast::allocate(Request::new(size).family(form().family()))
    {
        return block.as_ptr().cast();
    }
    slow(size)
}

/// # Safety
/// The block is null, or the caller's to give up.
#[inline(always)]
unsafe fn delete_or(
    block: *mut c_void,
    size: usize,
    expected: impl Fn(usize) -> Expected,
    slow: impl FnOnce(*mut c_void, usize),
) {
    // SAFETY: the caller's promise.
    if !binding::is_direct() || unsafe { fast::free(block.cast(), expected(size)) }.is_none() {
        slow(block, size);
    }
}

/// Exports functions under their mangled names, in the section by which they are told from a
/// program's own. The trailing `std::nothrow_t` of some is empty, and left out.
macro_rules! export {
    ($($symbol:literal $function:item)*) => {$(
        #[unsafe(export_name = $symbol)]
        #[unsafe(link_section = "guarder_entry")]
        $function
    )*};
}

/// The five operators of a form at ordinary alignment.
macro_rules! ordinary {
    ($module:ident, $form:expr, [$new:literal, $new_nothrow:literal],
     [$delete:literal, $delete_sized:literal, $delete_nothrow:literal]) => {
        mod $module {
            use super::*;
            use crate::malloc::ORDINARY_ALIGNMENT as ALIGN;

            export! {
                $new extern "C-unwind" fn new(size: usize) -> *mut c_void {
                    new_or(size, || $form, |size| unwinding::new(size, ALIGN, $form))
                }
                $new_nothrow extern "C" fn new_nothrow(size: usize) -> *mut c_void {
                    new_or(size, || $form, |size| slow::new_nothrow(size, ALIGN, $form))
                }
                $delete unsafe extern "C" fn delete(block: *mut c_void) {
                    let expected = |_| Expected::new($form.family());
                    // SAFETY: the caller gives the block up.
                    unsafe { delete_or(block, 0, expected, |block, _| slow::delete(block, ALIGN, $form)) }
                }
                $delete_sized unsafe extern "C" fn delete_sized(block: *mut c_void, size: usize) {
                    let expected = |size| Expected::new($form.family()).at_most(size);
                    // SAFETY: the caller gives the block up.
                    unsafe {
                        delete_or(block, size, expected, |block, size| {
                            slow::delete_sized(block, size, ALIGN, $form)
                        })
                    }
                }
                $delete_nothrow unsafe extern "C" fn delete_nothrow(block: *mut c_void) {
                    // SAFETY: the caller gives the block up.
                    unsafe { binding::delete($form)(block, ALIGN) }
                }
            }
        }
    };
}

/// The five operators of a form that take an alignment. They are rare, and have no fast path.
macro_rules! aligned {
    ($module:ident, $form:expr, [$new:literal, $new_nothrow:literal],
     [$delete:literal, $delete_sized:literal, $delete_nothrow:literal]) => {
        mod $module {
            use super::*;

            export! {
                $new extern "C-unwind" fn new(size: usize, align: usize) -> *mut c_void {
                    unwinding::new(size, align, $form)
                }
                $new_nothrow extern "C" fn new_nothrow(size: usize, align: usize) -> *mut c_void {
                    slow::new_nothrow(size, align, $form)
                }
                $delete unsafe extern "C" fn delete(block: *mut c_void, align: usize) {
                    // SAFETY: the caller gives the block up.
                    unsafe { slow::delete(block, align, $form) }
                }
                $delete_sized unsafe extern "C" fn sized(block: *mut c_void, size: usize, align: usize) {
                    // SAFETY: the caller gives the block up.
                    unsafe { slow::delete_sized(block, size, align, $form) }
                }
                $delete_nothrow unsafe extern "C" fn delete_nothrow(block: *mut c_void, align: usize) {
                    // SAFETY: the caller gives the block up.
                    unsafe { binding::delete($form)(block, align) }
                }
            }
        }
    };
}

ordinary!(
    single,
    Form::Single,
    ["_Znwm", "_ZnwmRKSt9nothrow_t"],
    ["_ZdlPv", "_ZdlPvm", "_ZdlPvRKSt9nothrow_t"]
);
ordinary!(
    array,
    Form::Array,
    ["_Znam", "_ZnamRKSt9nothrow_t"],
    ["_ZdaPv", "_ZdaPvm", "_ZdaPvRKSt9nothrow_t"]
);
aligned!(
    aligned_single,
    Form::AlignedSingle,
    ["_ZnwmSt11align_val_t", "_ZnwmSt11align_val_tRKSt9nothrow_t"],
    [
        "_ZdlPvSt11align_val_t",
        "_ZdlPvmSt11align_val_t",
        "_ZdlPvSt11align_val_tRKSt9nothrow_t"
    ]
);
aligned!(
    aligned_array,
    Form::AlignedArray,
    ["_ZnamSt11align_val_t", "_ZnamSt11align_val_tRKSt9nothrow_t"],
    [
        "_ZdaPvSt11align_val_t",
        "_ZdaPvmSt11align_val_t",
        "_ZdaPvSt11align_val_tRKSt9nothrow_t"
    ]
);
