//! How large a pool's buffers are.

use crate::ledger::{ALIGN, Classes};
use crate::settings::{Options, Quarantine, Sites};
use crate::slot::PoolKey;

/// The most slots that pass to or from the ledger at once.
pub(crate) const MAX_BATCH: usize = 64;
pub(crate) const FREES_WHILE_YOUNG: u8 = 24;
const YOUNG_BATCH: usize = 4;
const BATCH_BYTES: usize = 16 << 10;
const FEWEST_CANDIDATES: usize = 8;
/// Under `sites=exact` there are thousands of pools, and an address never changes its type.
const MOST_CANDIDATES_FOR_ONE_SITE: usize = 64;
/// A quarantine given in frees holds for blocks up to this size, and shrinks in proportion above.
const FULL_QUARANTINE_SIZE: usize = 128;

/// How much use a pool has seen. Its buffer grows with that, as most pools see very little.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Age {
    /// It has had no more than `FREES_WHILE_YOUNG`, so a wait of that many holds back every one.
    Young,
    Grown,
    /// A thread has taken it for its own.
    Busy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    /// How many slots a draw chooses among.
    pub candidates: usize,
    /// How many later frees a freed slot waits for.
    pub wait: usize,
    pub batch: usize,
}

impl Shape {
    pub fn new(key: PoolKey, age: Age, options: &Options, classes: &Classes) -> Self {
        let slot_size = key.class.slot_size();
        let addresses = 1_usize << options.entropy;
        let offsets = classes.common_room(key.class) / ALIGN + 1;
        let mut candidates = (options.pool_bytes / slot_size)
            .max(FEWEST_CANDIDATES)
            .min(addresses)
            .max(addresses.div_ceil(offsets));
        let mut batch = (BATCH_BYTES / slot_size).clamp(1, MAX_BATCH);
        if options.sites == Sites::Exact {
            let most = match age {
                Age::Busy => MOST_CANDIDATES_FOR_ONE_SITE,
                _ => FEWEST_CANDIDATES,
            };
            (candidates, batch) = (candidates.min(most), batch.min(most));
        }
        let quarter = candidates.div_ceil(4);
        let mut wait = match options.quarantine {
            Quarantine::Off => 0,
            Quarantine::Auto => quarter,
            Quarantine::Frees(frees) => {
                let fit = classes.fit(FULL_QUARANTINE_SIZE);
                let full = fit.map_or(slot_size, |fit| fit.class.slot_size().min(slot_size));
                (frees as usize * full / slot_size).max(quarter.min(frees as usize))
            }
        };
        if age == Age::Young {
            (wait, batch) = (wait.min(FREES_WHILE_YOUNG.into()), batch.min(YOUNG_BATCH));
        }
        Self {
            candidates,
            wait,
            batch,
        }
    }
}
