//! The kernel's handler for `SIGSEGV`, and room to work inside it.

use core::arch::naked_asm;
use core::ffi::{c_int, c_void};
use core::ptr;

use super::pages::{self, Access, Span};
use super::{sandbox, syscall, tags, task};

pub(crate) type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// What happens on a signal, in the kernel's layout. The default ends the process.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Action {
    pub handler: usize,
    flags: u64,
    restorer: usize,
    mask: u64,
}

impl Action {
    pub fn of(signal: c_int) -> Option<Self> {
        exchange(signal, ptr::null())
    }

    /// Makes this the action for `SIGSEGV`, and returns the one that it replaces.
    pub fn install(&self) -> Option<Self> {
        exchange(libc::SIGSEGV, self)
    }

    pub fn has(&self, flag: c_int) -> bool {
        self.flags & bits(flag) != 0
    }

    /// An action that runs `handler` on the stack, and with the mask, that this one asks for.
    pub fn redirected(mut self, handler: Handler) -> Self {
        const SA_EXPOSE_TAGBITS: c_int = 0x800;
        if matches!(self.handler, libc::SIG_DFL | libc::SIG_IGN) {
            self = Self::plain();
        }
        self.handler = handler as usize;
        self.flags = self.flags & !bits(libc::SA_RESETHAND) | bits(libc::SA_SIGINFO);
        self.flags |= bits(tags::if_on(SA_EXPOSE_TAGBITS));
        self
    }

    fn plain() -> Self {
        let action = Self {
            flags: bits(libc::SA_ONSTACK | libc::SA_RESTART),
            ..Self::default()
        };
        #[cfg(target_arch = "x86_64")]
        let action = Self {
            flags: action.flags | 0x0400_0000, // SA_RESTORER
            restorer: sigaction_restorer as *const () as usize + 1,
            ..action
        };
        action
    }
}

/// Gives `signal` its default action.
pub(super) fn reset(signal: c_int) {
    exchange(signal, &Action::default());
}

/// Makes `handler` the action for `signal`. No other handler interrupts it.
pub(super) fn handle(signal: c_int, handler: Handler) {
    let action = Action::default().redirected(handler);
    exchange(signal, &Action { mask: !0, ..action });
}

/// Whether the signal has made a system call fail, as it does any that sleeps for a time.
pub(super) fn has_interrupted(context: &libc::ucontext_t) -> bool {
    #[cfg(target_arch = "x86_64")]
    let result = context.uc_mcontext.gregs[libc::REG_RAX as usize];
    #[cfg(target_arch = "aarch64")]
    let result = context.uc_mcontext.regs[0].cast_signed();
    result == -i64::from(libc::EINTR)
}

fn bits(flags: c_int) -> u64 {
    flags.cast_unsigned().into()
}

fn exchange(signal: c_int, new: *const Action) -> Option<Action> {
    let mut old = Action::default();
    let args = [signal as usize, new as usize, &raw mut old as usize, 8];
    // SAFETY: `new` is null, or came from the kernel, or names a `Handler`.
    unsafe { syscall(libc::SYS_rt_sigaction, args) }.ok()?;
    Some(old)
}

/// Where a handler returns to. Unwinders know a signal frame by these very instructions, once
/// the `nop` has set them apart from the function before; gdb also wants "sigaction" in the name.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
unsafe extern "C" fn sigaction_restorer() {
    naked_asm!("nop", "mov rax, {}", "syscall", const libc::SYS_rt_sigreturn)
}

/// Whether the access that faulted was a write, where the registers tell.
pub(crate) fn was_write(_context: &libc::ucontext_t) -> Option<bool> {
    #[cfg(target_arch = "x86_64")]
    return Some(_context.uc_mcontext.gregs[libc::REG_ERR as usize] & 2 != 0);
    #[cfg(target_arch = "aarch64")]
    None
}

/// Sends `SIGSEGV` to this thread.
pub(crate) fn raise() {
    let args = [task::process(), task::thread(), libc::SIGSEGV as u32].map(|arg| arg as usize);
    // SAFETY: the call takes no pointer.
    let _ = unsafe { syscall(libc::SYS_tgkill, args) };
}

/// Runs `work` on a stack of its own, since a signal stack may have only a few KiB to spare.
///
/// Other signals wait meanwhile, except in a sandbox: the kernel would take the signal stack for unused.
pub(crate) fn with_room<F: FnMut()>(mut work: F) {
    const ROOM: usize = 512 << 10;

    extern "C" fn run<F: FnMut()>(work: *mut c_void) {
        // SAFETY: this is the pointer to `work` passed below.
        unsafe { (*work.cast::<F>())() }
    }

    let guard = pages::page_size();
    let Ok(mapping) = pages::map(0, guard + ROOM, Access::None) else {
        return work();
    };
    let stack = Span::between(mapping.start + guard, mapping.end());
    let mask = sandbox::unless_entered(|| Some(set_mask(!0)));
    // SAFETY: the mapping is ours alone, and is in use only during `call_on_stack`.
    unsafe {
        match pages::protect(stack, Access::ReadWrite) {
            Ok(()) => call_on_stack((&raw mut work).cast(), run::<F>, stack.end()),
            Err(_) => work(),
        }
        pages::unmap(mapping);
    }
    mask.map(set_mask);
}

/// Returns the signals that were blocked before.
pub(super) fn set_mask(blocked: u64) -> u64 {
    change_mask(libc::SIG_SETMASK, blocked).unwrap_or(0)
}

/// Blocks these signals too, and returns those that were blocked before.
pub(super) fn block(signals: &[c_int]) -> Option<u64> {
    change_mask(libc::SIG_BLOCK, set_of(signals))
}

/// Takes a blocked signal away, if it is waiting.
pub(super) fn discard(signal: c_int) {
    let (set, no_time) = (set_of(&[signal]), [0_u64; 2]);
    let args = [&raw const set as usize, 0, no_time.as_ptr() as usize, 8];
    // SAFETY: the kernel only reads the set and the `timespec`.
    let _ = unsafe { syscall(libc::SYS_rt_sigtimedwait, args) };
}

fn set_of(signals: &[c_int]) -> u64 {
    signals.iter().map(|signal| 1 << (signal - 1)).sum()
}

fn change_mask(how: c_int, set: u64) -> Option<u64> {
    let mut before = 0u64;
    let args = [
        how as usize,
        &raw const set as usize,
        &raw mut before as usize,
        8,
    ];
    // SAFETY: both pointers are to sets of eight bytes.
    unsafe { syscall(libc::SYS_rt_sigprocmask, args) }.ok()?;
    Some(before)
}

/// # Safety
/// `top` is the aligned end of an unused stack, large enough for `function`.
#[unsafe(naked)]
unsafe extern "C" fn call_on_stack(
    argument: *mut c_void,
    function: extern "C" fn(*mut c_void),
    top: usize,
) {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        "mov rbp, rsp",
        ".cfi_def_cfa rbp, 16",
        ".cfi_offset rbp, -16",
        "mov rsp, rdx",
        "call rsi",
        "leave",
        "ret",
        ".cfi_endproc",
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, -16]!",
        "mov x29, sp",
        ".cfi_def_cfa x29, 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov sp, x2",
        "blr x1",
        "mov sp, x29",
        "ldp x29, x30, [sp], 16",
        "ret",
        ".cfi_endproc",
    );
}
