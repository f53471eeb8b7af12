//! Finding an extent for a block, and the block's place in it.

use core::sync::atomic::Ordering::Relaxed;

use super::Purpose;
use super::extent::Extent;
use super::record::Held;
use crate::heap::cache::Local;
use crate::heap::class::{ALIGN, CANARY_LEN};
use crate::heap::space::{Entry, GRANULE};
use crate::heap::{Block, Heap, Request};
use crate::settings::GuardSide;
use crate::sys::pages::{self, Access, Span, round_down, round_up};

/// A carved extent that is longer than this is unmapped once its block is freed.
pub(super) const LONGEST_KEPT: usize = 1 << 20;
/// Placing an extent costs time and metadata in proportion to its length, even if it then cannot be
/// mapped. From this size up, the kernel is asked first.
const DOUBTFUL: usize = 1 << 32;

/// What decides a block's place, once its extent is known.
#[derive(Clone, Copy)]
struct Plan {
    request: Request,
    is_snug: bool,
    /// Where the block must lie within a page, since its pages will be moved there.
    in_page: Option<usize>,
    /// The fewest bytes to open.
    least_open: usize,
    chance: u64,
}

impl Heap {
    /// An extent with the block of `request` placed in it, and its pages open. If it is apart, they
    /// have `access`. Only such an extent is returned for `Access::None`.
    #[inline(never)]
    pub(super) fn open_extent(
        &self,
        local: &mut Local,
        request: Request,
        purpose: Purpose,
        in_page: Option<usize>,
        access: Access,
    ) -> Option<Held> {
        if request.size >= DOUBTFUL && !pages::would_grant(request.size) {
            return None;
        }
        let (is_snug, chance) = (purpose == Purpose::Snug, local.random.word());
        let plan = Plan {
            request,
            is_snug,
            in_page,
            least_open: if is_snug {
                0
            } else {
                self.kept_len(request.size)
            },
            chance,
        };
        let is_apart = access == Access::None || self.can_lie_apart(local, is_snug);
        let has_room = matches!(purpose, Purpose::Growth | Purpose::Roomy);
        let room = usize::from(has_room)
            * if is_apart {
                request.size
            } else {
                request.size / 4
            };
        let len = self.extent_len(plan, room, is_apart);
        let mut held = self.reopen(local, plan, (len, is_apart), access);
        if held.is_none() && is_apart {
            held = self.place_apart(plan, len, access);
        }
        // A kernel that ignores hints leaves only this way.
        if held.is_none()
            && access != Access::None
            && !(is_apart && self.regions().can_own_unmapped())
        {
            held = self.carve(
                local,
                plan,
                self.extent_len(plan, room.min(request.size / 4), false),
            );
        }
        let extent = &mut held.as_mut()?.extent;
        extent.forks = self.shared.large.forks.load(Relaxed);
        (extent.is_snug, extent.is_zeroed) = (is_snug, request.zeroed);
        held
    }

    fn can_lie_apart(&self, local: &mut Local, is_snug: bool) -> bool {
        let is_plentiful = self.guards.mappings_are_plentiful();
        let is_better = match () {
            _ if is_plentiful && !is_snug => true,
            // Markers cost no mapping, and for a page or two they are quicker than one.
            _ if self.guards.markers_work() => false,
            _ => self.guards.can_spare_mapping(&mut local.random),
        };
        is_better && self.regions().can_own_unmapped()
    }

    /// The bytes of an extent that holds the block wherever `place` puts it. Those that are used
    /// again come in four lengths to a doubling.
    fn extent_len(&self, plan: Plan, room: usize, is_apart: bool) -> usize {
        let (lead, gap) = self.lead_and_gap(plan);
        let pages = round_up(plan.request.size + room + CANARY_LEN + self.page, self.page);
        let len = round_up(
            lead + gap + plan.request.align() + pages.max(plan.least_open) + self.page,
            GRANULE,
        );
        match plan.request.partition == 0 && (is_apart || len > LONGEST_KEPT) {
            true => len,
            false => round_up(len, (1 << len.ilog2()) / 4),
        }
    }

    /// The guard before a block, and the range of its start: four times the places of `entropy`.
    fn lead_and_gap(&self, plan: Plan) -> (usize, usize) {
        let lead = if plan.is_snug { self.page } else { GRANULE };
        (lead, (ALIGN << (self.options.entropy + 2)).max(self.page))
    }

    /// The block in the extent at `span`, and the pages to open for it.
    #[inline(never)]
    fn place(&self, plan: Plan, span: Span) -> (Block, Span) {
        let (size, align, page) = (plan.request.size, plan.request.align(), self.page);
        let choose = |name: usize, bits: u64, choices: usize| match self.seams.rules.fixed_offsets {
            true => self.large_checks().fixed_choice(name, choices),
            false => ((bits & 0xff_ffff) as usize * choices) >> 24,
        };
        let ((lead, gap), step) = (self.lead_and_gap(plan), align.max(page));
        let first = round_up(span.start + lead, step);
        let first_page = first + choose(span.start, plan.chance, gap.div_ceil(step)) * step;
        let is_at_the_end = match self.options.guard_side {
            GuardSide::Random => choose(span.start + 1, plan.chance >> 40, 2) == 0,
            side => side == GuardSide::After,
        };
        let in_page = match plan.in_page {
            Some(in_page) => in_page,
            None if align >= page || (plan.is_snug && !is_at_the_end) => 0,
            None if plan.is_snug => {
                let align = usize::from(self.options.guard_align).max(1 << plan.request.align_log);
                round_down(round_up(size, page) - size, align)
            }
            // Under fixed offsets, pages that move between a partition's extents must still fit.
            None => {
                choose(
                    plan.request.partition as usize,
                    plan.chance >> 24,
                    page / align,
                ) * align
            }
        };
        let start = first_page + in_page;
        let mut open = self.pages_for(Block { start, size }, plan.is_snug);
        open.len = open.len.max(plan.least_open);
        (Block { start, size }, open)
    }

    /// The pages to open for `block`. A snug one has only as much canary as fits before its guard.
    pub(super) fn pages_for(&self, block: Block, is_snug: bool) -> Span {
        let canary = if is_snug { 0 } else { CANARY_LEN };
        Span::between(block.start, block.end() + canary).outer_pages(self.page)
    }

    #[inline(never)]
    fn place_apart(&self, plan: Plan, len: usize, access: Access) -> Option<Held> {
        let mut held = self.spare_record()?;
        let mut regions = self.regions();
        let map_open = |span| pages::map_at(self.place(plan, span).1, access).ok();
        let Some(span) = regions.place_apart(len, map_open) else {
            drop(regions);
            self.shelve_record(held);
            return None;
        };
        let (block, open) = self.place(plan, span);
        held.extent = Extent::new(span, plan.request.partition, true);
        held.extent.note_mapped(open, self.guards);
        held.record.set_block(block);
        // SAFETY: the span has just been found, and the entry says what its record is.
        unsafe { regions.assign(span, Entry::new(held.record, Entry::LARGE)) };
        Some(held)
    }

    #[inline(never)]
    fn carve(&self, local: &mut Local, plan: Plan, len: usize) -> Option<Held> {
        let mut held = self.spare_record()?;
        let carved = self.regions().carve(len);
        let Some(span) = carved else {
            self.shelve_record(held);
            return None;
        };
        let (block, open) = self.place(plan, span);
        held.extent = Extent::new(span, plan.request.partition, false);
        held.record.set_block(block);
        // SAFETY: the span has just been carved, so opening it cannot fail.
        unsafe {
            held.extent
                .open_carved(open, self.guards, &mut local.random);
            (self.regions()).assign(
                span,
                Entry::new(held.record, Entry::LARGE | Entry::IN_REGION),
            );
        }
        Some(held)
    }

    /// Opens an extent that has served the partition before.
    #[inline(never)]
    fn reopen(
        &self,
        local: &mut Local,
        plan: Plan,
        kind: (usize, bool),
        access: Access,
    ) -> Option<Held> {
        let mut held = self.draw_extent(local, plan.request.partition, kind)?;
        let (block, open) = self.place(plan, held.extent.span);
        let is_open = match held.extent.is_apart {
            true => pages::map_at(open, access) == Ok(true),
            // SAFETY: the extent is held, and closed.
            false => unsafe {
                held.extent
                    .open_carved(open, self.guards, &mut local.random)
            }
            .is_some(),
        };
        if !is_open {
            self.pool_extent(held);
            return None;
        }
        if held.extent.is_apart {
            held.extent.note_mapped(open, self.guards);
        }
        held.record.set_block(block);
        Some(held)
    }

    /// Makes the pages of a freed block inaccessible, and its word free.
    ///
    /// # Safety
    /// The block has been given up.
    #[inline(never)]
    pub(super) unsafe fn close_extent(&self, local: &mut Local, held: &mut Held) {
        held.word = held.word.with(held.word.state_when_freed());
        // SAFETY: the extent is held, and has no block.
        unsafe {
            // A kernel that ignores hints would offer the addresses again before their wait is over.
            if held.extent.span.len > LONGEST_KEPT && self.regions().can_own_unmapped() {
                self.unmap_carved(held);
            }
            if held.extent.close(self.guards, &mut local.random).is_none() {
                held.word = held.word.with(crate::heap::slot::State::Retired);
            }
        }
    }

    /// Turns a carved extent into a closed one that lies apart, if that can be done.
    ///
    /// # Safety
    /// It has no block.
    pub(super) unsafe fn unmap_carved(&self, held: &mut Held) {
        if !held.extent.is_apart {
            let (mut regions, span) = (self.regions(), held.extent.span);
            let keeps_address = held.extent.partition == 0 || regions.can_own_unmapped();
            if keeps_address && regions.can_unmap(span) {
                let heir = match regions.can_own_unmapped() {
                    true => Entry::new(held.record, Entry::LARGE),
                    false => Entry::NOBODY,
                };
                // SAFETY: the span is the held record's.
                unsafe { regions.unmap(span, heir) };
                held.extent.note_unmapped(self.guards);
            }
        }
    }
}
