//! `report_segv`: reports a `SIGSEGV` that is a heap fault.
//!
//! Every signal then goes where it would have gone without us. The handler is installed at start-up,
//! and `libguarder.so` puts it in front again whenever the program installs one. A handler that was
//! installed behind libc's back may pass signals to the one that it replaced, which is ours. To
//! avoid a circle, there is an entry point for each action that we have displaced.

use core::ffi::{c_int, c_void};
use core::mem;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicUsize};

use libc::{SA_ONSTACK, SA_RESETHAND, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGBUS, SIGSEGV};

use super::failure::{self, Turn};
use super::runtime::Runtime;
use super::{mismatch, start};
use crate::diagnose::{Access, Trace, stray};
use crate::heap::{Heap, Owner};
use crate::settings::{OnError, Options};
use crate::sys::pages::{self, Span};
use crate::sys::sandbox;
use crate::sys::signal::{self, Action, Handler};
use crate::sys::tags::untagged;
use crate::sys::unwind::Frame;

const SEGV_MAPERR: c_int = 1;

const ENTRIES: [Handler; 6] = [
    entry::<0>, entry::<1>, entry::<2>, entry::<3>, entry::<4>, entry::<5>,
];
/// For each entry point, zero or the handler that it displaced, with the marks below.
static DISPLACED: [AtomicUsize; ENTRIES.len()] = [const { AtomicUsize::new(0) }; _];
const TAKEN: usize = 1 << 63;
const ONLY_ONCE: usize = 1 << 62;
const WITH_INFO: usize = 1 << 61;
const HANDLER: usize = WITH_INFO - 1;
/// The flags in which our action may differ from the one that it displaced.
const MARKS: [(c_int, usize); 2] = [(SA_RESETHAND, ONLY_ONCE), (SA_SIGINFO, WITH_INFO)];

/// The address of the last fault that was passed on. It may come back through another entry point.
static PASSED_ON: AtomicUsize = AtomicUsize::new(0);

/// Puts our handler in front, unless it is off, it is there, or the entry points have run out.
pub(super) fn arm(options: &Options) {
    let theirs = (options.report_segv == Some(true)).then(|| Action::of(SIGSEGV));
    let Some(theirs) = theirs.flatten().filter(|it| entry_at(it.handler).is_none()) else {
        return;
    };
    let marks = MARKS.iter().filter(|(flag, _)| theirs.has(*flag));
    let displaced = marks.fold(theirs.handler | TAKEN, |all, (_, mark)| all | mark);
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

/// The program has just set the action for `SIGSEGV`.
pub fn note_new_handler() {
    start::started().inspect(|runtime| arm(&runtime.heap.options));
}

/// Rust's runtime makes its first allocations as it installs a handler, which would displace ours.
#[inline]
pub(super) fn outlast_rusts_start() {
    static CALLS_LEFT: AtomicU8 = AtomicU8::new(8);
    let count_down = |left: u8| left.checked_sub(1);
    if CALLS_LEFT
        .fetch_update(Relaxed, Relaxed, count_down)
        .is_ok()
    {
        note_new_handler();
    }
}

/// The handler and the flags that an action for `SIGSEGV` would have without us.
pub fn without_our_handler(handler: usize, flags: c_int) -> (usize, c_int) {
    let Some(displaced) = entry_at(handler).map(|index| DISPLACED[index].load(Relaxed)) else {
        return (handler, flags);
    };
    let restore = |flags, (flag, mark): (c_int, usize)| match displaced & mark {
        0 => flags & !flag,
        _ => flags | flag,
    };
    match displaced & HANDLER {
        handler @ (SIG_DFL | SIG_IGN) => (handler, 0),
        handler => (handler, MARKS.into_iter().fold(flags, restore)),
    }
}

/// Steps aside, since this code is about to be unloaded.
pub(super) fn disarm() {
    if DISPLACED[0].load(Relaxed) != 0
        && let Some(mut action) = Action::of(SIGSEGV)
        && let Some(index) = entry_at(action.handler)
    {
        action.handler = DISPLACED[index].load(Relaxed) & HANDLER;
        action.install();
    }
}

fn entry_at(handler: usize) -> Option<usize> {
    ENTRIES.iter().position(|&entry| entry as usize == handler)
}

/// An access that the kernel stopped.
#[derive(Clone, Copy)]
struct Trap<'a> {
    address: usize,
    is_unmapped: bool,
    context: &'a libc::ucontext_t,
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
    // Where the program is shown our handler, it may put it back with `signal`. That voids the
    // arguments.
    let action = sandbox::unless_entered(|| Action::of(SIGSEGV));
    let mend = |it: Action| Some(it.redirected(ENTRIES[entry_at(it.handler)?]).install());
    let is_void = (action.filter(|it| !it.has(SA_SIGINFO)).and_then(mend)).is_some();
    if let Some(runtime) = start::started().filter(|_| !is_void)
        // SAFETY: as below.
        && unsafe { mismatch::handle(runtime, info, context.cast()) }.is_some()
    {
        return;
    }
    // SAFETY: the kernel passed both, perhaps by way of another handler, which may pass null.
    let trap = unsafe {
        let info = if is_void { None } else { info.as_ref() };
        let from_kernel = info.filter(|info| info.si_code > 0);
        from_kernel.and_then(|info| {
            Some(Trap {
                address: untagged(info.si_addr() as usize),
                is_unmapped: info.si_code == SEGV_MAPERR,
                context: context.cast::<libc::ucontext_t>().as_ref()?,
            })
        })
    };
    if let (Some(runtime), Some(trap)) = (start::started(), trap)
        && report_and_tolerate(runtime, trap)
    {
        return;
    }

    // SAFETY: the program installed this as a handler. One that takes fewer arguments ignores ours.
    let call =
        |handler| unsafe { mem::transmute::<usize, Handler>(handler)(SIGSEGV, info, context) };
    match (displaced & HANDLER, trap) {
        (SIG_IGN, None) => {}
        (SIG_DFL, None) => {
            Action::default().install();
            signal::raise();
        }
        (SIG_DFL | SIG_IGN, Some(trap)) => {
            // The instruction runs again, and ends the process.
            Action::default().install();
            stack_overflow_handler(trap).map(call);
        }
        (handler, _) => {
            if displaced & ONLY_ONCE != 0 {
                Action::default().install();
            }
            call(handler);
        }
    }
}

/// True if the access is a heap fault, and the program can carry on.
fn report_and_tolerate(runtime: &Runtime, trap: Trap) -> bool {
    let (_unlocked, heap, address) = (runtime.unlock(), &runtime.heap, trap.address);
    if PASSED_ON.load(Relaxed) == address || !stray::is_near(heap, address) {
        return false;
    }
    let mut tolerated = false;
    signal::with_room(|| {
        let Some(mut fault) = stray::explain(heap, address, trap.is_unmapped) else {
            return;
        };
        fault.access = signal::was_write(trap.context).map(|was_write| match was_write {
            true => Access::Write,
            false => Access::Read,
        });
        let (turn, frame) = (Turn::take(), Frame::interrupted(trap.context));
        failure::report(runtime, &fault, &|| Trace::of(frame.walk()), &turn);
        // No page of the heap can be made fit to jump to.
        tolerated = heap.options.on_error == OnError::Log
            && address != frame.pc
            // SAFETY: it has just been reported.
            && unsafe { open_page(heap, address) };
        if !tolerated {
            PASSED_ON.store(address, Relaxed);
            turn.keep_to_the_end();
        }
    });
    tolerated
}

/// Puts memory behind an address that was trapped, and that no block will use.
///
/// # Safety
/// The trap has been explained as a fault in the heap.
unsafe fn open_page(heap: &Heap, address: usize) -> bool {
    let page = Span::between(address, address + 1).outer_pages(heap.page);
    match heap.owner(address) {
        // SAFETY: the caller's promise.
        Owner::Large(_) => unsafe { heap.tolerate_trap(address) }.is_some(),
        Owner::Slot(slot) if heap.is_in_region(address) => {
            // SAFETY: a bag's guards never move, and the heap neither reads them nor hands them out.
            slot.bag().has_guard_in(page, heap.page) && unsafe { pages::restore(page) }.is_ok()
        }
        // The heap takes this mapping for the program's. Another thread may just have made it.
        _ => pages::map_at(page, pages::Access::ReadWrite).is_ok() && pages::is_readable(address),
    }
}

/// If Rust's runtime is shown our handler, it leaves `SIGSEGV` alone, but still takes `SIGBUS`.
fn stack_overflow_handler(trap: Trap) -> Option<usize> {
    let is_near_the_stack = trap.address.abs_diff(Frame::interrupted(trap.context).sp) < 64 << 10;
    let action = Action::of(SIGBUS).filter(|_| is_near_the_stack)?;
    let is_like_rusts = action.has(SA_ONSTACK) && action.has(SA_SIGINFO);
    (is_like_rusts && !matches!(action.handler, SIG_DFL | SIG_IGN)).then_some(action.handler)
}
