//! A ledger in a process of its own, after Heap Server (Kharbutli et al., ASPLOS 2006).
//!
//! ```text
//!  program                                                server
//!  `Link` --- each batch that it draws or hands in -----> `Ledger`, a bit for each block
//!         <-- a verdict, which it can only read ---------
//! ```
//!
//! The server's verdict comes late, so the records that stay in the program are sealed too: see `seals`.

#![allow(unsafe_code)]

mod channel;
#[cfg(any(test, fuzzing))]
pub(crate) mod hostile;
mod ledger;
mod link;
mod seals;

use core::hash::Hasher;

use self::channel::{LINES, Message};
use self::ledger::Ledger;
use self::link::Link;
use self::seals::{Seals, insist, tampered};
use crate::heap::class::{CANARY_LEN, SizeClass};
use crate::heap::crypto::MacKey;
use crate::heap::slot::{Bag, PoolKey, Slot, State, Tenancy, Witness};
use crate::heap::space::Arena;
use crate::heap::{Auditor, Heap, Passage, Phase, Rules};
use crate::sys::pages::{self, Advice, Span};
use crate::sys::{RawLock, prefetch};

pub(crate) struct Server {
    key: MacKey,
    link: Link,
}

impl Server {
    /// Comes before any other mode that asks for room in a bag's record.
    pub fn new(arena: &'static Arena, key: [u8; 16], rules: &mut Rules) -> Option<&'static Self> {
        rules.spare_per_slot = size_of::<u32>();
        let (key, link) = (MacKey::new(key), Link::new(arena)?);
        arena.keep_read_only(Self { key, link })
    }

    /// Gives a new heap or a forked child its own server. A call that a signal interrupted to fork
    /// goes on with the new one.
    ///
    /// # Safety
    /// No other thread uses the heap.
    pub unsafe fn start(&self, heap: &Heap) {
        // SAFETY: the caller's promise.
        unsafe { self.link.connect(|| recall(heap)) };
    }

    /// # Safety
    /// The heap is not used again.
    pub unsafe fn stop(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.link.disconnect() };
    }

    pub fn locks(&self) -> impl Iterator<Item = &RawLock> {
        self.link.locks()
    }

    #[inline(always)]
    fn seals(&self) -> Seals<'_> {
        Seals(self.key.mac())
    }
}

/// Runs in a new server, on its copy of the heap: drops the copy's pages, and writes the ledgers.
fn recall(heap: &Heap) -> Option<[Ledger; LINES]> {
    // Before anything is mapped, since the program may be at its limit on address space.
    // SAFETY: the server never uses a block, nor a slot's record after reading it here.
    unsafe {
        heap.unmap_bags();
        heap.large_records()
            .iter()
            .for_each(|it| pages::unmap(it.mapped()));
    }
    let mut ledgers = Ledger::new_set()?;
    for record in heap.large_records().iter() {
        let (phase, ledger) = (
            record.phase(),
            &mut ledgers[Link::line_of(SizeClass::LARGEST)],
        );
        if phase.is_in_use() || phase == Phase::Busy {
            ledger.inherit(core::ptr::from_ref(record).addr(), phase.is_in_use())?;
        }
    }
    for bag in heap.bags() {
        for slot in bag.slots() {
            let state = slot.state().load();
            if !state.is_in_bag() && state != State::SKIPPED {
                ledgers[Link::line_of(bag.key.class)]
                    .inherit(slot.span().start, state.is_in_use())?;
            }
        }
        let seals = Span::between(bag.record_end(), bag.record_end() + 4 * bag.slot_count());
        // SAFETY: as above.
        _ = unsafe { pages::advise(seals.inner_pages(heap.page), Advice::Discard) };
    }
    Some(ledgers)
}

impl Witness for Server {
    #[inline(always)]
    fn foresee(&self, slot: Slot) {
        prefetch(seals::address_of(slot));
    }

    #[inline(always)]
    fn observe(&self, slot: Slot, key: PoolKey, from: Tenancy, to: Tenancy) {
        let seal = self.seals().of(slot, key);
        // Its offset comes from a list that has no seal.
        let is_astray =
            matches!(to, Tenancy::Live(block) if block.end() + CANARY_LEN > slot.span().end());
        insist(seal.shows(Some(from)) && !is_astray, slot.span().start);
        seal.set(Some(to));
    }
}

impl Auditor for Server {
    fn enrol(&self, bag: &'static Bag) {
        for slot in bag.slots() {
            let is_usable = slot.state().load() != State::SKIPPED;
            (self.seals().of(slot, bag.key)).set(is_usable.then_some(Tenancy::Vacant(None)));
        }
    }

    fn vouch_for(&self, slot: Slot) {
        let state = slot.state().load();
        let vacancy = Tenancy::Vacant(state.has_block().then(|| slot.block(state)));
        let seal = self.seals().of(slot, slot.bag().key);
        insist(
            seal.shows((state != State::SKIPPED).then_some(vacancy)),
            slot.span().start,
        );
    }

    fn audit(&self, heap: &Heap, class: SizeClass, passage: Passage, addresses: &[usize]) {
        let messages = addresses
            .iter()
            .map(|&address| Message { address, passage });
        self.link.post(class, messages, || recall(heap));
    }

    fn digest(&self, feed: &dyn Fn(&mut dyn Hasher)) -> u64 {
        self.seals().digest(feed)
    }

    fn object(&self, address: usize) -> ! {
        tampered(address)
    }
}
