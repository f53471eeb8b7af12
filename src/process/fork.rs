//! `fork` among threads, and from signal handlers.
//!
//! The forking thread holds every lock, and may still allocate, as other handlers may. A child
//! abandons the caches of the other threads.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use super::runtime::Runtime;
use super::start::{self, STARTING};
use super::{log, thread};
use crate::diagnose;
use crate::sys::{self, Lock, loan, streams, tls};

/// Used only by the thread that is inside `fork`.
static CHILD_SEED: Lock<[u8; 32]> = Lock::new([0; 32]);
/// Tells apart children for which the parent could draw no seed.
static FORKS: AtomicUsize = AtomicUsize::new(0);

// What a child leaves to its next call, in `tls::RENEWAL`. A signal handler may have forked in the
// middle of a call, which goes on in the child and must find what it was using unchanged.

/// The thread's own cache.
const OWN_CACHE: usize = 1;
/// The shared state too, since the interrupted call holds a lock.
const EVERYTHING: usize = 2;
/// Nothing can be done: the child was copied while another thread was changing the heap.
const IMPOSSIBLE: usize = 4;

pub(super) fn register() {
    // SAFETY: the handlers are unregistered by libc if this library is unloaded.
    unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
}

/// While this holds, every call must pass through [`notice_child`].
#[inline(always)]
pub(super) fn is_forking() -> bool {
    tls::FORKING.get() | tls::RENEWAL.get() != 0
}

/// Differs between parent and child. Unlike `getpid`, it makes no system call.
fn identity() -> usize {
    let mut clock = 0;
    // SAFETY: this thread exists, and the call writes only `clock`.
    unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
    ((clock as u32 as usize) << 1) | 1
}

extern "C" fn prepare() {
    FORKS.fetch_add(1, Relaxed);
    // A signal has interrupted the holder of a lock, so take none. If there are other threads, the
    // child of a signal handler may not allocate anyway.
    if sys::is_locking() {
        return tls::UNLOCKED_FORKS.set(tls::UNLOCKED_FORKS.get() + 1);
    }
    let identity = identity();
    streams::lock();
    STARTING.raw().acquire();
    if let Some(runtime) = start::started() {
        freeze(runtime);
    }
    thread::disable_fast_path();
    tls::FORKING.set(identity);
    loan::offer();
}

/// Whether the `fork` that now ends took no lock.
fn end_unlocked_fork() -> bool {
    let count = tls::UNLOCKED_FORKS.get();
    tls::UNLOCKED_FORKS.set(count.saturating_sub(1));
    count > 0
}

/// Keeps other threads out of `heap` until the `fork` is over.
pub(super) fn freeze(runtime: &Runtime) {
    let _unlocked = runtime.unlock();
    *CHILD_SEED.lock() = runtime.heap.draw_seed();
    runtime.locks().for_each(|lock| lock.acquire());
}

fn thaw() {
    let runtime = start::started();
    let _unlocked = runtime.map(Runtime::unlock);
    *CHILD_SEED.lock() = [0; 32];
    tls::FORKING.set(0);
    let locks = runtime.into_iter().flat_map(Runtime::locks);
    // SAFETY: this thread froze them, in `prepare` or as the heap started, and no loan is out.
    loan::withdraw(|| (locks.chain([STARTING.raw()])).for_each(|lock| unsafe { lock.release() }));
    runtime.into_iter().for_each(thread::enable_fast_path);
}

extern "C" fn in_parent() {
    if !end_unlocked_fork() {
        thaw();
        // SAFETY: `prepare` locked them on this thread.
        unsafe { streams::unlock() };
    }
}

extern "C" fn in_child() {
    if end_unlocked_fork() {
        if let Some(runtime) = start::started() {
            // SAFETY: a child has one thread. The interrupted call must not speak to the parent's.
            unsafe { runtime.start_server() };
            put_off(EVERYTHING);
        }
        return;
    }
    if loan::is_out() {
        tls::FORKING.set(0);
        put_off(IMPOSSIBLE);
    } else {
        if let Some(runtime) = start::started() {
            renew_from_parents_seed(runtime);
            put_off(OWN_CACHE);
        }
        thaw();
    }
    // SAFETY: a child has no other thread.
    unsafe { streams::reset() };
}

fn put_off(renewal: usize) {
    tls::RENEWAL.set(tls::RENEWAL.get() | renewal);
    thread::disable_fast_path();
}

/// Renews a child at the start of a call: in another handler that runs before ours, or at its
/// first call after the `fork`. True if the caller is to renew the thread's own cache.
#[cold]
pub(super) fn notice_child(runtime: &Runtime) -> bool {
    let (forking, renewal) = (tls::FORKING.get(), tls::RENEWAL.get());
    let is_early = forking != 0 && forking != identity();
    if renewal & IMPOSSIBLE != 0 || (is_early && loan::is_out()) {
        diagnose::stop(format_args!(
            "this child of a stalled fork was copied while the heap was in use"
        ));
    }
    if is_early {
        tls::FORKING.set(identity());
        renew_from_parents_seed(runtime);
    } else if renewal & EVERYTHING != 0 {
        let mut seed = runtime.heap.draw_seed();
        let number = FORKS.load(Relaxed).to_ne_bytes();
        (seed.iter_mut().zip(number)).for_each(|(byte, number)| *byte ^= number);
        renew_shared(runtime, seed);
    } else if renewal == 0 {
        return false;
    }
    tls::RENEWAL.set(0);
    true
}

/// A child may be renewed twice, and must not start from the same seed again.
fn renew_from_parents_seed(runtime: &Runtime) {
    let _unlocked = runtime.unlock();
    let mut seed = CHILD_SEED.lock();
    renew_shared(runtime, *seed);
    // SAFETY: a child has one thread.
    unsafe { runtime.start_server() };
    *seed = runtime.heap.draw_seed();
}

fn renew_shared(runtime: &Runtime, seed: [u8; 32]) {
    runtime.heap.reseed(seed);
    runtime.sweeper.inspect(|sweeper| sweeper.start_afresh());
    (runtime.profiler.as_ref()).inspect(|it| it.reseed(runtime.heap.draw_seed()));
    log::start_afresh();
}
