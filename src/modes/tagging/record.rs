//! A byte for each slot and extent, with the tags of its block and of the one before.

use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::SeqCst;

use crate::heap::crypto::Random;
use crate::heap::{Owner, Rules};

#[derive(Clone, Copy)]
pub(super) struct Tags {
    /// Zero unless there is a live block with a tag.
    pub now: u8,
    pub last: u8,
}

impl Tags {
    fn packed(self) -> u8 {
        self.last << 4 | self.now
    }

    fn unpacked(byte: u8) -> Self {
        let (now, last) = (byte & 0xf, byte >> 4);
        Self { now, last }
    }

    fn as_set(self) -> u16 {
        1 << self.now | 1 << self.last
    }
}

/// How many bytes for each slot lie between a bag's record and its tags.
#[derive(Clone, Copy)]
pub(super) struct Records(usize);

impl Records {
    pub fn new(rules: &mut Rules) -> Self {
        rules.spare_per_slot += 1;
        Self(rules.spare_per_slot - 1)
    }

    pub fn of(self, owner: Owner) -> Option<Record> {
        Some(Record(match owner {
            Owner::Nobody => return None,
            Owner::Large(record) => &record.spare,
            Owner::Slot(slot) => {
                let at = slot.record_end() + self.0 * slot.class().slots_in_bag() + slot.index();
                // SAFETY: every bag of this heap has that room, as `new` asked.
                unsafe { &*core::ptr::with_exposed_provenance(at) }
            }
        }))
    }

    /// Records a tag for the new block of `owner`. It is neither zero nor its last, nor one that a
    /// neighbour has or had last. So a tag also tells which block a stray pointer came from.
    pub fn draw(self, owner: Owner, random: &mut Random) -> Option<u8> {
        let record = self.of(owner)?;
        let last = record.get().last;
        let taken = || {
            let records = neighbours(owner).filter_map(|it| self.of(it));
            records.fold(1 << last, |set, it| set | it.get().as_set())
        };
        // Of two threads that draw for neighbours, at least one sees the other's tag.
        loop {
            let now = 1 + random.below(15) as u8;
            record.set(Tags { now, last });
            if taken() & 1 << now == 0 {
                return Some(now);
            }
        }
    }
}

/// The two slots on each side.
pub(super) fn neighbours(owner: Owner) -> impl Iterator<Item = Owner> {
    [-1, 1, -2, 2]
        .into_iter()
        .filter_map(move |it| match owner {
            Owner::Slot(slot) => slot.beside(it).map(Owner::Slot),
            _ => None,
        })
}

#[derive(Clone, Copy)]
pub(super) struct Record(&'static AtomicU8);

impl Record {
    pub fn get(self) -> Tags {
        Tags::unpacked(self.0.load(SeqCst))
    }

    pub fn set(self, tags: Tags) {
        self.0.store(tags.packed(), SeqCst);
    }

    /// Makes `tag` the last, if it is the present one. Only one of two racing calls succeeds.
    pub fn retire(self, tag: u8) -> Option<Tags> {
        let next = Tags { now: 0, last: tag }.packed();
        let retire = |byte| (Tags::unpacked(byte).now == tag).then_some(next);
        let before = self.0.fetch_update(SeqCst, SeqCst, retire);
        before.ok().map(Tags::unpacked)
    }
}
