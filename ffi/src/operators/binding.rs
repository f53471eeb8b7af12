//! Finds out whether the program has replaced `malloc` or any operator.
//!
//! The loader fills in a table with the definition that won each name. Asking `dlsym` instead
//! would take the loader's lock inside `new`, and wipe a pending `dlerror`.

use core::arch::global_asm;
use core::ffi::c_void;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use super::{Form, runtime};
use crate::malloc::is_ours;
use crate::malloc::system::arrives_here;
use crate::raw;

/// The forms without an alignment ignore the second argument.
pub(super) type New = unsafe extern "C" fn(size: usize, align: usize) -> *mut c_void;
pub(super) type Delete = unsafe extern "C" fn(block: *mut c_void, align: usize);

#[repr(C)]
pub(super) struct Bound {
    pub malloc: extern "C" fn(usize) -> *mut c_void,
    pub aligned_alloc: extern "C" fn(usize, usize) -> *mut c_void,
    pub free: unsafe extern "C" fn(*mut c_void),
    new: [New; 4],
    delete: [Delete; 4],
    never_called: [*const (); 12],
}

/// The names of [`Bound`]'s functions, in its order.
macro_rules! names {
    () => {
        "malloc,aligned_alloc,free,\
        _Znwm,_Znam,_ZnwmSt11align_val_t,_ZnamSt11align_val_t,\
        _ZdlPv,_ZdaPv,_ZdlPvSt11align_val_t,_ZdaPvSt11align_val_t,\
        _ZdlPvm,_ZdaPvm,_ZdlPvmSt11align_val_t,_ZdaPvmSt11align_val_t,\
        _ZnwmRKSt9nothrow_t,_ZnwmSt11align_val_tRKSt9nothrow_t,\
        _ZnamRKSt9nothrow_t,_ZnamSt11align_val_tRKSt9nothrow_t,\
        _ZdlPvRKSt9nothrow_t,_ZdlPvSt11align_val_tRKSt9nothrow_t,\
        _ZdaPvRKSt9nothrow_t,_ZdaPvSt11align_val_tRKSt9nothrow_t"
    };
}

global_asm!(
    ".pushsection .data.rel.ro.guarder_bound, \"aw\"",
    ".balign 8",
    ".globl guarder_bound",
    ".hidden guarder_bound",
    concat!("guarder_bound: .quad ", names!()),
    ".popsection",
);

unsafe extern "C" {
    #[link_name = "guarder_bound"]
    pub(super) safe static BOUND: Bound;
}

/// The throwing `new` that the program uses.
pub(super) fn new(form: Form) -> New {
    BOUND.new[form as usize]
}

/// Whether that `new` may be the program's own.
pub(super) fn may_be_replaced(form: Form) -> bool {
    mode() == Mode::Forwarding && !is_ours(new(form) as *const ())
}

/// The plain `delete` that the program uses.
pub(super) fn delete(form: Form) -> Delete {
    BOUND.delete[form as usize]
}

/// How the operators get their memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// Straight from the heap, which notes the operator.
    Direct = 1,
    /// Straight from the heap, as if by `malloc`. The executable links no shared C++ runtime, so
    /// it may hold a private one, whose `new` and `delete` we see as `malloc` and `free`.
    Unlabelled,
    /// Each operator calls the next simpler one by name, as the standard lays down, and the
    /// simplest call `malloc` and `free`.
    Forwarding,
}

/// A [`Mode`], or zero before the first call.
static MODE: AtomicU8 = AtomicU8::new(0);

#[inline(always)]
pub(super) fn is_direct() -> bool {
    MODE.load(Relaxed) == Mode::Direct as u8
}

pub(super) fn mode() -> Mode {
    match MODE.load(Relaxed) {
        1 => Mode::Direct,
        2 => Mode::Unlabelled,
        3 => Mode::Forwarding,
        _ => choose_mode(),
    }
}

#[cold]
fn choose_mode() -> Mode {
    const COUNT: usize = size_of::<Bound>() / size_of::<usize>();
    // SAFETY: the table holds nothing but pointers.
    let functions = unsafe { &*(&raw const BOUND).cast::<[*const (); COUNT]>() };
    let mut named = names!()
        .as_bytes()
        .split(|&byte| byte == b',')
        .zip(functions);
    let mode = if !named.all(|(name, &bound)| arrives_here(name, bound)) || raw::hands_back() {
        Mode::Forwarding
    } else if raw::checks_families() && !runtime::is_linked() {
        Mode::Unlabelled
    } else {
        Mode::Direct
    };
    MODE.store(mode as u8, Relaxed);
    mode
}
