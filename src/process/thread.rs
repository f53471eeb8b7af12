//! Which cache a thread uses.
//!
//! A thread borrows an idle cache for each of its first calls, and only then keeps one. So a thread
//! that first calls after its destructors have run, as glibc's do, takes nothing to its grave.

use core::ffi::c_void;
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::partition::Scope;
use super::{failure, fork, start};
use crate::cache::Cache;
use crate::diagnose::Fault;
use crate::heap::Heap;
use crate::sys::tls;

/// `tls::THREAD` counts calls up to this, and then holds the address of the thread's cache.
const CALLS_BEFORE_KEEPING: usize = 32;
/// Or it holds this, and the thread borrows from then on.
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

/// The heap and this thread's cache, for one call.
pub(super) struct Own {
    pub heap: &'static Heap,
    /// Not a reference, through which the compiler might read before a key is unlocked, or after
    /// a slower path has made its own.
    cache: NonNull<Cache>,
}

impl Own {
    #[inline(always)]
    pub fn open(mut self) -> (&'static Heap, &'static mut Cache) {
        // SAFETY: only this thread uses the cache, and one call at a time.
        (self.heap, unsafe { self.cache.as_mut() })
    }
}

/// Answers if the fast path may be tried and `wipe` is the heap's setting.
#[inline(always)]
pub(super) fn fast(wipe: bool) -> Option<Own> {
    heap_and_cache(match wipe {
        true => tls::FAST_CACHE.get(),
        false => tls::UNWIPED_CACHE.get(),
    })
}

/// Answers if the routine path may be tried.
#[inline(always)]
pub(super) fn routine() -> Option<Own> {
    heap_and_cache(tls::ROUTINE_CACHE.get())
}

#[inline(always)]
fn heap_and_cache(word: usize) -> Option<Own> {
    let cache = NonNull::new(word as *mut Cache)?;
    // SAFETY: the word is zero, or this thread's own cache, which only a started heap gives out.
    let heap = unsafe { start::started().unwrap_unchecked() };
    Some(Own { heap, cache })
}

/// The cache that this thread keeps.
#[inline(always)]
pub(super) fn own() -> Option<&'static mut Cache> {
    let word = tls::THREAD.get();
    // SAFETY: a word above the counts is a cache that only this thread uses.
    (word > EXITED).then(|| unsafe { &mut *(word as *mut Cache) })
}

/// Lets the fast path use the thread's cache, if it has one and the heap allows.
pub(super) fn enable_fast_path(heap: &Heap) {
    let needs_general_path = fork::is_forking() || Scope::current().is_some();
    let cache = own().filter(|_| heap.has_routine_path() && !needs_general_path);
    let cache = cache.map_or(0, |cache| ptr::from_mut(cache) as usize);
    match heap.options.wipe {
        _ if !heap.has_fast_path() => {}
        true => tls::FAST_CACHE.set(cache),
        false => tls::UNWIPED_CACHE.set(cache),
    }
    tls::ROUTINE_CACHE.set(cache);
}

pub(super) fn disable_fast_path() {
    tls::FAST_CACHE.set(0);
    tls::UNWIPED_CACHE.set(0);
    tls::ROUTINE_CACHE.set(0);
}

/// Runs `work` with a cache, and then reports any fault that it met.
#[inline(always)]
pub(super) fn with_cache<T>(heap: &'static Heap, work: impl FnOnce(&mut Cache) -> T) -> T {
    let _unlocked = heap.unlock();
    if fork::is_forking() {
        fork::notice_child(heap);
    }
    let Some(cache) = own() else {
        return with_borrowed_cache(heap, work);
    };
    let result = work(cache);
    report_any_fault(heap, cache);
    result
}

#[inline(always)]
pub(super) fn report_any_fault(heap: &'static Heap, cache: &mut Cache) {
    if cache.local.has_fault() {
        report(heap, cache.local.take_fault());
    }
}

#[inline(never)]
fn with_borrowed_cache<T>(heap: &'static Heap, work: impl FnOnce(&mut Cache) -> T) -> T {
    let Some(cache) = heap.take_cache() else {
        return with_temporary_cache(heap, work);
    };
    let result = work(cache);
    let fault = cache.local.take_fault();
    match tls::THREAD.get() {
        CALLS_BEFORE_KEEPING => keep(heap, cache),
        calls => {
            tls::THREAD.set(calls + usize::from(calls < CALLS_BEFORE_KEEPING));
            heap.put_cache(cache);
        }
    }
    report(heap, fault);
    result
}

/// With no memory left for a cache, a thread must still be able to free.
#[cold]
#[inline(never)]
fn with_temporary_cache<T>(heap: &'static Heap, work: impl FnOnce(&mut Cache) -> T) -> T {
    let mut cache = heap.new_cache();
    let result = work(&mut cache);
    report(heap, cache.local.take_fault());
    result
}

#[cold]
fn report(heap: &'static Heap, fault: Option<Fault>) {
    if let Some(fault) = fault {
        failure::handle(heap, &fault);
    }
}

#[cold]
fn keep(heap: &Heap, cache: &'static mut Cache) {
    let cache = ptr::from_mut(cache);
    // First, because setting the key may allocate.
    tls::THREAD.set(cache as usize);
    enable_fast_path(heap);
    let key = KEY.load(Relaxed);
    // SAFETY: the key is ours, and the value is never read through.
    if key == NO_KEY || unsafe { libc::pthread_setspecific(key, cache.cast()) } != 0 {
        on_exit(cache.cast());
    }
}

extern "C" fn on_exit(_: *mut c_void) {
    let (Some(heap), Some(cache)) = (start::started(), own()) else {
        return;
    };
    let _unlocked = heap.unlock();
    forget();
    heap.retire_cache(cache);
    let fault = cache.local.take_fault();
    heap.put_cache(cache);
    report(heap, fault);
}

/// Makes this thread borrow a cache for every later call.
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
