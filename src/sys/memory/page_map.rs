//! Which pages of this process have contents.

use super::own_file::OwnFile;
use crate::sys::file::{Descriptor, File};
use crate::sys::pages::{self, Span};
use crate::sys::syscall;

/// How many pages with contents one survey covers.
pub(crate) const SURVEYED: usize = 128;
/// Unlike `self`, this still works once the first thread has exited.
const PATH: &core::ffi::CStr = c"/proc/thread-self/pagemap";

// The request of Linux 6.7 that passes over holes, and its categories of pages.
const PAGEMAP_SCAN: usize = 0xc060_6610;
const FILE: usize = 1 << 2;
const PRESENT_OR_SWAPPED: usize = 0b11 << 3;
const ZERO: usize = 1 << 5;
const GUARD: usize = 1 << 8;

/// Neighbouring pages of one kind, as the kernel lists them.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Run {
    start: usize,
    end: usize,
    categories: usize,
}

impl Run {
    pub fn span(self) -> Span {
        Span::between(self.start, self.end)
    }

    /// Whether the pages are shared memory, or as they are in their file.
    pub fn is_shared(self) -> bool {
        self.categories & FILE != 0
    }

    pub fn is_blank(self) -> bool {
        self.categories & (ZERO | GUARD) != 0
    }
}

/// A process that is not dumpable may not open one. For it, every page has contents.
#[derive(Default)]
pub(crate) struct PageMap {
    file: Option<OwnFile>,
    /// Those that the kernel knows, if it has `PAGEMAP_SCAN`.
    categories: Option<usize>,
}

impl PageMap {
    pub fn open() -> Self {
        let mut map = Self {
            file: without_administering(|| OwnFile::open(PATH).ok()),
            categories: None,
        };
        let is_known = |&them: &usize| {
            map.scan(Span::default(), them, &mut [Run::default()])
                .is_some()
        };
        map.categories = [FILE | ZERO | GUARD, FILE | ZERO]
            .into_iter()
            .find(is_known);
        map
    }

    pub fn is_open(&self) -> bool {
        self.file.is_some()
    }

    pub fn is_stale(&self) -> bool {
        self.file.as_ref().is_some_and(|file| !file.is_valid())
    }

    /// Takes some pages off the start of `rest`, and lists those that have contents. Also returns
    /// how many pages the kernel looked at one by one.
    pub fn survey<'a>(
        &self,
        rest: &mut Span,
        runs: &'a mut [Run; SURVEYED],
        states: &mut [usize; SURVEYED],
    ) -> (&'a [Run], usize) {
        let page = pages::page_size();
        if let Some((count, end)) = self.categories.and_then(|it| self.scan(*rest, it, runs)) {
            *rest = Span::between(end, rest.end());
            let bytes: usize = runs[..count].iter().map(|run| run.span().len).sum();
            return (&runs[..count], bytes / page);
        }
        let part = (rest.take(rest.len.min(SURVEYED * page))).unwrap_or_default();
        let file = self.file.as_ref().map(|file| file.descriptor);
        read_states(file, part.start / page, states);
        let mut count = 0;
        for (page, state) in part.pages(page).zip(*states).filter(|it| it.1 >> 62 != 0) {
            let categories = (state >> 61 & 1) * FILE + (state >> 58 & 1) * GUARD;
            let (start, end) = (page.start, page.end());
            match runs[..count].last_mut() {
                Some(last) if (last.end, last.categories) == (start, categories) => last.end = end,
                _ => {
                    (runs[count], count) = (
                        Run {
                            start,
                            end,
                            categories,
                        },
                        count + 1,
                    )
                }
            }
        }
        (&runs[..count], part.len / page)
    }

    /// The number of runs, and the address at which the kernel stopped.
    fn scan(&self, span: Span, categories: usize, runs: &mut [Run]) -> Option<(usize, usize)> {
        const STOPPED_AT: usize = 4;
        let (list, room) = (runs.as_mut_ptr() as usize, runs.len());
        #[rustfmt::skip]
        let mut request = [
            96, 0, span.start, span.end(), 0, list, room, SURVEYED, 0, 0, PRESENT_OR_SWAPPED, categories,
        ];
        let file = self.file.as_ref()?.descriptor.0;
        // SAFETY: this is a `pm_scan_arg`, and the kernel writes only it and at most `room` runs.
        let count = unsafe {
            syscall(
                libc::SYS_ioctl,
                [file, PAGEMAP_SCAN, &raw mut request as usize],
            )
        };
        Some((count.ok()?, request[STOPPED_AT]))
    }
}

/// Fills `states` for the pages from number `first` on. Those that cannot be told count as present.
fn read_states(file: Option<Descriptor>, first: usize, states: &mut [usize]) {
    // SAFETY: any bytes make an integer.
    let bytes =
        unsafe { core::slice::from_raw_parts_mut(states.as_mut_ptr().cast(), size_of_val(states)) };
    let read = file.and_then(|file| file.read_at(8 * first, bytes).ok());
    states[read.unwrap_or(0) / 8..].fill(1 << 63);
}

/// Runs `open` without `CAP_SYS_ADMIN`. Otherwise the file would show physical addresses even after
/// the program has given up its privileges. A filter on system calls may kill for `capset`.
fn without_administering<T>(open: impl FnOnce() -> T) -> T {
    const ADMIN: u32 = 1 << 21;
    let (mut this_thread, mut held) = ([0x2008_0522_u32, 0], [0_u32; 6]);
    let header = &raw mut this_thread as usize;
    // SAFETY: these are a header of version 3 and its six words, the first of which is in effect.
    unsafe {
        _ = syscall(libc::SYS_capget, [header, &raw mut held as usize]);
        if held[0] & ADMIN == 0
            || syscall(libc::SYS_prctl, [libc::PR_GET_SECCOMP as usize]) == Ok(2)
        {
            return open();
        }
        let mut fewer = held;
        fewer[0] &= !ADMIN;
        _ = syscall(libc::SYS_capset, [header, &raw const fewer as usize]);
        let opened = open();
        _ = syscall(libc::SYS_capset, [header, &raw const held as usize]);
        opened
    }
}

/// Says which pages are in memory. `mincore` would too, but systemd's filter for services kills
/// whoever calls it.
pub(crate) struct Residency {
    file: Option<File>,
    page: usize,
}

impl Residency {
    pub fn new(page: usize) -> Self {
        let file = File::for_reading(PATH).ok();
        Self { file, page }
    }

    /// Tells `each` of each page of `span`, unless the kernel will not say.
    pub fn survey(&self, span: Span, mut each: impl FnMut(Span, bool)) {
        let (mut states, mut rest) = ([0; 64], span);
        while let Some(file) = self.file.as_ref().map(File::descriptor)
            && let Some(part) = rest.take(rest.len.min(states.len() * self.page).max(1))
        {
            read_states(Some(file), part.start / self.page, &mut states);
            (part.pages(self.page).zip(states))
                .for_each(|(page, state)| each(page, state >> 63 != 0));
        }
    }
}
