//! What happens as the program exits, or the library is unloaded.

use super::{failure, leaks, profile, raw, start, thread, trap};
use crate::diagnose::{Entry, log};
use crate::settings::{Leaks, OnError};
use crate::sys;
use crate::sys::module::{Module, exported_name};
use crate::sys::unwind::Frame;

/// The priority puts this after the other destructors of the same file.
#[used]
#[unsafe(link_section = ".fini_array.00100")]
static ON_EXIT: extern "C" fn() = on_exit;

extern "C" fn on_exit() {
    thread::delete_key();
    let Some(runtime) = start::started() else {
        return;
    };
    match runtime.heap.options.check_at_exit {
        // A signal handler has interrupted the holder of a lock, and called `exit`.
        _ if sys::is_locking() => {}
        true => _ = raw::check_heap(),
        false => raw::inspect_at_exit(),
    }
    if runtime.heap.options.on_error == OnError::Log {
        failure::own_up_to_withheld(runtime);
    }
    if let Some(prefix) = runtime.heap.options.profile_path.as_file() {
        profile::write_at_exit(prefix);
    }
    if runtime.heap.options.stats {
        print_stats();
    }
    if runtime.heap.options.leaks != Leaks::Off {
        leaks::check_last();
    }
    if cfg!(feature = "serves-libc") || !is_being_unloaded() {
        return;
    }
    trap::disarm();
    if empty() {
        thread::forget();
        log::close();
        // SAFETY: no block is live, and no other thread may call a library that is being unloaded.
        unsafe {
            runtime.destroy();
            start::forget();
        }
    }
}

/// At `exit` the same destructor runs, but other threads may still be using the heap.
fn is_being_unloaded() -> bool {
    let here = Frame::here();
    let in_library = Module::containing(here.pc).is_some_and(|module| module.path().is_some());
    let causes = [c"dlclose", c"exit"];
    let mut callers = here
        .walk()
        .filter_map(|frame| exported_name(frame.instruction()));
    in_library && callers.find(|name| causes.contains(name)) == Some(c"dlclose")
}

/// Gives back what is idle, and says whether the rest can go too. Other code may still hold blocks.
#[cold]
fn empty() -> bool {
    raw::reclaim();
    raw::stats().live_blocks == 0
}

#[inline(never)]
fn print_stats() {
    log::write(Entry::Statistics(&raw::stats_with_pages()));
}
