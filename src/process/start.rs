//! Making the heap, at the first call that needs it.

use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr};

use super::{fork, libc_names, log, settings, thread};
use crate::heap::Heap;
use crate::settings::{Allocator, Options};
use crate::sys::{Lock, entropy};

static HEAP: AtomicPtr<Heap> = AtomicPtr::new(ptr::null_mut());
static HANDS_BACK: AtomicBool = AtomicBool::new(false);
/// Held while the heap is made, and across `fork`.
pub(super) static STARTING: Lock<()> = Lock::new(());

/// Fork handlers that are registered first take their locks last, as an allocator's must.
#[used]
#[unsafe(link_section = ".init_array.00100")]
static ON_LOAD: extern "C" fn() = register_with_libc;

/// These calls may allocate, so they are made with no lock held.
extern "C" fn register_with_libc() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.swap(true, Relaxed) {
        fork::register();
        thread::create_key();
    }
}

/// The heap, if it has been made.
#[inline(always)]
pub(super) fn started() -> Option<&'static Heap> {
    // SAFETY: the pointer is null, or to a heap that lasts as long as this code is in use.
    unsafe { HEAP.load(Acquire).as_ref() }
}

/// The heap, made with `base` and the environment if this is the first call. `None` if there is
/// no memory for it, or if the program is to use the system's allocator.
#[inline(always)]
pub(super) fn heap(base: &Options) -> Option<&'static Heap> {
    started().or_else(|| start(base))
}

#[inline(always)]
pub(super) fn hands_back(base: &Options) -> bool {
    HANDS_BACK.load(Relaxed) || (heap(base).is_none() && HANDS_BACK.load(Relaxed))
}

/// A later call makes a new heap.
pub(super) fn forget() {
    HEAP.store(ptr::null_mut(), Release);
}

/// Reads the options, and does what cannot wait for the heap. Another library's constructor may
/// come before ours, but cannot load a library without allocating.
pub(super) fn settle(base: &Options) -> Options {
    static DONE: AtomicBool = AtomicBool::new(false);
    let options = settings::get(base);
    let serves_libc = cfg!(feature = "serves-libc") && options.allocator != Allocator::System;
    if serves_libc && options.redirect_libc && !DONE.swap(true, Relaxed) {
        libc_names::take_over();
    }
    options
}

#[cold]
fn start(base: &Options) -> Option<&'static Heap> {
    register_with_libc();
    #[cfg(feature = "malloc")]
    let_rust_start_the_heap();
    let _starting = STARTING.lock();
    if started().is_some() || HANDS_BACK.load(Relaxed) {
        return started();
    }
    let options = settle(base);
    if options.allocator == Allocator::System {
        HANDS_BACK.store(true, Relaxed);
        return None;
    }
    let heap = Heap::create(&options, entropy::seed())?;
    log::prepare(&heap.options);
    if fork::is_forking() {
        fork::freeze(heap);
    }
    HEAP.store(ptr::from_ref(heap).cast_mut(), Release);
    Some(heap)
}

/// C code may call first. Only a call through the `#[global_allocator]` brings its options.
#[cfg(feature = "malloc")]
fn let_rust_start_the_heap() {
    extern crate alloc;
    static ASKED: AtomicBool = AtomicBool::new(false);
    if !ASKED.swap(true, Relaxed) {
        core::hint::black_box(alloc::boxed::Box::new(0_u8));
    }
}
