//! Making the heap, at the first call that needs it.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU8};

use super::access::Checks;
use super::runtime::Runtime;
use super::{fork, libc_names, log, settings, thread, trap};
use crate::diagnose::status;
use crate::settings::{Allocator, Options};
use crate::sys::pages::{self, Access, Span};
use crate::sys::{Lock, entropy, is_locking, signal};

const UNSTARTED: u8 = 0;
const STARTED: u8 = 1;
const HANDS_BACK: u8 = 2;

/// What decides every call. It has its pages to itself, and they are read-only once it is settled.
#[cfg_attr(target_arch = "x86_64", repr(C, align(4096)))]
#[cfg_attr(target_arch = "aarch64", repr(C, align(65536)))]
struct Root {
    runtime: UnsafeCell<MaybeUninit<Runtime>>,
    state: AtomicU8,
    /// A [`Checks`].
    checks: AtomicU8,
}

// SAFETY: the runtime is written under `STARTING`, and read only once the state says so.
unsafe impl Sync for Root {}

static ROOT: Root = Root {
    runtime: UnsafeCell::new(MaybeUninit::uninit()),
    state: AtomicU8::new(UNSTARTED),
    checks: AtomicU8::new(Checks::None as u8),
};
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

/// The runtime, if it has been made.
#[inline(always)]
pub(super) fn started() -> Option<&'static Runtime> {
    // SAFETY: the state says that it has been written.
    (ROOT.state.load(Acquire) == STARTED).then(|| unsafe { assume_started() })
}

/// # Safety
/// It has been made.
#[inline(always)]
pub(super) unsafe fn assume_started() -> &'static Runtime {
    // SAFETY: the caller's promise. It is never written again.
    unsafe { (*ROOT.runtime.get()).assume_init_ref() }
}

/// A [`Checks`].
#[inline(always)]
pub(super) fn checks() -> u8 {
    ROOT.checks.load(Acquire)
}

/// The runtime, made with `base` and the environment if this is the first call. `None` if there is
/// no memory for it, or if the program is to use the system's allocator.
#[inline(always)]
pub(super) fn runtime(base: &Options) -> Option<&'static Runtime> {
    started().or_else(|| start(base))
}

#[inline(always)]
pub(super) fn hands_back(base: &Options) -> bool {
    if ROOT.state.load(Relaxed) == UNSTARTED {
        start(base);
    }
    ROOT.state.load(Relaxed) == HANDS_BACK
}

/// A later call makes a new heap.
///
/// # Safety
/// Nothing uses the present one any more.
pub(super) unsafe fn forget() {
    // SAFETY: the pages are the root's alone.
    if unsafe { pages::protect(root_pages(), Access::ReadWrite) }.is_ok() {
        ROOT.checks.store(Checks::None as u8, Release);
        ROOT.state.store(UNSTARTED, Release);
    }
}

pub(super) fn root_pages() -> Span {
    let (start, len) = (&raw const ROOT as usize, size_of::<Root>());
    Span { start, len }
}

/// Reads the options, and does what cannot wait for the heap. Another library's constructor may
/// come before ours, but cannot load a library without allocating.
pub(super) fn settle(base: &Options) -> Options {
    static DONE: AtomicBool = AtomicBool::new(false);
    let options = settings::get(base);
    if options.redirect_libc && !DONE.swap(true, Relaxed) && !libc_names::can_wait() {
        libc_names::take_over();
    }
    options
}

pub(super) fn take_over_libc_names(base: &Options) {
    static DONE: AtomicBool = AtomicBool::new(false);
    // A hook that the allocator itself has entered may be looking for its next function.
    if !DONE.load(Acquire) && !is_locking() {
        // A second thread must wait for the new names, and a `fork` must not come between them.
        let _starting = STARTING.lock();
        if !DONE.load(Relaxed) && settle(base).redirect_libc && libc_names::can_wait() {
            libc_names::take_over();
        }
        DONE.store(true, Release);
    }
}

#[cold]
#[inline(never)]
fn start(base: &Options) -> Option<&'static Runtime> {
    if ROOT.state.load(Acquire) == UNSTARTED {
        register_with_libc();
        #[cfg(feature = "malloc")]
        let_rust_start_the_heap();
        let _starting = STARTING.lock();
        if ROOT.state.load(Acquire) == UNSTARTED {
            // The caller may have little stack, and no copy of a key may stay on it.
            signal::with_room(|| _ = make(base));
        }
    }
    started()
}

/// The caller holds `STARTING`, and the root is not settled.
#[inline(never)]
fn make(base: &Options) -> Option<()> {
    let options = settle(base);
    let mut state = HANDS_BACK;
    if options.allocator != Allocator::System {
        // SAFETY: no other thread reads the runtime, or knows of its heap, before the state changes.
        let runtime = unsafe {
            (*ROOT.runtime.get()).write(Runtime::new(&options, entropy::seed())?);
            assume_started().start_server();
            assume_started()
        };
        log::prepare(&runtime.heap.options);
        trap::arm(&runtime.heap.options);
        (runtime.profiler.as_ref()).inspect(|it| status::note_profile(it.address()));
        if fork::is_forking() {
            fork::freeze(runtime);
        }
        state = STARTED;
    }
    ROOT.state.store(state, Release);
    ROOT.checks
        .store(started().map_or(Checks::None, Checks::of) as u8, Release);
    // SAFETY: the pages are the root's alone, and only `forget` writes them again.
    unsafe { pages::protect(root_pages(), Access::Read) }.ok()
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
