//! Which cache a thread uses.
//!
//! A thread uses the heap's common cache for its first calls, and only then gets its own. So a
//! thread that first calls after its destructors have run, as glibc's do, takes nothing to its grave.

use core::ffi::c_void;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;
use core::{mem, ptr};

use super::partition::Scope;
use super::runtime::Runtime;
use super::{failure, fork, start};
use crate::diagnose::status;
use crate::heap::{Cache, Faults};
use crate::settings::Leaks;
use crate::sys::{stack, tls};

/// `tls::THREAD` counts calls up to this, and then holds the address of the thread's cache.
const CALLS_BEFORE_KEEPING: usize = 32;
/// Or it holds this, and the thread uses the common cache from then on.
const EXITED: usize = CALLS_BEFORE_KEEPING + 1;

const NO_KEY: u32 = u32::MAX;
/// Its destructor tells of a thread's exit.
static KEY: AtomicU32 = AtomicU32::new(NO_KEY);

pub(super) fn create_key() {
    let mut key = 0;
    // SAFETY: the call allocates nothing, and writes only `key`.
    if unsafe { libc::pthread_key_create(&mut key, Some(on_exit)) } == 0 {
        KEY.store(key, Relaxed);
    }
}

/// The cache that this thread keeps, or null.
#[inline(always)]
fn own() -> *mut Cache {
    match tls::THREAD.get() {
        0..=EXITED => ptr::null_mut(),
        address => address as *mut Cache,
    }
}

/// Lets the fast path use the thread's cache, if it has one and the modes allow.
pub(super) fn enable_fast_path(runtime: &Runtime) {
    let (heap, is_plain) = (
        &runtime.heap,
        runtime.server.is_none() && runtime.is_always_unlocked(),
    );
    if is_plain && heap.has_usual_checks && !heap.options.check_at_free && !fork::is_forking() {
        let has_no_partition = runtime.sites.is_none() && Scope::current().is_none();
        let word = match runtime.profiler {
            None => own() as usize,
            Some(_) => (own() as usize).wrapping_neg(),
        };
        tls::FREEING_CACHE.set(word);
        // A sweep must see each block that moves.
        tls::RESIZING_CACHE.set(runtime.sweeper.map_or(word, |_| 0));
        tls::ALLOCATING_CACHE.set(if has_no_partition { word } else { 0 });
    }
}

pub(super) fn disable_fast_path() {
    tls::ALLOCATING_CACHE.set(0);
    tls::FREEING_CACHE.set(0);
    tls::RESIZING_CACHE.set(0);
}

/// Runs `work` with a cache, and then reports the faults that it met.
///
/// # Safety
/// `work` does not re-enter the allocator.
#[inline(always)]
pub(super) unsafe fn with_cache<T>(
    runtime: &'static Runtime,
    work: impl FnOnce(&mut Cache) -> T,
) -> T {
    let _unlocked = runtime.unlock();
    let mut common = None;
    if own().is_null() || fork::is_forking() {
        prepare(runtime);
    }
    // SAFETY: only this thread uses its cache, and the reference ends before any report begins.
    let cache = match unsafe { own().as_mut() } {
        Some(cache) => cache,
        None => &mut ***common.insert(runtime.heap.common.lock()),
    };
    let outcome = work(cache);
    if cache.local.has_news || !cache.local.faults.is_empty() {
        let cache = ptr::from_mut(cache);
        // SAFETY: nothing else refers to the cache, which `common` keeps ours if it is not our own.
        unsafe { pass_on_news(runtime, cache, || drop(common.take())) };
    }
    outcome
}

/// Calls `let_go` once it has done with `cache`, which is the caller's until then.
#[inline(never)]
unsafe fn pass_on_news(runtime: &'static Runtime, cache: *mut Cache, let_go: impl FnOnce()) {
    // SAFETY: the caller's promise.
    let local = unsafe { &mut (*cache).local };
    local.has_news = false;
    status::note_live_bytes(runtime.heap.bytes_in_use());
    if !local.faults.is_empty() {
        let faults = mem::take(&mut local.faults);
        let_go();
        report(runtime, faults);
    }
}

#[cold]
#[inline(never)]
fn report(runtime: &'static Runtime, mut faults: Faults) {
    if faults.is_empty() {
        return;
    }
    faults.for_each(|fault| failure::handle(runtime, &fault));
    // Its room is used again, or a steady bug would leak. Every other call has emptied the list.
    // SAFETY: this thread is between two uses of its cache.
    match unsafe { own().as_mut() } {
        Some(cache) => cache.local.faults = faults,
        None => runtime.heap.common.lock().local.faults = faults,
    }
}

/// Renews a forked child, counts the call, and gives the thread its cache when that is due.
#[inline(never)]
fn prepare(runtime: &Runtime) {
    if fork::is_forking() && fork::notice_child(runtime) {
        // SAFETY: a call is only beginning, so nothing refers to the cache.
        if let Some(cache) = unsafe { own().as_mut() } {
            runtime.heap.redraw(cache);
        }
        enable_fast_path(runtime);
    }
    match tls::THREAD.get() {
        calls @ ..CALLS_BEFORE_KEEPING => {
            tls::THREAD.set(calls + 1);
            // So that a thread which ends before its turn takes no cache in its last frees.
            if calls == 0 {
                ask_to_hear_of_exit();
            }
        }
        CALLS_BEFORE_KEEPING => keep_a_cache(runtime),
        _ => {}
    }
}

/// May allocate.
fn ask_to_hear_of_exit() -> bool {
    let key = KEY.load(Relaxed);
    // SAFETY: the key is ours, and the value is never read through.
    key != NO_KEY && unsafe { libc::pthread_setspecific(key, ptr::dangling()) } == 0
}

#[cold]
fn keep_a_cache(runtime: &Runtime) {
    // First, because setting the key may allocate.
    tls::THREAD.set(EXITED);
    if ask_to_hear_of_exit() {
        // With no memory for a cache, the thread asks again later.
        let cache = runtime.heap.take_cache();
        tls::THREAD.set(cache.map_or(0, |cache| ptr::from_mut(cache) as usize));
        enable_fast_path(runtime);
    }
}

extern "C" fn on_exit(_: *mut c_void) {
    let Some(runtime) = start::started() else {
        return;
    };
    let _unlocked = runtime.unlock();
    if fork::is_forking() {
        prepare(runtime);
    }
    let cache = own();
    forget();
    // SAFETY: the thread is not in a call, and has just given its cache up.
    if let Some(cache) = unsafe { cache.as_mut() } {
        report(runtime, runtime.heap.retire_cache(cache));
        status::note_live_bytes(runtime.heap.bytes_in_use());
    }
    // libc keeps the stack for another thread, and a pointer left on it would hide a leak.
    if runtime.heap.options.leaks != Leaks::Off {
        stack::erase_below();
    }
}

/// Makes this thread use the common cache for every later call.
pub(super) fn forget() {
    disable_fast_path();
    tls::THREAD.set(EXITED);
}

/// Keeps threads that exit later from calling into a library that has been unloaded.
pub(super) fn delete_key() {
    let key = KEY.swap(NO_KEY, Relaxed);
    if key != NO_KEY {
        // SAFETY: the key is ours, and is deleted once.
        unsafe { libc::pthread_key_delete(key) };
    }
}
