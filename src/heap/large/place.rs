//! Finding an extent for a block, and the block's place in it.

use core::sync::atomic::Ordering::Relaxed;

use super::Purpose;
use super::extent::Extent;
use super::idle::{self, SPARE, pool_key};
use super::record::Held;
use crate::heap::cache::Local;
use crate::heap::class::{ALIGN, CANARY_LEN};
use crate::heap::space::{Cover, Entry, GRANULE};
use crate::heap::{Block, Heap, Request};
use crate::settings::GuardSide;
use crate::sys::pages::{self, Access, Span, round_down, round_up};

/// An extent has room to align its block up to this. Beyond, it lies where the block is aligned.
const MOST_PADDING: usize = 16 << 20;
/// Placing an extent costs time and metadata in proportion to its length, even if it then cannot be
/// mapped. From this size up, the kernel is asked first.
const DOUBTFUL: usize = 1 << 32;
/// A partition's extents of one length are drawn from enough to fill this, if `entropy` asks.
const CANDIDATE_BYTES: usize = 2 << 30;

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
    pub heap: &'a Heap,
    pub request: Request,
    /// The bytes to map, and to leave room for after those.
    pub len: usize,
    room: usize,
    pub cover: Cover,
    /// What a new mapping allows.
    pub access: Access,
    pub is_snug: bool,
    pub is_pinned: bool,
    chance: u64,
}

impl<'a> Plan<'a> {
    pub fn new(heap: &'a Heap, local: &mut Local, request: Request, purpose: Purpose) -> Self {
        let (size, page, is_snug) = (request.size, heap.page, purpose == Purpose::Snug);
        let is_pinned = heap.shared.keeps_pages.load(Relaxed);
        let cover = match heap.guards.for_large_block(is_snug, &mut local.random) {
            _ if request.align() > MOST_PADDING => Cover::Protection,
            // A marker would drop the page that it covers.
            Cover::Markers if is_pinned => Cover::None,
            cover => cover,
        };
        // Nothing ever asks whether such a block's pages are plain, so it needs no tail.
        let is_bare = is_snug && !is_pinned && request.align() < page;
        Self {
            heap,
            request,
            len: match is_bare && cover == Cover::Protection {
                true => round_up(size, page),
                false => mapped_len(size, page),
            },
            room: match purpose {
                Purpose::Ordinary | Purpose::Snug => 0,
                _ if is_pinned || cover != Cover::Protection => size / 4,
                _ => size,
            },
            cover,
            access: Access::ReadWrite,
            is_snug,
            is_pinned,
            chance: local.random.word(),
        }
    }

    fn has_own_mapping(&self) -> bool {
        self.cover == Cover::Protection
    }

    /// Whether all of the extent is mapped.
    fn is_whole(&self) -> bool {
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
        let step = (usize::from(is_pooled) << len.ilog2()) / 4;
        round_up(len, step.max(GRANULE))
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
        let (lead, gap) = self.lead_and_gap();
        let step = self.request.align().max(self.heap.page);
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

    /// What is mapped of the extent at `span`.
    fn mapped_in(&self, span: Span) -> Span {
        match self.is_whole() {
            true => span,
            false => self.pages_in(span),
        }
    }

    /// Maps the extent of `held` again, or a new one if it has none.
    #[inline(never)]
    fn map(&self, held: &mut Held) -> Option<()> {
        let (former, len, mut regions) = (held.span, self.extent_len(), self.heap.regions());
        let map_own = |span| pages::map_at(self.mapped_in(span), self.access).ok();
        let span = match (former.len, self.has_own_mapping()) {
            (0, true) => regions.find((GRANULE, len, self.request.align()), map_own)?,
            (0, false) => regions.carve(len)?,
            (_, true) => map_own(former)?.then_some(former)?,
            (_, false) => regions.map_again(former)?.then_some(former)?,
        };
        **held = Extent::default();
        (held.span, held.mapped, held.cover) = (span, self.mapped_in(span), self.cover);
        (held.partition, held.is_pinned) = (self.request.partition, self.is_pinned);
        if self.has_own_mapping() {
            held.mappings = (2 - u8::from(self.is_snug)).max(3 * u8::from(self.is_pinned));
            self.heap.guards.count_mappings(held.mappings.into());
        }
        let tags = Entry::LARGE | (usize::from(!self.has_own_mapping()) * Entry::IN_REGION);
        // SAFETY: the span has just been mapped, and the entry says what its record is.
        unsafe { regions.assign(span, Entry::new(held.record, tags)) };
        Some(())
    }

    /// Passes `held` on if its extent suits the alignment and is mapped, or can be.
    fn adopt(&self, mut held: Held<'a>) -> Option<Held<'a>> {
        let suits = held.span.len == 0 || self.pages_in(held.span).end() <= held.span.end();
        if suits && (held.mapped.len > 0 || self.map(&mut held).is_some()) {
            return Some(held);
        }
        // SAFETY: it came from a pool, or is new.
        unsafe { held.pool() };
        None
    }

    /// Draws from the extents of this kind that are mapped, or from those that are not.
    fn draw(&self, local: &mut Local, is_mapped: bool) -> Option<Held<'a>> {
        let (heap, len) = (self.heap, self.extent_len());
        let key = pool_key(self.request.partition, len, is_mapped);
        let most = (1 << heap.options.entropy).min(heap.seams.rules.most_candidates[0]);
        let most = if is_mapped || key == SPARE { 1 } else { most };
        let least = (CANDIDATE_BYTES / len).clamp(1, most);
        self.adopt(idle::draw(heap, local, key, least)?)
    }

    /// A mapped extent, which is closed or else has `access`.
    pub fn find_extent(&self, local: &mut Local) -> Option<Held<'a>> {
        (self.len < DOUBTFUL || pages::would_grant(self.len)).then_some(())?;
        (self.is_whole().then(|| self.draw(local, true)).flatten())
            .or_else(|| self.draw(local, false))
            .or_else(|| self.adopt(idle::new_record(self.heap)?))
    }
}
