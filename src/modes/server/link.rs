//! Starting a server, and finding the one that belongs to this process.

use core::ptr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Release};

use super::channel::{Channel, LINES, Replies, Requests};
use super::clerk;
use super::line::{Desk, Line};
use crate::diagnose;
use crate::heap::crypto::Random;
use crate::heap::ledger::Book;
use crate::heap::space::{Arena, GRANULE};
use crate::sys::companion::{self, Berth};
use crate::sys::pages::{self, Access, Advice, Span, round_up};
use crate::sys::{Errno, Lock, entropy, shared};

const STACK_BYTES: usize = 256 << 10;

/// The address space of one connection, which a forked child does not inherit.
#[derive(Clone, Copy)]
struct Layout {
    stack: Span,
    desks: Span,
    requests: Span,
    replies: Span,
    mooring: Span,
    whole: Span,
}

impl Layout {
    /// Each part has a guard before it. The last is inaccessible itself.
    #[inline]
    fn at(start: usize) -> Self {
        let mut end = start;
        let mut part = |bytes| {
            let (start, len) = (end + GRANULE, round_up(bytes, GRANULE));
            end = start + len;
            Span { start, len }
        };
        Self {
            stack: part(STACK_BYTES),
            desks: part(size_of::<[Desk; LINES]>()),
            requests: part(size_of::<Requests>()),
            replies: part(size_of::<Replies>()),
            mooring: part(GRANULE),
            whole: Span::between(start, end),
        }
    }

    /// # Safety
    /// Both halves are mapped.
    #[inline]
    unsafe fn channel(self) -> Channel {
        // SAFETY: they hold only atomics, for which any bytes are valid.
        unsafe {
            Channel {
                requests: &*(self.requests.start as *const Requests),
                replies: &*(self.replies.start as *const Replies),
            }
        }
    }
}

/// The way to this process's server.
pub(crate) struct Link {
    /// A read-only page with the start of the `Layout`. The kernel zeroes it in a child, so even
    /// one that ran no fork handler never speaks to its parent's server.
    home: Span,
    starting: &'static Lock<()>,
    arena: &'static Arena,
}

impl Link {
    /// A link to no server yet.
    pub fn new(arena: &'static Arena, page: usize) -> Option<Self> {
        let start = arena.allocate_aligned(page, page)?.as_ptr() as usize;
        Some(Self {
            home: Span { start, len: page },
            starting: arena.keep(Lock::new(()))?,
            arena,
        })
    }

    #[inline]
    fn start_of_layout(&self) -> &AtomicUsize {
        // SAFETY: the page lasts as long as the heap.
        unsafe { &*ptr::with_exposed_provenance(self.home.start) }
    }

    /// Line `number`. If this process has no server, one is started, which first runs `recall`.
    ///
    /// # Safety
    /// No other `Line` of this number exists meanwhile.
    #[inline]
    pub unsafe fn line(&self, number: usize, recall: impl FnOnce(&mut [Book; LINES])) -> Line<'_> {
        if self.start_of_layout().load(Acquire) == 0 {
            self.connect(false, recall);
        }
        let layout = Layout::at(self.start_of_layout().load(Acquire));
        // SAFETY: the layout is mapped, zeroes are a valid desk, and the caller has it alone.
        unsafe {
            let desk = &raw mut (*(layout.desks.start as *mut [Desk; LINES]))[number];
            Line::new(layout.channel(), number, &mut *desk)
        }
    }

    /// Gives this process a new server now, as it may enter a sandbox before it needs one.
    ///
    /// # Safety
    /// No `Line` exists meanwhile.
    pub unsafe fn renew(&self, recall: impl FnOnce(&mut [Book; LINES])) {
        self.connect(true, recall);
    }

    /// Lets this process's server go, if it has one.
    ///
    /// # Safety
    /// No `Line` exists, nor is made before the next `renew`.
    pub unsafe fn disconnect(&self) {
        if let start @ 1.. = self.start_of_layout().load(Acquire) {
            // SAFETY: only lines use the layout.
            unsafe { pages::unmap(Layout::at(start).whole) };
        }
    }

    #[cold]
    fn connect(&self, anew: bool, recall: impl FnOnce(&mut [Book; LINES])) {
        let _starting = self.starting.lock();
        if anew {
            // SAFETY: `renew` knows that no line exists.
            unsafe { self.disconnect() };
        } else if self.start_of_layout().load(Acquire) != 0 {
            return;
        }
        if let Err(Errno(errno)) = self.start(recall) {
            diagnose::stop(format_args!(
                "metadata=server: the ledger's server cannot be started (errno {errno})"
            ));
        }
    }

    fn start(&self, recall: impl FnOnce(&mut [Book; LINES])) -> Result<(), Errno> {
        let len = Layout::at(0).whole.len;
        let layout = Layout::at(pages::map(self.arena.guess(len), len, Access::None)?.start);
        // SAFETY: the layout is new, and `home` is written only under the lock.
        unsafe {
            pages::protect(layout.stack, Access::ReadWrite)?;
            pages::protect(layout.desks, Access::ReadWrite)?;
            shared::map(layout.requests, Access::ReadWrite, None)?;
            shared::map(layout.replies, Access::ReadWrite, None)?;
            let channel = layout.channel();
            let berth = Berth {
                stack: layout.stack,
                mooring: layout.mooring,
                pulse: &channel.replies.pulse,
            };
            companion::start(berth, move |lifeline| {
                if let Some(arena) = Arena::new(Random::new(entropy::seed()), None) {
                    let mut books = core::array::from_fn(|_| Book::new(arena));
                    recall(&mut books);
                    clerk::run(channel, books, &lifeline);
                }
            })?;
            pages::replace(layout.stack, Access::None)?;
            pages::protect(layout.replies, Access::Read)?;
            let _ = pages::advise(layout.whole, Advice::KeepFromChildren);

            pages::protect(self.home, Access::ReadWrite)?;
            let _ = pages::advise(self.home, Advice::ZeroInChildren);
            self.start_of_layout().store(layout.whole.start, Release);
            pages::protect(self.home, Access::Read)
        }
    }
}
