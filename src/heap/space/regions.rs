//! Address space for a program's blocks.
//!
//! The heap *owns* an address when the map says so, and then places nothing else there. It need not
//! be mapped: an unmapped guard or quarantine costs no memory, page table or share of a limit.
//! Bags lie side by side in *regions*, which spares mappings.

use core::hash::{Hash, Hasher};

use super::window::Window;
use super::{AddressMap, Arena, Entry, GRANULE, Guards};
use crate::heap::class::MAX_BAG_BYTES;
use crate::heap::crypto::Random;
use crate::sys::pages::{self, Access, HUGE_PAGE, Span, round_up};

const FIELD: usize = MAX_BAG_BYTES;
const BAG_LENGTHS: usize = (FIELD / GRANULE).ilog2() as usize + 1;
const LARGEST_USUAL_REGION: usize = 64 << 20;
/// A part of a region that has not been dealt out.
const UNDEALT: Entry = Entry(Entry::IN_REGION);

/// A part of a region, in which bags of one length and any class take random places.
#[derive(Clone, Copy, Default, Hash)]
struct Field {
    start: usize,
    /// A bit for each place.
    vacant: u32,
}

pub(crate) struct Regions {
    arena: &'static Arena,
    map: AddressMap,
    guards: &'static Guards,
    window: Window,
    owned: usize,
    mapped: usize,
    /// Whether the kernel refused even the last bag.
    is_at_limit: bool,
    fields: [Field; BAG_LENGTHS],
    /// What is left of the latest region of each kind.
    for_bags: Span,
    for_large_blocks: Span,
}

/// What decides where the next bag or block goes.
impl Hash for Regions {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.fields, self.for_bags, self.for_large_blocks).hash(hasher);
    }
}

impl Regions {
    pub fn new(
        arena: &'static Arena,
        map: AddressMap,
        guards: &'static Guards,
        random: Random,
    ) -> Self {
        Self {
            arena,
            map,
            guards,
            window: Window::new(random),
            owned: 0,
            mapped: 0,
            is_at_limit: false,
            fields: Default::default(),
            for_bags: Span::default(),
            for_large_blocks: Span::default(),
        }
    }

    /// The bytes of all regions.
    pub fn mapped(&self) -> usize {
        self.mapped
    }

    pub fn reseed(&mut self, random: Random) {
        self.window.random = random;
    }

    /// Makes now the parts of the map that later mappings are likely to need.
    pub fn prepare_ahead(&mut self) {
        self.map.prepare(self.window.near_part(), self.arena);
    }

    /// Changes the owner of a span that came from here.
    ///
    /// # Safety
    /// `span` is the caller's, and the record in `entry` is of the type that its flag names.
    pub unsafe fn assign(&mut self, span: Span, entry: Entry) {
        self.owned -= self.map.set(span, entry);
        self.owned += if entry == Entry::NOBODY { 0 } else { span.len };
    }

    /// Finds `len` bytes that nobody owns, of which `map_part` has mapped what it wants. They are
    /// aligned to `align` after their first `lead`.
    pub fn find(
        &mut self,
        (lead, len, align): (usize, usize, usize),
        mut map_part: impl FnMut(Span) -> Option<bool>,
    ) -> Option<Span> {
        let with_lead = |span: Span| Span::between(span.start.saturating_sub(lead), span.end());
        let mut try_at = |span: Span| {
            if span.start == 0 || !self.map.all(span, |entry| entry == Entry::NOBODY) {
                return Some(false);
            }
            self.map.prepare(span, self.arena)?;
            map_part(span)
        };
        let shape = (len - lead, align.max(GRANULE));
        let found = (self.window).search(shape, self.owned, |span| try_at(with_lead(span)));
        found.map(with_lead)
    }

    /// Room for a bag of `len` bytes, aligned to that.
    pub fn place_bag(&mut self, len: usize) -> Option<Span> {
        let kind = (len / GRANULE).ilog2() as usize % BAG_LENGTHS;
        if self.fields[kind].vacant == 0 {
            if self.for_bags.len == 0 {
                let may_fit = !self.is_at_limit;
                let Some(Some(region)) =
                    may_fit.then(|| self.map_region(self.usual_len(), HUGE_PAGE))
                else {
                    let alone = self.map_region(len, len);
                    self.is_at_limit = alone.is_none();
                    return alone;
                };
                self.for_bags = region;
            }
            let (start, vacant) = (self.for_bags.take(FIELD)?.start, (1 << (FIELD / len)) - 1);
            self.fields[kind] = Field { start, vacant };
        }
        let field = &mut self.fields[kind];
        let mut places = field.vacant;
        for _ in 0..self.window.random.below(places.count_ones() as usize) {
            places &= places - 1;
        }
        Some(field.take(places.trailing_zeros(), len))
    }

    /// `len` bytes of a region that large blocks share.
    pub fn carve(&mut self, len: usize) -> Option<Span> {
        if self.for_large_blocks.len < len {
            let usual = self
                .usual_len()
                .max(len)
                .max(self.mapped / 64 / GRANULE * GRANULE);
            let mut lengths = [usual, len].into_iter();
            let region = lengths.find_map(|len| self.map_region(len, GRANULE))?;
            let rest = core::mem::replace(&mut self.for_large_blocks, region);
            // SAFETY: the rest was never dealt out.
            unsafe { self.unmap(rest, Entry::NOBODY) };
        }
        self.for_large_blocks.take(len)
    }

    /// Regions grow with the heap, so their number stays small.
    fn usual_len(&self) -> usize {
        round_up((self.mapped / 16).clamp(1, LARGEST_USUAL_REGION), HUGE_PAGE)
    }

    fn map_region(&mut self, len: usize, align: usize) -> Option<Span> {
        let map = |span| pages::map_at(span, Access::ReadWrite).ok();
        let span = self.find((0, len, align), map)?;
        self.join(span);
        Some(span)
    }

    /// Maps again a part of a region that stayed owned. False if something is in the way.
    pub fn map_again(&mut self, span: Span) -> Option<bool> {
        let is_mapped = pages::map_at(span, Access::ReadWrite).ok()?;
        if is_mapped {
            self.join(span);
        }
        Some(is_mapped)
    }

    fn join(&mut self, span: Span) {
        pages::avoid_huge(span);
        self.guards.count_mappings(1 - self.neighbours(span));
        self.mapped += span.len;
        // SAFETY: the span has just been mapped, and the entry names no record.
        unsafe { self.assign(span, UNDEALT) };
    }

    /// How many of the two granules beside `span` are in the same mapping.
    fn neighbours(&self, span: Span) -> isize {
        let is_joined = |address| isize::from(self.map.get(address).has(Entry::IN_REGION));
        is_joined(span.start - 1) + is_joined(span.end())
    }

    /// False if unmapping `span` would split its region, and no mapping can be spared for that.
    pub fn can_unmap(&mut self, span: Span) -> bool {
        self.neighbours(span) < 2 || self.guards.can_spare_mapping(&mut self.window.random)
    }

    /// Unmaps a part of a region, and leaves it to `heir`.
    ///
    /// # Safety
    /// As for `assign`, and nothing relies on reaching `span`.
    pub unsafe fn unmap(&mut self, span: Span, heir: Entry) {
        if span.len > 0 {
            self.guards.count_mappings(self.neighbours(span) - 1);
            self.mapped -= span.len;
            // SAFETY: the caller gives the span up.
            unsafe {
                self.assign(span, heir);
                pages::unmap(span);
            }
        }
    }

    /// Unmaps everything that was reserved and not dealt out.
    pub fn give_up_unused(&mut self) {
        for kind in 0..BAG_LENGTHS {
            while let place @ ..32 = self.fields[kind].vacant.trailing_zeros() {
                let span = self.fields[kind].take(place, GRANULE << kind);
                // SAFETY: the place was never dealt out.
                unsafe { self.unmap(span, Entry::NOBODY) };
            }
        }
        for rest in [&mut self.for_bags, &mut self.for_large_blocks].map(core::mem::take) {
            // SAFETY: the rest was never dealt out.
            unsafe { self.unmap(rest, Entry::NOBODY) };
        }
    }
}

impl Field {
    fn take(&mut self, place: u32, len: usize) -> Span {
        self.vacant &= !(1 << place);
        let start = self.start + place as usize * len;
        Span { start, len }
    }
}
