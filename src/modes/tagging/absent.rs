//! Stands in for `tagging` on other processors. There can be no tagger, so its calls compile to nothing.

#![allow(unsafe_code)]

use core::ptr::NonNull;

use crate::heap::{Cache, Expected, Fault, Heap, Request, Rules};
use crate::settings::Tagging;

pub(crate) enum Tagger {}
pub(crate) enum Unchecked {}

type Thread<'a> = (&'a Heap, &'a mut Cache);
type Outcome = Option<NonNull<u8>>;

macro_rules! unreachable_methods {
    ($($(#$unsafe:tt)? fn $name:ident($($type:ty),*) -> $result:ty;)*) => {$(
        pub $($unsafe)? fn $name(&self, $(_: $type),*) -> $result {
            match *self {}
        }
    )*};
}

impl Tagger {
    pub fn new(_: Tagging, _: &mut Rules) -> Result<Self, &'static str> {
        Err(crate::sys::tags::obstacle().unwrap_or_default())
    }

    unreachable_methods! {
        fn suspend() -> Unchecked;
        #unsafe fn adopt(Thread, NonNull<u8>, Request) -> Outcome;
        #unsafe fn free(Thread, usize, impl FnOnce(&mut Cache, usize)) -> ();
        #unsafe fn resize(Thread, (usize, Expected), Request, impl FnOnce(&mut Cache, usize) -> Outcome) -> Outcome;
        fn is_astray(&Heap, usize) -> bool;
        fn reaches(&Heap, usize, usize) -> bool;
        fn explain(&Heap, usize) -> Fault;
        fn mend(&Heap, usize) -> bool;
        fn tolerate(&mut libc::ucontext_t) -> ();
    }
}
