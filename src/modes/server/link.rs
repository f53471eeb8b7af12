//! The program's side: starting a server, and telling it of each batch without waiting for an answer.

use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32};
use core::time::Duration;

use crossbeam_utils::CachePadded;

use super::channel::{Channel, LINES, Message, Objection, RING_WORDS, Replies, Requests};
use super::ledger::{self, Ledger};
use crate::diagnose;
use crate::heap::class::SizeClass;
use crate::heap::space::Arena;
use crate::sys::companion::{self, Berth};
use crate::sys::pages::{self, Access, Advice, Span, round_up};
use crate::sys::{Errno, Lock, RawLock, shared};

const STACK_BYTES: usize = 96 << 10;
/// How soon a waiting program notices that its server has died.
const PULSE_INTERVAL: Duration = Duration::from_millis(20);

/// The way to this process's server. A forked child maps its own over the same addresses, so it needs
/// no more address space, and a call that was under way finds everything in place.
pub(super) struct Link {
    stack: Span,
    /// A read-only page that says whether this process has a server. The kernel zeroes it in a child,
    /// so even one that ran no fork handler never speaks to its parent's.
    flag: Span,
    requests: Span,
    replies: Span,
    mooring: Span,
    whole: Span,
    /// For each ring, the right to post, and a count of its messages that no other process changes.
    lines: &'static [CachePadded<(Lock<()>, AtomicU32)>; LINES],
    starting: &'static Lock<()>,
}

impl Link {
    /// A link to no server yet.
    pub fn new(arena: &'static Arena) -> Option<Self> {
        let (lines, starting) = (
            arena.keep_array(|_| Default::default())?,
            arena.keep(Lock::new(()))?,
        );
        let page = pages::page_size();
        let lengths = [
            STACK_BYTES,
            1,
            size_of::<Requests>(),
            size_of::<Replies>(),
            1,
        ];
        // Each part has a guard before it. The last is inaccessible itself.
        let lengths = lengths.map(|len| page + round_up(len, page));
        let len = lengths.iter().sum();
        let whole = pages::map(arena.guess(len), len, Access::None).ok()?;
        let mut rest = whole;
        let [stack, flag, requests, replies, mooring] = lengths.map(|len| {
            let part = rest.take(len).unwrap_or_default();
            Span::between(part.start + page, part.end())
        });
        Some(Self {
            stack,
            flag,
            requests,
            replies,
            mooring,
            whole,
            lines,
            starting,
        })
    }

    pub fn line_of(class: SizeClass) -> usize {
        class.index() % LINES
    }

    pub fn locks(&self) -> impl Iterator<Item = &RawLock> {
        let lines = self.lines.iter().map(|line| line.0.raw());
        lines.chain([self.starting.raw()])
    }

    /// # Safety
    /// `connect` has been called, in this process or an ancestor.
    #[inline]
    unsafe fn shared_parts(&self) -> (&AtomicBool, Channel) {
        // SAFETY: all three are mapped, and hold only atomics.
        unsafe {
            let requests = &*ptr::with_exposed_provenance(self.requests.start);
            let replies = &*ptr::with_exposed_provenance(self.replies.start);
            let is_connected = &*ptr::with_exposed_provenance(self.flag.start);
            (is_connected, Channel { requests, replies })
        }
    }

    /// Posts at most a batch. If this process has no server, one is started, which first runs `recall`.
    #[inline]
    pub fn post(
        &self,
        class: SizeClass,
        messages: impl ExactSizeIterator<Item = Message>,
        recall: impl FnOnce() -> Option<[Ledger; LINES]>,
    ) {
        // SAFETY: a heap is given its server before its first call.
        let (is_connected, channel) = unsafe { self.shared_parts() };
        if !is_connected.load(Acquire) {
            let _starting = self.starting.lock();
            // SAFETY: until then, every other thread that would post waits for the lock.
            (!is_connected.load(Acquire)).then(|| unsafe { self.connect(recall) });
        }
        let line = Self::line_of(class);
        let (ring, served) = (&channel.requests.rings[line], &channel.replies.served[line]);
        let (_posting, posted) = (self.lines[line].0.lock(), &self.lines[line].1);
        let first = posted.load(Relaxed);
        let end = first.wrapping_add(messages.len() as u32);
        loop {
            if !channel.replies.pulse.beats() {
                let reason = Objection::explain(channel.replies.objection.load(Acquire));
                diagnose::stop(format_args!("{reason}"));
            }
            let seen = served.load(Acquire);
            if end.wrapping_sub(seen) > RING_WORDS / 2 {
                channel.wake_server();
            }
            if end.wrapping_sub(seen) <= RING_WORDS {
                break;
            }
            shared::wait(served, seen, PULSE_INTERVAL);
        }
        for (message, age) in messages.zip(0..) {
            (ring.word(first.wrapping_add(age))).store(message.pack(), Relaxed);
        }
        posted.store(end, Relaxed);
        ring.posted.store(end, Release);
    }

    /// Gives this process a new server, which first runs `recall`.
    ///
    /// # Safety
    /// No other thread is posting.
    #[cold]
    #[inline(never)]
    pub unsafe fn connect(&self, recall: impl FnOnce() -> Option<[Ledger; LINES]>) {
        // SAFETY: the caller's promise.
        if let Err(Errno(errno)) = unsafe { self.start(recall) } {
            diagnose::stop(format_args!(
                "metadata=server: the ledger's server cannot be started (errno {errno})"
            ));
        }
    }

    unsafe fn start(&self, recall: impl FnOnce() -> Option<[Ledger; LINES]>) -> Result<(), Errno> {
        // SAFETY: the spans are the link's, and only their addresses are relied on.
        unsafe {
            pages::protect(self.stack, Access::ReadWrite)?;
            pages::protect(self.flag, Access::ReadWrite)?;
            shared::map(self.requests, Access::ReadWrite, None)?;
            shared::map(self.replies, Access::ReadWrite, None)?;
            let (is_connected, channel) = self.shared_parts();
            for (line, (ring, served)) in
                (self.lines.iter()).zip(channel.requests.rings.iter().zip(&channel.replies.served))
            {
                if let count @ 1.. = line.1.load(Relaxed) {
                    ring.posted.store(count, Relaxed);
                    served.store(count, Relaxed);
                }
            }
            let berth = Berth {
                stack: self.stack,
                mooring: self.mooring,
                pulse: &channel.replies.pulse,
            };
            companion::start(berth, move |lifeline| {
                if let Err(objection) = ledger::serve(channel, recall(), &lifeline) {
                    channel.replies.objection.store(objection as u32, Release);
                }
            })?;
            pages::replace(self.stack, Access::None)?;
            pages::protect(self.replies, Access::Read)?;
            let _ = pages::advise(self.mooring, Advice::KeepFromChildren);
            let _ = pages::advise(self.flag, Advice::ZeroInChildren);
            is_connected.store(true, Release);
            pages::protect(self.flag, Access::Read)
        }
    }

    /// Lets this process's server go.
    ///
    /// # Safety
    /// The link is not used again.
    pub unsafe fn disconnect(&self) {
        // SAFETY: the caller's promise.
        unsafe { pages::unmap(self.whole) };
    }
}
