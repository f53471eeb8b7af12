//! Reports a `SIGSEGV` that is a heap fault. Only sampling installs this handler.
//!
//! Every signal then goes where it would have gone without us. A program may install its own
//! handler at any time, so each sample puts ours in front again. That handler may in turn pass
//! signals to the one that it replaced, which is ours. To avoid a circle, there is an entry point
//! for each action that we have displaced.

use core::ffi::{c_int, c_void};
use core::mem;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use libc::{SA_ONSTACK, SA_RESETHAND, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGBUS, SIGSEGV};

use super::failure::{self, Turn};
use super::runtime::Runtime;
use super::start;
use crate::diagnose::{Access, Fault, Trace};
use crate::settings::OnError;
use crate::sys::signal::{self, Action, Handler};
use crate::sys::unwind::Frame;

const ENTRIES: [Handler; 6] = [
    entry::<0>, entry::<1>, entry::<2>, entry::<3>, entry::<4>, entry::<5>,
];
/// For each entry point, zero or the handler that it displaced, with the two flags below.
static DISPLACED: [AtomicUsize; ENTRIES.len()] = [const { AtomicUsize::new(0) }; _];
const TAKEN: usize = 1 << 63;
const ONLY_ONCE: usize = 1 << 62;

/// The address of the last fault that was passed on. It may come back through another entry point.
static PASSED_ON: AtomicUsize = AtomicUsize::new(0);

/// Puts our handler in front, unless it is there or the entry points have run out.
pub(super) fn arm() {
    let Some(theirs) = Action::of(SIGSEGV).filter(|action| entry_of(action).is_none()) else {
        return;
    };
    let displaced = theirs.handler
        | TAKEN
        | if theirs.has(SA_RESETHAND) {
            ONLY_ONCE
        } else {
            0
        };
    let fits = |place: &AtomicUsize| {
        let taken = place.compare_exchange(0, displaced, Relaxed, Relaxed);
        taken.is_ok() || taken == Err(displaced)
    };
    if let Some(index) = DISPLACED.iter().position(fits)
        && let Some(replaced) = theirs.redirected(ENTRIES[index]).install()
        && replaced != theirs
    {
        // Another thread installed that meanwhile.
        replaced.install();
    }
}

/// Steps aside, since this code may be about to be unloaded.
pub(super) fn disarm() {
    if let Some(mut action) = Action::of(SIGSEGV)
        && let Some(index) = entry_of(&action)
    {
        action.handler = DISPLACED[index].load(Relaxed) & !(TAKEN | ONLY_ONCE);
        action.install();
    }
}

fn entry_of(action: &Action) -> Option<usize> {
    (ENTRIES.iter()).position(|&entry| entry as usize == action.handler)
}

extern "C" fn entry<const INDEX: usize>(
    _: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    handle(DISPLACED[INDEX].load(Relaxed), info, context);
}

#[inline(never)]
fn handle(displaced: usize, info: *mut libc::siginfo_t, context: *mut c_void) {
    // If the program put us back with `signal`, the arguments are void.
    let without_arguments = Action::of(SIGSEGV).filter(|action| !action.has(SA_SIGINFO));
    let mend = |action: Action| Some(action.redirected(ENTRIES[entry_of(&action)?]).install());
    let is_void = without_arguments.and_then(mend).is_some();
    // SAFETY: the kernel passed both, perhaps by way of another handler, which may pass null.
    let trap = unsafe {
        let info = if is_void { None } else { info.as_ref() };
        let from_kernel = info.filter(|info| info.si_code > 0);
        let address = from_kernel.map(|info| info.si_addr() as usize);
        address.and_then(|address| Some((address, context.cast::<libc::ucontext_t>().as_ref()?)))
    };
    if let (Some(runtime), Some((address, context))) = (start::started(), trap)
        && let Some(fault) = explain(runtime, address)
        && report_and_tolerate(runtime, fault, context)
    {
        return;
    }

    // SAFETY: the program installed this as a handler. One that takes fewer arguments ignores ours.
    let call =
        |handler| unsafe { mem::transmute::<usize, Handler>(handler)(SIGSEGV, info, context) };
    match (displaced & !(TAKEN | ONLY_ONCE), trap) {
        (SIG_IGN, None) => {}
        (SIG_DFL, None) => {
            Action::default().install();
            signal::raise();
        }
        (SIG_DFL | SIG_IGN, Some((address, context))) => {
            // The instruction runs again, and ends the process.
            Action::default().install();
            stack_overflow_handler(address, context).map(call);
        }
        (handler, _) => {
            if displaced & ONLY_ONCE != 0 {
                Action::default().install();
            }
            call(handler);
        }
    }
}

fn explain(runtime: &Runtime, address: usize) -> Option<Fault> {
    let _unlocked = runtime.unlock();
    runtime.heap.explain_trap(address)
}

/// True if the program can carry on.
fn report_and_tolerate(runtime: &Runtime, mut fault: Fault, context: &libc::ucontext_t) -> bool {
    let address = fault.address;
    if PASSED_ON.load(Relaxed) == address {
        return false;
    }
    fault.access = signal::was_write(context).map(|was_write| match was_write {
        true => Access::Write,
        false => Access::Read,
    });
    let mut tolerated = false;
    signal::with_room(|| {
        let (_unlocked, turn) = (runtime.unlock(), Turn::take());
        let frame = Frame::interrupted(context);
        failure::report(runtime, &fault, &|| Trace::of(frame.walk()), &turn);
        // No page of the heap can be made fit to jump to.
        tolerated = runtime.heap.options.on_error == OnError::Log
            && address != frame.pc
            && runtime.heap.tolerate_trap(address).is_some();
        if !tolerated {
            PASSED_ON.store(address, Relaxed);
            turn.keep_to_the_end();
        }
    });
    tolerated
}

/// Rust's runtime leaves `SIGSEGV` alone if it finds a handler there, but still takes `SIGBUS`.
fn stack_overflow_handler(address: usize, context: &libc::ucontext_t) -> Option<usize> {
    let is_near_the_stack = address.abs_diff(Frame::interrupted(context).sp) < 64 << 10;
    let action = Action::of(SIGBUS).filter(|_| is_near_the_stack)?;
    let is_like_rusts = action.has(SA_ONSTACK) && action.has(SA_SIGINFO);
    (is_like_rusts && !matches!(action.handler, SIG_DFL | SIG_IGN)).then_some(action.handler)
}
