//! What follows an access that the processor has stopped for its tag.

use core::ffi::c_int;

use super::failure::{self, Turn};
use super::runtime::Runtime;
use crate::diagnose::Trace;
use crate::settings::OnError;
use crate::sys::unwind::Frame;
use crate::sys::{self, signal};

/// The access was made some time ago, and its address is not known.
const SEGV_MTEAERR: c_int = 8;
const SEGV_MTESERR: c_int = 9;

/// `None` if this `SIGSEGV` is not for a tag. Otherwise returns only if the program can carry on.
///
/// # Safety
/// Each argument is null, or what the kernel passed to the handler.
pub(super) unsafe fn handle(
    runtime: &Runtime,
    info: *const libc::siginfo_t,
    context: *mut libc::ucontext_t,
) -> Option<()> {
    let (tagger, heap) = (runtime.tagger.as_ref()?, &runtime.heap);
    // SAFETY: the caller's promise.
    let (pointer, context) = unsafe {
        let info = info.as_ref()?;
        matches!(info.si_code, SEGV_MTEAERR | SEGV_MTESERR).then_some(())?;
        (info.si_addr() as usize, context.as_mut()?)
    };
    let _unlocked = runtime.unlock();
    if tagger.mend(heap, pointer) {
        return Some(());
    }
    signal::with_room(|| {
        let fault = tagger.explain(heap, pointer);
        let (turn, frame) = (Turn::take(), Frame::interrupted(context));
        failure::report(runtime, &fault, &|| Trace::of(frame.walk()), &turn);
        if heap.options.on_error == OnError::Abort {
            turn.keep_to_the_end();
        }
    });
    if heap.options.on_error == OnError::Abort {
        sys::abort();
    }
    if pointer != 0 {
        tagger.tolerate(context);
    }
    Some(())
}
