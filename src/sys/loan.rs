//! Lends the locks that a `fork` has frozen, all together, to one thread at a time.
//!
//! The forking thread borrows them when another handler allocates. Other threads borrow them only
//! if the `fork` has stalled: after our handler libc takes locks of its own, and `popen` and
//! `pthread_atfork` allocate under those. Nobody can take libc's locks first, or see who holds them.

use super::atomic::AtomicU32;
use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::{futex, pages, tls};

/// Set from when every lock is frozen until they are about to be released.
const OFFERED: u32 = 1;
const OUT: u32 = 2;
/// The other bits count loans and forks, so that a thread can tell that nothing has happened.
const EVENT: u32 = 4;
pub(super) static STATE: AtomicU32 = AtomicU32::new(0);

const NAPS_OF_A_STALL: u32 = 10;

/// The forking thread has frozen every lock.
pub(crate) fn offer() {
    announce(OFFERED);
}

/// In a child: whether it was copied in the middle of another thread's loan.
pub(crate) fn is_out() -> bool {
    STATE.load(Relaxed) & OUT != 0
}

/// Ends the offer once no loan is out, runs `release_locks`, and wakes whoever waited for them.
pub(crate) fn withdraw(release_locks: impl FnOnce()) {
    loop {
        let state = STATE.load(Relaxed);
        if state & OUT != 0 {
            futex::wait(&STATE, state);
        } else if change(state, state & !OFFERED) {
            break;
        }
    }
    release_locks();
    announce(EVENT);
}

/// Waits while a lock `is_frozen`, and returns false; or returns true with the loan.
pub(super) fn take(is_frozen: impl Fn() -> bool) -> bool {
    let taken = tls::BORROWED.get() != 0 || wait_for_a_turn(is_frozen);
    tls::BORROWED.set(tls::BORROWED.get() + usize::from(taken));
    taken
}

fn wait_for_a_turn(is_frozen: impl Fn() -> bool) -> bool {
    // Whoever has sat through another thread's loan comes first.
    let mut naps = NAPS_OF_A_STALL + 2;
    loop {
        let state = STATE.load(Acquire);
        if !is_frozen() {
            return false;
        } else if state & (OFFERED | OUT) != OFFERED {
            futex::wait(&STATE, state);
        } else if (tls::FORKING.get() != 0 || stalls(state, naps)) && change(state, state | OUT) {
            return true;
        }
        if state & OUT != 0 {
            naps = NAPS_OF_A_STALL;
        }
    }
}

fn stalls(state: u32, naps: u32) -> bool {
    let stays = futex::stays(&STATE, state, naps);
    if stays {
        // Copying a big process takes long too, but keeps every `mmap` waiting until it is over.
        pages::would_grant(1);
    }
    stays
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
        announce(EVENT - OUT);
    }
}

fn announce(difference: u32) {
    STATE.fetch_add(difference, Release);
    futex::wake_all(&STATE);
}

fn change(from: u32, to: u32) -> bool {
    STATE.compare_exchange(from, to, Acquire, Relaxed).is_ok()
}
