//! What a heap remembers of its faults: how many there were, and which were printed lately.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

use super::{Report, hash};

const REPORTS_A_MINUTE: usize = 32;

/// Lives among the metadata, where a stray write cannot aim at the hook. One thread reports at a
/// time.
#[derive(Default)]
pub(crate) struct Journal {
    /// Null, or a `fn(&Report)`.
    pub hook: AtomicPtr<()>,
    /// What the hook needs: for C, the function that it is to call.
    pub hook_data: AtomicPtr<()>,
    pub faults: AtomicUsize,
    /// Faults that were not printed, and not yet owned up to.
    pub withheld: AtomicUsize,
    minute: AtomicU32,
    /// The fingerprints of this minute's reports. Zero is a vacancy.
    printed: [AtomicU32; REPORTS_A_MINUTE],
}

impl Journal {
    /// Whether to print `report`. A repeat is withheld, so that a busy bug cannot hide a rare one.
    pub fn admits(&self, report: &Report, seconds: u64) -> bool {
        let minute = (seconds / 60) as u32;
        if self.minute.swap(minute, Relaxed) != minute {
            self.printed.iter().for_each(|it| it.store(0, Relaxed));
        }
        let fingerprint = fingerprint(report);
        let place = (self.printed.iter()).find(|it| [0, fingerprint].contains(&it.load(Relaxed)));
        let is_new = place.is_some_and(|place| place.swap(fingerprint, Relaxed) == 0);
        self.withheld.fetch_add(usize::from(!is_new), Relaxed);
        is_new
    }

    pub fn forget_reports(&self) {
        self.withheld.store(0, Relaxed);
        self.printed.iter().for_each(|it| it.store(0, Relaxed));
    }
}

/// Stands for what the signature does, and is cheaper.
fn fingerprint(report: &Report) -> u32 {
    let marks = match (report.fault.late_mark(), &report.allocated) {
        (None, _) => report.detected.frames(),
        (Some(_), Some(allocated)) => allocated.frames(),
        (Some(mark), None) => &[mark],
    };
    (hash(report.fault.kind as usize, marks) >> 32) as u32 | 1
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::{Fault, FaultKind, Trace};

    fn report(kind: FaultKind, instruction: usize) -> Report {
        Report {
            fault: Fault::new(kind, 16, None),
            detected: Trace::new(1, [instruction].into_iter()),
            allocated: None,
            freed: None,
            time: Default::default(),
        }
    }

    #[test]
    fn prints_each_fault_once_a_minute_up_to_a_limit() {
        let journal = Journal::default();
        let admitted =
            |kind, instruction, seconds| journal.admits(&report(kind, instruction), seconds);
        assert!(admitted(FaultKind::DoubleFree, 0x1000, 60));
        assert!(!admitted(FaultKind::DoubleFree, 0x1000, 119));
        assert!(admitted(FaultKind::Overflow, 0x1000, 119));
        assert!(admitted(FaultKind::DoubleFree, 0x1000, 120));

        let others = (1..=100).filter(|n| admitted(FaultKind::DoubleFree, 0x1000 + n, 120));
        assert_eq!(others.count(), REPORTS_A_MINUTE - 1);
        assert_eq!(journal.withheld.load(Relaxed), 102 - REPORTS_A_MINUTE);
    }
}
