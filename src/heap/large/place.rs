//! Finding an extent for a block, and the block's place in it.

use core::sync::atomic::Ordering::Relaxed;

use super::extent::Extent;
use super::record::Held;
use super::{LargeBlocks, Purpose};
use crate::heap::cache::Local;
use crate::heap::class::{ALIGN, CANARY_LEN};
use crate::heap::space::{Cover, Entry, GRANULE};
use crate::heap::{Block, Heap, Request};
use crate::settings::GuardSide;
use crate::sys::apart;
use crate::sys::pages::{self, Access, Span, round_down, round_up};

/// An extent has room to align its block up to this. Beyond, it lies where the block is aligned.
const MOST_PADDING: usize = 16 << 20;
/// Placing an extent costs time and metadata in proportion to its length, even if it then cannot be
/// mapped. From this size up, the kernel is asked first.
const DOUBTFUL: usize = 1 << 32;

/// The pages to open for `block`. A snug one has only as much canary as fits before its guard.
pub(super) fn open_pages(block: Block, is_snug: bool, page: usize) -> Span {
    let canary = if is_snug { 0 } else { CANARY_LEN };
    Span::between(block.start, block.end() + canary).outer_pages(page)
}

/// An even number of pages that hold `size` bytes at any offset, their canary and a tail.
pub(super) fn mapped_len(size: usize, page: usize) -> usize {
    round_up(size + CANARY_LEN + 3 * page, 2 * page)
}

/// What decides a block's extent, and its place there.
pub(super) struct Plan<'a> {
    heap: &'a Heap,
    pub request: Request,
    /// The bytes to map, and to leave room for after those.
    pub len: usize,
    room: usize,
    pub cover: Cover,
    pub is_snug: bool,
    pub is_pinned: bool,
    chance: u64,
}

impl<'a> Plan<'a> {
    pub fn new(heap: &'a Heap, local: &mut Local, request: Request, purpose: Purpose) -> Self {
        let (size, page, is_snug) = (request.size, heap.page, purpose == Purpose::Snug);
        let cover = match request.align() > MOST_PADDING {
            true => Cover::Protection,
            false => heap.guards.for_large_block(is_snug, &mut local.random),
        };
        let is_pinned = !is_snug && heap.shared.keeps_pages.load(Relaxed);
        Self {
            heap,
            request,
            // Nothing ever asks whether such a block's pages are plain, so it needs no tail.
            len: match is_snug && request.align() < page && cover == Cover::Protection {
                true => round_up(size, page),
                false => mapped_len(size, page),
            },
            room: match purpose {
                Purpose::Ordinary | Purpose::Snug => 0,
                _ if is_pinned || cover != Cover::Protection => size / 4,
                _ => size,
            },
            cover,
            is_snug,
            is_pinned,
            chance: local.random.word(),
        }
    }

    fn has_own_mapping(&self) -> bool {
        self.cover == Cover::Protection
    }

    /// Whether all of the extent is mapped.
    pub fn is_whole(&self) -> bool {
        self.is_pinned || !self.has_own_mapping()
    }

    /// The guard before a block, and the range of its start: four times the places of `entropy`.
    fn lead_and_gap(&self) -> (usize, usize) {
        let (page, is_short) = (self.heap.page, self.is_snug || self.is_pinned);
        let gap = (ALIGN << (self.heap.options.entropy + 2)).max(page);
        (if is_short { page } else { GRANULE }, gap)
    }

    /// Extents that may be used again come in four lengths to a doubling.
    fn extent_len(&self) -> usize {
        let ((lead, gap), padding) = (self.lead_and_gap(), self.request.align().min(MOST_PADDING));
        let len = lead + gap + padding + self.len + self.room;
        let is_pooled = self.is_whole() || self.request.partition != 0;
        round_up(
            len,
            GRANULE.max((usize::from(is_pooled) << len.ilog2()) / 4),
        )
    }

    /// One of `choices`, by some bits of the chance, or under fixed offsets by `name`.
    fn choose(&self, name: usize, first_bit: u32, choices: usize) -> usize {
        match self.heap.seams.rules.fixed_offsets {
            true => super::checks(self.heap).fixed_choice(name, choices),
            false => (((self.chance >> first_bit) & 0xff_ffff) as usize * choices) >> 24,
        }
    }

    /// Where the block's pages and tail go in the extent at `span`.
    fn pages_in(&self, span: Span) -> Span {
        let ((lead, gap), step) = (
            self.lead_and_gap(),
            self.request.align().max(self.heap.page),
        );
        let first = round_up(span.start + lead, step);
        let start = first + self.choose(span.start, 0, gap.div_ceil(step)) * step;
        Span::between(start, start + self.len)
    }

    /// The block in an extent that is mapped.
    pub fn block_in(&self, extent: &Extent) -> Block {
        let (request, page, options) = (self.request, self.heap.page, &self.heap.options);
        let (size, align) = (request.size, request.align());
        let is_at_the_end = || match options.guard_side {
            GuardSide::Random => self.choose(extent.span.start + 1, 40, 2) == 0,
            side => side == GuardSide::After,
        };
        let offset = if align >= page || (self.is_snug && !is_at_the_end()) {
            0
        } else if self.is_snug {
            let align = usize::from(options.guard_align).max(1 << request.align_log);
            round_down(round_up(size, page) - size, align)
        } else {
            // Under fixed offsets, a block that moves between a partition's extents must still fit.
            self.choose(request.partition as usize, 24, page / align) * align
        };
        let start = match extent.mapped == extent.span {
            true => self.pages_in(extent.span).start + offset,
            false => extent.mapped.start + offset,
        };
        Block { start, size }
    }

    /// Makes `extent` the one at `span`, with a mapping of its own. False if something is in the way.
    #[inline(never)]
    fn map(&self, extent: &mut Extent, span: Span, access: Access) -> Option<bool> {
        let mapped = match self.is_pinned {
            true => span,
            false => self.pages_in(span),
        };
        let is_mapped = pages::map_at(mapped, access).ok()?;
        if is_mapped {
            self.describe(extent, span, mapped);
            extent.mappings = 2 + u8::from(self.is_pinned) - u8::from(self.is_snug);
            self.heap.guards.count_mappings(extent.mappings.into());
        }
        Some(is_mapped)
    }

    /// False if a pooled extent has been unmapped since, or does not suit a huge alignment.
    fn reuse(&self, extent: &mut Extent, is_mapped: bool, access: Access) -> bool {
        (extent.mapped.len > 0) == is_mapped
            && self.pages_in(extent.span).end() <= extent.span.end()
            && (is_mapped || self.map(extent, extent.span, access) == Some(true))
    }

    /// Gives a record that has no extent a new one.
    #[inline(never)]
    fn place(&self, held: &mut Held, access: Access) -> Option<()> {
        let (extent, len, mut regions) = (&mut held.extent, self.extent_len(), self.heap.regions());
        let (span, tags) = if self.has_own_mapping() {
            let map = |span| self.map(extent, span, access);
            (
                regions.place_apart(len, self.request.align(), map)?,
                Entry::LARGE,
            )
        } else {
            let span = regions.carve(len)?;
            self.describe(extent, span, span);
            (span, Entry::LARGE | Entry::IN_REGION)
        };
        // SAFETY: the span has just been found, and the entry says what its record is.
        unsafe { regions.assign(span, Entry::new(held.record, tags)) };
        Some(())
    }

    fn describe(&self, extent: &mut Extent, span: Span, mapped: Span) {
        *extent = Extent::default();
        (extent.span, extent.mapped, extent.cover) = (span, mapped, self.cover);
        (extent.partition, extent.is_pinned) = (self.request.partition, self.is_pinned);
    }
}

impl LargeBlocks {
    /// Unless one is `found` already, finds a mapped extent for `plan`, which is closed or else has
    /// `access`. Returning it would take more stack.
    #[inline(always)]
    pub(super) fn find_extent(
        &self,
        local: &mut Local,
        plan: &Plan,
        access: Access,
        found: &mut Option<Held>,
    ) {
        let heap = plan.heap;
        if found.is_some() || (plan.len >= DOUBTFUL && !pages::would_grant(plan.len)) {
            return;
        }
        for (is_mapped, suits) in [(true, plan.is_whole()), (false, plan.has_own_mapping())] {
            let kind = (plan.request.partition, plan.extent_len(), is_mapped);
            if suits && found.is_none() {
                apart(|| *found = self.draw(heap, local, kind));
                self.keep_if(heap, found, |held| {
                    plan.reuse(&mut held.extent, is_mapped, access)
                });
            }
        }
        if found.is_none() {
            apart(|| *found = self.spare_record(heap));
            self.keep_if(heap, found, |held| plan.place(held, access).is_some());
        }
    }

    #[inline(always)]
    fn keep_if(
        &self,
        heap: &Heap,
        found: &mut Option<Held>,
        serves: impl FnOnce(&mut Held) -> bool,
    ) {
        if !found.as_mut().is_none_or(serves) {
            apart(|| found.take().map(|held| self.pool(heap, held)));
        }
    }
}
