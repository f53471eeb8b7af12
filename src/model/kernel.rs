//! Stands between one thread's heap and the kernel.
//!
//! It refuses calls on demand, insists that the heap changes only what it has mapped, and unmaps
//! all of that at the end.

use core::cell::RefCell;
use core::ffi::c_long;
use std::collections::BTreeMap;

use libc::{SYS_madvise, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap};

use crate::sys::pages::{self, Span};
use crate::sys::{Errno, syscall, task};

const CALLS: [c_long; 5] = [SYS_mmap, SYS_munmap, SYS_mprotect, SYS_madvise, SYS_mremap];

/// What emulators and sandboxes do.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Quirks {
    pub ignores_advice: bool,
}

/// Lets `after` calls pass, then refuses `count` of them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Refusal {
    after: usize,
    count: usize,
    /// A bit for each of `CALLS` that is neither counted nor refused.
    spared: u8,
}

impl Refusal {
    pub fn decode([after, count, spared, also_spared]: [u8; 4]) -> Self {
        Self {
            after: usize::from(after % 16) << (after / 16 % 4),
            count: 1 << (count % 10),
            spared: spared & also_spared,
        }
    }

    fn strikes(&mut self, number: c_long) -> bool {
        let bit = CALLS.iter().position(|&call| call == number);
        if bit.is_none_or(|bit| (self.spared >> bit) & 1 != 0) || self.count == 0 {
            return false;
        }
        let strikes = self.after == 0;
        *(if strikes {
            &mut self.count
        } else {
            &mut self.after
        }) -= 1;
        strikes
    }
}

#[derive(Default)]
struct State {
    /// The end of each of the heap's mappings, by its start.
    mapped: BTreeMap<usize, usize>,
    quirks: Quirks,
    refusal: Refusal,
    has_refused: bool,
    may_have_kept_contents: bool,
    /// A ledger's server has a copy of all this, and must not use it.
    process: u32,
}

std::thread_local!(static STATE: RefCell<State> = RefCell::default());

pub(super) struct Kernel(());

impl Kernel {
    pub fn stand_in(quirks: Quirks) -> Self {
        STATE.with_borrow_mut(|state| (state.quirks, state.process) = (quirks, task::process()));
        pages::STAND_IN.set(Some(|number, args| {
            STATE.with_borrow_mut(|state| state.call(number, args))
        }));
        Self(())
    }

    pub fn plan(&self, refusal: Refusal) {
        STATE.with_borrow_mut(|state| state.refusal = refusal);
    }

    /// The bytes of the heap's mappings that have pages, other than the shared zero page.
    #[cfg(test)]
    pub fn resident_bytes(&self) -> usize {
        let (mut is_the_heaps, mut kib) = (false, 0);
        for line in std::fs::read_to_string("/proc/self/smaps").unwrap().lines() {
            if let Some(Ok(start)) = line
                .split_once('-')
                .map(|it| usize::from_str_radix(it.0, 16))
            {
                is_the_heaps = STATE.with_borrow(|state| state.end_of(start).is_some());
            } else if let Some(rest) = line.strip_prefix("Rss:").filter(|_| is_the_heaps) {
                kib += rest.trim_end_matches("kB").trim().parse::<usize>().unwrap();
            }
        }
        kib << 10
    }

    /// Whether it has refused to unmap pages, or to make them writable so that they can be erased.
    pub fn may_have_kept_contents(&self) -> bool {
        STATE.with_borrow(|state| state.may_have_kept_contents)
    }

    pub fn has_refused(&self) -> bool {
        STATE.with_borrow(|state| state.has_refused)
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        pages::STAND_IN.set(None);
        for (start, end) in STATE.take().mapped {
            // SAFETY: the heap mapped this, and its program has ended.
            unsafe { pages::unmap(Span::between(start, end)) };
        }
    }
}

impl State {
    fn call(&mut self, number: c_long, given: &[usize]) -> Result<usize, Errno> {
        let args: [usize; 6] = core::array::from_fn(|at| *given.get(at).unwrap_or(&0));
        if task::process() != self.process {
            // SAFETY: the server answers for the call.
            return unsafe { syscall(number, args) };
        }
        let [start, len, new_len, flags, new_start, _] = args;
        let (span, has) = (Span { start, len }, |flag: i32| flags & flag as usize != 0);
        if number != SYS_mmap || has(libc::MAP_FIXED) {
            self.assert_mapped(span, number);
        }
        if number == SYS_mremap && has(libc::MREMAP_FIXED) {
            self.assert_mapped(Span::between(new_start, new_start + new_len), number);
        }
        let opens_pages = number == SYS_mprotect && new_len & libc::PROT_WRITE as usize != 0;
        if number == SYS_madvise && self.quirks.ignores_advice {
            return Ok(0);
        } else if self.refusal.strikes(number) {
            self.has_refused = true;
            self.may_have_kept_contents |= number == SYS_munmap || opens_pages;
            return Err(Errno(libc::ENOMEM));
        }
        // SAFETY: the heap answers for the call, which changes only the heap's own mappings.
        let result = unsafe { syscall(number, args) }?;
        if number == SYS_munmap || (number == SYS_mremap && !has(libc::MREMAP_DONTUNMAP)) {
            self.remove(span);
        }
        if number == SYS_mmap || number == SYS_mremap {
            let end = result + if number == SYS_mmap { len } else { new_len };
            self.remove(Span::between(result, end));
            self.mapped
                .insert(result, end.next_multiple_of(pages::page_size()));
        }
        Ok(result)
    }

    /// The end of the heap's mapping at `address`.
    fn end_of(&self, address: usize) -> Option<usize> {
        let (_, &end) = self.mapped.range(..=address).next_back()?;
        (end > address).then_some(end)
    }

    fn assert_mapped(&self, span: Span, number: c_long) {
        let mut reached = span.start;
        while reached < span.end() {
            let end = self.end_of(reached);
            reached = end.unwrap_or_else(|| panic!("call {number} on foreign {span:x?}"));
        }
    }

    fn remove(&mut self, span: Span) {
        let limit = span.end().next_multiple_of(pages::page_size());
        while let Some((&start, &end)) = self.mapped.range(..limit).next_back()
            && end > span.start
        {
            self.mapped.remove(&start);
            let rests = [(start, span.start), (limit, end)].into_iter();
            self.mapped.extend(rests.filter(|(start, end)| start < end));
        }
    }
}
