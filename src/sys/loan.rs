//! Lends the locks that a `fork` has frozen, all together, to one thread at a time.
//!
//! The forking thread borrows them when another handler allocates. Other threads borrow them only
//! if the `fork` has stalled: after our handler libc takes locks of its own, and `popen` and
//! `pthread_atfork` allocate under those. Nobody can take libc's locks first, or see who holds them.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::time::Duration;

use super::{futex, syscall, tls};

/// Set from when every lock is frozen until they are about to be released.
const OFFERED: u32 = 1;
const OUT: u32 = 2;
/// The other bits count loans and forks, so that a thread can tell that nothing has happened.
const EVENT: u32 = 4;
static STATE: AtomicU32 = AtomicU32::new(0);

/// A stall is many short sleeps, so that a pause of the whole process counts for only one.
const NAP: Duration = Duration::from_millis(10);
const NAPS_OF_A_STALL: u32 = 10;

/// The forking thread has frozen every lock.
pub(crate) fn offer() {
    STATE.fetch_or(OFFERED, Release);
}

/// In a child: whether it was copied in the middle of another thread's loan.
pub(crate) fn is_out() -> bool {
    STATE.load(Relaxed) & OUT != 0
}

/// Ends the offer once no loan is out, runs `release_locks`, and wakes whoever waited for them.
pub(crate) fn withdraw(release_locks: impl FnOnce()) {
    change_once_returned(|state| state & !OFFERED);
    release_locks();
    STATE.fetch_add(EVENT, Release);
    futex::wake_all(&STATE);
}

pub(super) fn take_for_fork() {
    if tls::BORROWED.get() == 0 {
        change_once_returned(|state| state | OUT);
    }
    tls::BORROWED.set(tls::BORROWED.get() + 1);
}

/// Waits while a lock `is_frozen`, and returns false; or returns true with the loan.
pub(super) fn take_if_stalled(is_frozen: impl Fn() -> bool) -> bool {
    let taken = tls::BORROWED.get() != 0 || wait_for_a_stall(is_frozen);
    tls::BORROWED.set(tls::BORROWED.get() + usize::from(taken));
    taken
}

fn wait_for_a_stall(is_frozen: impl Fn() -> bool) -> bool {
    // Whoever has sat through another thread's loan comes first.
    let mut naps = NAPS_OF_A_STALL + 2;
    loop {
        let state = STATE.load(Acquire);
        if !is_frozen() {
            return false;
        }
        let mut slept = 0;
        while slept < naps && STATE.load(Relaxed) == state {
            slept += u32::from(futex::times_out(&STATE, state, NAP));
        }
        if slept == naps && state & (OFFERED | OUT) == OFFERED {
            wait_for_the_kernel();
            if change(state, state | OUT) {
                return true;
            }
        }
        if state & OUT != 0 {
            naps = NAPS_OF_A_STALL;
        }
    }
}

/// Waits while a lock `is_frozen`, for a thread that wants to fork next.
pub(super) fn wait_out(is_frozen: impl Fn() -> bool) {
    let state = STATE.load(Acquire);
    if is_frozen() {
        futex::wait(&STATE, state);
    }
}

#[cold]
pub(super) fn give_back() {
    tls::BORROWED.set(tls::BORROWED.get() - 1);
    if tls::BORROWED.get() == 0 {
        STATE.fetch_add(EVENT - OUT, Release);
        futex::wake_all(&STATE);
    }
}

fn change(from: u32, to: u32) -> bool {
    STATE.compare_exchange(from, to, Acquire, Relaxed).is_ok()
}

fn change_once_returned(changed: impl Fn(u32) -> u32) {
    loop {
        let state = STATE.load(Relaxed);
        if state & OUT != 0 {
            futex::wait(&STATE, state);
        } else if change(state, changed(state)) {
            return;
        }
    }
}

/// Copying a big process takes long too, but keeps every `mmap` waiting until it is over.
fn wait_for_the_kernel() {
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as usize;
    // SAFETY: maps a page where there is none, and unmaps that page.
    unsafe {
        if let Ok(page) = syscall(libc::SYS_mmap, [0, 1, 0, flags, usize::MAX, 0]) {
            _ = syscall(libc::SYS_munmap, [page, 1]);
        }
    }
}
