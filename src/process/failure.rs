//! What follows a fault: its report, the program's hook, and the end.

use core::mem;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::runtime::Runtime;
use crate::diagnose::{Entry, Fault, FaultKind, Report, Trace, log, status};
use crate::modes::sample;
use crate::settings::{LogFormat, OnError};
use crate::sys::{self, sandbox, task};

/// Called with no lock held. Returns only under `on_error=log`.
#[cold]
#[inline(never)]
pub(super) fn handle(runtime: &'static Runtime, fault: &Fault) {
    let is_fatal = runtime.heap.options.on_error == OnError::Abort;
    let turn = Turn::take();
    report(runtime, fault, &Trace::capture, &turn);
    if is_fatal {
        turn.keep_to_the_end();
        sys::abort();
    }
}

/// Prints the report, unless too many have been, and calls the hook.
#[inline(never)]
pub(super) fn report(runtime: &Runtime, fault: &Fault, trace: &dyn Fn() -> Trace, turn: &Turn) {
    let _unlocked = runtime.unlock();
    let journal = runtime.journal;
    journal.faults.fetch_add(1, Relaxed);
    status::note_fault(fault.kind);
    let is_fatal = runtime.heap.options.on_error == OnError::Abort;
    // What follows may make calls that a sandbox punishes, unless it is one that we know of.
    let has_headline = runtime.heap.options.log_format == LogFormat::Text && !sandbox::is_entered();
    let announce = || {
        own_up_to_withheld(runtime);
        has_headline.then(|| log::write(Entry::Headline(fault)));
    };
    if is_fatal {
        announce();
    }

    let history = fault
        .block
        .and_then(|block| sample::history(&runtime.heap, block.start));
    let was_freed = matches!(
        fault.kind,
        FaultKind::DoubleFree | FaultKind::WriteAfterFree | FaultKind::UseAfterFree
    );
    let report = Report {
        fault: fault.clone(),
        detected: trace(),
        allocated: history.and_then(|history| history.allocated.get()),
        freed: history.and_then(|history| history.freed.get().filter(|_| was_freed)),
        time: task::now(),
    };
    if is_fatal || journal.admits(&report, task::seconds()) {
        if !is_fatal {
            announce();
        }
        let entry = if has_headline {
            Entry::Details
        } else {
            Entry::Report
        };
        if !log::write(entry(&report)) {
            status::note_lost_report();
        }
    }

    // SAFETY: the pointer is null, or the function that `set_hook` stored. Every thread has an
    // `errno`, which `free` must not change.
    unsafe {
        let hook = mem::transmute::<*mut (), Option<fn(&Report)>>(journal.hook.load(Acquire));
        if let Some(hook) = hook.filter(|_| !turn.is_nested) {
            let errno = *libc::__errno_location();
            call_without_unwinding(hook, &report);
            *libc::__errno_location() = errno;
        }
    }
}

/// A panic cannot leave an `extern "C"` function, and so cannot unwind out of the allocator.
#[allow(improper_ctypes_definitions)]
extern "C" fn call_without_unwinding(hook: fn(&Report), report: &Report) {
    hook(report);
}

pub(super) fn set_hook(runtime: &Runtime, hook: Option<fn(&Report)>, data: *mut ()) {
    let hook = hook.map_or(core::ptr::null_mut(), |hook| hook as *mut ());
    let _unlocked = runtime.unlock();
    runtime.journal.hook_data.store(data, Release);
    runtime.journal.hook.store(hook, Release);
}

pub(super) fn own_up_to_withheld(runtime: &Runtime) {
    let _unlocked = runtime.unlock();
    let withheld = &runtime.journal.withheld;
    if withheld.load(Relaxed) > 0 {
        log::write(Entry::Withheld(withheld.swap(0, Relaxed)));
    }
}

/// The thread that is reporting, or zero. A lock would not do: a hook may fork,
/// hang, or fail in its turn.
static REPORTER: AtomicU32 = AtomicU32::new(0);
/// Set once the reporter's hook has returned. No thread's number has this bit.
const DYING: u32 = 1 << 31;
/// How long a thread waits for another's report, in naps.
const PATIENCE: u32 = 500;

/// The right to report, so that two threads' reports do not mix.
pub(super) struct Turn {
    /// This thread had it already: the fault is in the hook.
    is_nested: bool,
}

impl Turn {
    pub fn take() -> Self {
        let this = task::thread_without_asking();
        let (mut last_seen, mut waited) = (0, 0);
        loop {
            let holder = REPORTER.load(Relaxed);
            waited = if holder == last_seen { waited + 1 } else { 0 };
            last_seen = holder;
            let is_another_thread = holder != 0 && holder & !DYING != this;
            if is_another_thread && waited < PATIENCE {
                task::nap();
            } else if REPORTER
                .compare_exchange(holder, this, Acquire, Relaxed)
                .is_ok()
            {
                let is_nested = holder == this;
                return Self { is_nested };
            }
        }
    }

    /// A child of `fork` waits for no thread of its parent's.
    pub fn forget() {
        if REPORTER.load(Relaxed) != 0 {
            REPORTER.store(0, Relaxed);
        }
    }

    /// Keeps other threads from starting a report that the end would cut short.
    pub fn keep_to_the_end(self) {
        REPORTER.fetch_or(DYING, Release);
        mem::forget(self);
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if !self.is_nested {
            REPORTER.store(0, Release);
        }
    }
}
