//! Making pages inaccessible, and keeping within the kernel's limit on mappings.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::heap::crypto::Random;
use crate::sys::pages::{self, Access, Advice, Span};

/// Under half of the kernel's default `vm.max_map_count`. The rest is the program's.
const MAPPING_BUDGET: usize = 30_000;
/// Tools that read a process stumble over markers. So guards use them only from here, just short of
/// where they would thin out.
const MARKERS_FROM: usize = MAPPING_BUDGET / 2 - 500;
/// Large blocks have a share beyond that.
const LARGE_BLOCKS_UNTIL: usize = MAPPING_BUDGET / 4 * 3;

/// How a span was made inaccessible.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Cover {
    /// Guard markers in the page table, which cost no mapping.
    Markers,
    /// `PROT_NONE`, which costs two.
    Protection,
    /// It could not be.
    #[default]
    None,
}

pub(crate) struct Guards {
    /// `None` for only where guards would thin out.
    use_markers: Option<bool>,
    mappings: AtomicUsize,
    pub placed: AtomicUsize,
    pub skipped: AtomicUsize,
}

impl Guards {
    pub const fn new(use_markers: Option<bool>) -> Self {
        Self {
            use_markers,
            mappings: AtomicUsize::new(0),
            placed: AtomicUsize::new(0),
            skipped: AtomicUsize::new(0),
        }
    }

    /// Whether the next guards are to be markers. Asked afresh for each job, since a program may
    /// enter a sandbox at any time.
    pub fn markers_work(&self) -> bool {
        let are_needed = self.mappings.load(Relaxed) >= MARKERS_FROM;
        self.use_markers.unwrap_or(are_needed) && pages::heeds(Advice::InstallGuard)
    }

    /// How the next large block is to be guarded. `Protection` is a mapping of its own.
    /// A snug one is small, and leaves the share of large blocks to them if it can.
    pub fn for_large_block(&self, is_snug: bool, random: &mut Random) -> Cover {
        let is_in_share = self.mappings.load(Relaxed) < LARGE_BLOCKS_UNTIL;
        match () {
            _ if (is_snug || !is_in_share) && self.markers_work() => Cover::Markers,
            _ if is_in_share || self.can_spare_mapping(random) => Cover::Protection,
            _ => Cover::None,
        }
    }

    /// Whether another mapping can be spared. Over the second half of the budget the chance falls
    /// to zero, so guards thin out rather than stop.
    pub fn can_spare_mapping(&self, random: &mut Random) -> bool {
        random.below(MAPPING_BUDGET / 2)
            < MAPPING_BUDGET.saturating_sub(self.mappings.load(Relaxed))
    }

    pub fn count_mappings(&self, change: isize) {
        self.mappings.fetch_add(change as usize, Relaxed);
    }

    /// Makes `span` inaccessible, and counts it as a guard.
    ///
    /// # Safety
    /// `span` is the caller's, and nothing relies on reaching it.
    pub unsafe fn place(&self, span: Span, markers: bool, may_map: bool) -> Cover {
        // SAFETY: the caller gives the span up.
        let cover = unsafe {
            if markers && pages::install_guard(span).is_ok() {
                Cover::Markers
            } else if may_map && pages::protect(span, Access::None).is_ok() {
                self.count_mappings(2);
                Cover::Protection
            } else {
                Cover::None
            }
        };
        self.count_guards(1, cover != Cover::None);
        cover
    }

    pub fn count_guards(&self, count: usize, placed: bool) {
        if placed { &self.placed } else { &self.skipped }.fetch_add(count, Relaxed);
    }
}
