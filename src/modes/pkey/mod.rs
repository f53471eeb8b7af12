//! `metadata=pkey`: a memory protection key on the arena, which a thread lifts only during a call.

#![allow(unsafe_code)]

use crate::diagnose;
use crate::heap::space::Shield;
use crate::sys::Errno;
use crate::sys::pages::Span;
use crate::sys::pkey::Key;

/// Stops the program if there is none: it has asked for a protection that it cannot have.
pub(crate) fn allocate() -> &'static Key {
    Key::allocate().unwrap_or_else(|Errno(error)| {
        diagnose::stop(format_args!(
            "metadata=pkey: this machine has no memory protection key to give (errno {error})"
        ))
    })
}

impl Shield for Key {
    unsafe fn cover(&self, span: Span, model: Option<Span>) -> Result<(), Errno> {
        // SAFETY: the caller's promise.
        unsafe { Key::cover(*self, span, model) }
    }

    unsafe fn publish(&self, span: Span) -> Result<(), Errno> {
        // SAFETY: the caller's promise.
        unsafe { Key::publish(*self, span) }
    }
}
