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
    pub ignores_hints: bool,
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

    pub fn quirks(&self) -> Quirks {
        STATE.with_borrow(|state| state.quirks)
    }

    /// The bytes of the heap's mappings that have pages of their own, unlike the shared zero page.
    #[cfg(test)]
    pub fn resident_bytes(&self) -> usize {
        const PRESENT_AND_EXCLUSIVE: u64 = (1 << 63) | (1 << 56);
        let (map, page) = (crate::sys::memory::PageMap::open(), pages::page_size());
        let count = |(&start, &end): (&usize, &usize)| {
            let mut states = std::vec![0; (end - start) / page];
            map.read(start / page, &mut states);
            states
                .iter()
                .filter(|&state| !state & PRESENT_AND_EXCLUSIVE == 0)
                .count()
        };
        STATE.with_borrow(|state| state.mapped.iter().map(count).sum::<usize>() * page)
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
        let mut args: [usize; 6] = core::array::from_fn(|at| *given.get(at).unwrap_or(&0));
        if task::process() != self.process {
            // SAFETY: the server answers for the call.
            return unsafe { syscall(number, args) };
        }
        let [start, len, new_len, flags, new_start, _] = args;
        let (span, has) = (Span { start, len }, |flag: i32| flags & flag as usize != 0);
        if number != SYS_mmap || has(libc::MAP_FIXED) {
            self.assert_mapped(span, number);
        } else if self.quirks.ignores_hints && !has(libc::MAP_FIXED_NOREPLACE) {
            args[0] = 0;
        }
        if number == SYS_mremap && has(libc::MREMAP_FIXED) {
            self.assert_mapped(Span::between(new_start, new_start + new_len), number);
        }
        if self.refusal.strikes(number) {
            self.has_refused = true;
            return Err(Errno(libc::ENOMEM));
        } else if number == SYS_madvise && self.quirks.ignores_advice {
            return Ok(0);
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

    fn assert_mapped(&self, span: Span, number: c_long) {
        let mut reached = span.start;
        while reached < span.end() {
            let end = self
                .mapped
                .range(..=reached)
                .next_back()
                .map(|(_, &end)| end);
            assert!(end > Some(reached), "call {number} on foreign {span:x?}");
            reached = end.unwrap();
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
