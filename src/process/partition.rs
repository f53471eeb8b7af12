//! Which partition an allocation goes to: one that the program named, or its call site's.

use super::runtime::Runtime;
use super::{start, thread};
use crate::diagnose::Partition;
use crate::heap::Request;
use crate::modes::sites::Caller;
use crate::sys::tls;

/// While this lives, the thread's new blocks go to a named partition.
pub(super) struct Scope {
    outer: usize,
}

impl Scope {
    pub fn enter(name: u16) -> Self {
        let outer = tls::PARTITION.get();
        tls::PARTITION.set(usize::from(name) + 1);
        thread::disable_fast_path();
        Self { outer }
    }

    /// The name in the thread's innermost scope.
    #[inline(always)]
    pub fn current() -> Option<u16> {
        tls::PARTITION.get().checked_sub(1).map(|name| name as u16)
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        tls::PARTITION.set(self.outer);
        if let Some(runtime) = start::started() {
            thread::enable_fast_path(runtime);
        }
    }
}

/// Named partitions have even numbers, and call sites odd ones. `None` if there is no memory left
/// to tell sites apart.
#[inline(always)]
pub(super) fn assign(runtime: &Runtime, request: Request, caller: &Caller) -> Option<Request> {
    Some(match (Scope::current(), &runtime.sites) {
        (None, None) => request,
        _ if request.partition != 0 => request,
        (Some(name), _) => request.partition(name),
        (None, Some(sites)) => {
            let _unlocked = runtime.unlock();
            request.within(2 * sites.classify(caller, request.size)? - 1)
        }
    })
}

/// Undoes `assign`.
pub(super) fn describe(runtime: &Runtime, number: u32) -> Option<Partition> {
    match number % 2 {
        0 => Some(Partition::Named((number / 2 - 1) as u16)),
        _ => runtime.sites.as_ref()?.describe(number.div_ceil(2)),
    }
}
