//! What a thread keeps to itself, so that most calls take no lock.

mod buffer;
mod lobby;
mod schedule;
mod shape;

use core::ptr;

pub(crate) use buffer::Buffer;
pub(crate) use schedule::{Chores, Schedule};
pub(crate) use shape::{Age, FREES_WHILE_YOUNG, MAX_BATCH, Shape};

use self::lobby::Lobbies;
use crate::crypto::Random;
use crate::diagnose::Fault;
use crate::ledger::CLASS_COUNT;
use crate::settings::Options;
use crate::slot::{PoolKey, Slot};
use crate::space::{Arena, Directory};
use crate::sys::{pages::round_down, prefetch};

/// Used by one thread at a time. It passes whole to another when its thread exits.
#[repr(C)]
pub(crate) struct Cache {
    pub local: Local,
    pub buffers: Buffers,
    pub lobbies: Lobbies,
    pub next_idle: Option<&'static mut Cache>,
}

/// The part of a cache that every layer of a call needs.
#[repr(C)]
pub(crate) struct Local {
    pub allocations: Schedule,
    pub frees: Schedule,
    pub random: Random,
    /// By class: whether the thread is freeing blocks that lie together, and more than it needs.
    pub draining: [bool; CLASS_COUNT],
    fault: Option<Fault>,
}

pub(crate) struct Buffers {
    /// For partition 0, by class.
    pub plain: [Buffer; CLASS_COUNT],
    partitioned: Directory<Buffer>,
}

impl Cache {
    pub fn new(options: &Options, mut random: Random) -> Self {
        let (neighbours, patrol) = (options.neighbour_interval, options.patrol_interval);
        Self {
            local: Local {
                allocations: Schedule::new([neighbours, patrol, options.sample], &mut random),
                frees: Schedule::new([neighbours, patrol, 0], &mut random),
                random,
                draining: [false; CLASS_COUNT],
                fault: None,
            },
            buffers: Buffers {
                plain: [const { Buffer::CLOSED }; CLASS_COUNT],
                partitioned: Directory::default(),
            },
            lobbies: Lobbies::default(),
            next_idle: None,
        }
    }

    /// Forgets every choice that was drawn ahead, as a forked child must.
    pub fn reseed(&mut self, random: Random) {
        let local = &mut self.local;
        local.random = random;
        local.allocations.restart(&mut local.random);
        local.frees.restart(&mut local.random);
        for buffer in self.buffers.iter_mut() {
            buffer.choose_next(&mut local.random);
        }
    }
}

impl Local {
    /// Blocks that were allocated in order lie shuffled, which defeats the processor's own
    /// prefetching when the program frees them in order. So one free fetches for the next few.
    #[inline(always)]
    pub fn prefetch_if_draining(&self, slot: Slot, address: usize) {
        const LINE: usize = 64;
        const LINES: usize = 8;
        if self.draining[slot.bag.key.class.index()] {
            let first = round_down(address, LINES * LINE);
            (0..LINES).for_each(|line| prefetch(first + line * LINE));
            let word = ptr::from_ref(slot.word()) as usize;
            [word - LINE, word + LINE].into_iter().for_each(prefetch);
        }
    }

    /// Keeps a call's first fault. The call carries on safely, and is judged when it holds no lock.
    #[cold]
    pub fn record(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
    }

    #[inline]
    pub fn has_fault(&self) -> bool {
        self.fault.is_some()
    }

    pub fn take_fault(&mut self) -> Option<Fault> {
        self.fault.take()
    }
}

impl Buffers {
    /// The thread's own buffer for a pool, which may be closed.
    #[inline]
    pub fn of(&mut self, key: PoolKey, arena: &Arena) -> Option<&mut Buffer> {
        match key.partition {
            0 => Some(&mut self.plain[key.class.index()]),
            _ => self.partitioned.entry(key.packed(), arena),
        }
    }

    /// As `of`, but makes nothing.
    #[inline(always)]
    pub fn existing(&mut self, key: PoolKey) -> Option<&mut Buffer> {
        match key.partition {
            0 => Some(&mut self.plain[key.class.index()]),
            _ => self.partitioned(key),
        }
    }

    #[inline(always)]
    pub fn partitioned(&mut self, key: PoolKey) -> Option<&mut Buffer> {
        self.partitioned.get_mut(key.packed())
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Buffer> {
        self.plain.iter_mut().chain(self.partitioned.iter_mut())
    }
}
