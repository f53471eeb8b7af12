//! `fork` among threads.
//!
//! The forking thread holds every lock, and may still allocate, as other handlers may. A child
//! abandons the caches of the other threads.

use super::start::{self, STARTING};
use super::{log, thread};
use crate::heap::Heap;
use crate::sys::{Lock, tls};

/// Used only by the thread that is inside `fork`.
static CHILD_SEED: Lock<[u8; 32]> = Lock::new([0; 32]);

// glibc's recursive lock on its list of streams. `fork` takes it after the handlers have run, and
// its holder may be waiting for `malloc`, so we take it first.
#[cfg(feature = "serves-libc")]
unsafe extern "C" {
    fn _IO_list_lock();
    fn _IO_list_unlock();
    fn _IO_list_resetlock();
}

pub(super) fn register() {
    // SAFETY: the handlers are unregistered by libc if this library is unloaded.
    unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
}

#[inline(always)]
pub(super) fn is_forking() -> bool {
    tls::FORKING.get() != 0
}

/// Differs between parent and child. Unlike `getpid`, it makes no system call.
fn identity() -> usize {
    let mut clock = 0;
    // SAFETY: this thread exists, and the call writes only `clock`.
    unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
    ((clock as u32 as usize) << 1) | 1
}

extern "C" fn prepare() {
    let identity = identity();
    #[cfg(feature = "serves-libc")]
    // SAFETY: `in_parent` or `in_child` undoes it.
    unsafe {
        _IO_list_lock()
    };
    STARTING.raw().acquire();
    if let Some(heap) = start::started() {
        freeze(heap);
    }
    thread::disable_fast_path();
    tls::FORKING.set(identity);
}

/// Keeps other threads out of `heap` until the `fork` is over.
pub(super) fn freeze(heap: &Heap) {
    let _unlocked = heap.unlock();
    *CHILD_SEED.lock() = heap.draw_seed();
    heap.locks().for_each(|lock| _ = lock.acquire());
}

/// Reseeds a child whose other handlers allocate before ours has run.
#[cold]
pub(super) fn notice_child(heap: &Heap) {
    if tls::FORKING.get() != identity() {
        tls::FORKING.set(identity());
        reseed(heap);
    }
}

fn reseed(heap: &Heap) {
    let _unlocked = heap.unlock();
    let mut seed = CHILD_SEED.lock();
    heap.reseed(*seed, thread::own());
    *seed = heap.draw_seed();
    // SAFETY: a child has one thread.
    unsafe { heap.start_server() };
}

fn thaw() {
    tls::FORKING.set(0);
    if let Some(heap) = start::started() {
        let _unlocked = heap.unlock();
        *CHILD_SEED.lock() = [0; 32];
        // SAFETY: the heap was frozen by this thread, in `prepare` or as it started.
        heap.locks().for_each(|lock| unsafe { lock.release() });
        thread::enable_fast_path(heap);
    }
    // SAFETY: `prepare` acquired it on this thread.
    unsafe { STARTING.raw().release() };
}

extern "C" fn in_parent() {
    thaw();
    #[cfg(feature = "serves-libc")]
    // SAFETY: `prepare` acquired it on this thread.
    unsafe {
        _IO_list_unlock()
    };
}

extern "C" fn in_child() {
    start::started().into_iter().for_each(reseed);
    log::start_afresh();
    thaw();
    #[cfg(feature = "serves-libc")]
    // SAFETY: a child has no other thread. glibc has reset the lock only if the parent had some.
    unsafe {
        _IO_list_resetlock()
    };
}
