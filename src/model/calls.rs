//! A runtime of a script's own, and its calls as the front ends make them.

use core::ptr::NonNull;
use std::boxed::Box;
use std::vec::Vec;

use crate::heap::class::ALIGN;
use crate::heap::{Cache, Expected, Fault, Faults, Request, fast};
use crate::process::runtime::{Runtime, Unlocked};
use crate::settings::Options;

/// Its metadata is within this thread's reach for as long as it lasts.
pub(super) struct Process {
    pub runtime: Box<Runtime>,
    unlocked: Option<Unlocked>,
}

impl Process {
    pub fn start(options: &Options, seed: u8) -> Option<Self> {
        let runtime = Box::new(Runtime::new(options, [seed; 32])?);
        // SAFETY: no other thread knows of the heap.
        unsafe { runtime.start_server() };
        let unlocked = Some(runtime.unlock());
        Some(Self { runtime, unlocked })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.unlocked = None;
        // SAFETY: the script has ended.
        unsafe { self.runtime.destroy() };
    }
}

/// # Safety
/// As for `Runtime::resize`.
pub(super) unsafe fn resize(
    runtime: &Runtime,
    cache: &mut Cache,
    address: usize,
    expected: Expected,
    request: Request,
) -> Option<NonNull<u8>> {
    let (heap, mut block) = (&runtime.heap, None);
    // SAFETY: the checks are the heap's, and the caller's promise.
    unsafe {
        if heap.has_usual_checks && runtime.server.is_none() && request.align() == ALIGN {
            let resize =
                |reach| fast::resize((heap, cache), reach, (address, expected), request.size);
            block = [fast::Reach::Tiny, fast::Reach::Offset]
                .into_iter()
                .find_map(resize);
        }
        block.or_else(|| runtime.resize(cache, address, expected, request))
    }
}

/// Empties `faults`.
pub(super) fn take(faults: &mut Faults) -> Vec<Fault> {
    let mut all = Vec::new();
    faults.for_each(|fault| all.push(fault));
    all
}
