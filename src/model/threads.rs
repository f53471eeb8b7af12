//! Real threads on one heap. They pass blocks to each other, while one more inspects and releases.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;
use std::sync::Mutex;
use std::thread;
use std::vec::Vec;

use super::block::Owned;
use super::calls::{self, Process};
use super::script::is_available;
use crate::heap::crypto::Random;
use crate::heap::slot::Family;
use crate::heap::{Cache, Request};
use crate::process::runtime::Runtime;
use crate::settings::Options;

const WORKERS: u8 = 3;
const CALLS: usize = 1500;

type Board = [Mutex<Option<Owned>>; 32];

fn request(random: &mut Random) -> Request {
    let most = [64, 64, 600, 600, 9000, 40_000, 300_000, 700_000][random.below(8)];
    let request = Request::new(random.below_wide(most)).zeroed_if(random.below(4) == 0);
    match random.below(8) {
        0 => request.aligned(32 << random.below(9)),
        1 => request.partition(1),
        _ => request,
    }
}

/// Replaces `old` with a new block, by `realloc` or by `free` and `malloc`.
fn replace(runtime: &Runtime, cache: &mut Cache, old: Option<Owned>, random: &mut Random) -> Owned {
    let (mut request, mut kept) = (request(random), None);
    if let Some(mut old) = old {
        old.assert_unchanged();
        match random.below(4) {
            0 => (request, kept) = (Request::new(request.size), Some(old)),
            // SAFETY: the block is given up.
            _ => unsafe { runtime.free(cache, old.start, old.expected()) },
        }
    }
    let served = match kept {
        // SAFETY: the block is given up.
        Some(old) => unsafe { calls::resize(runtime, cache, old.start, old.expected(), request) },
        None => runtime.allocate(cache, request),
    };
    let mut block = Owned {
        start: served.unwrap().addr().get(),
        request,
        family: Family::Malloc,
        dense: false,
        filler: 1 + random.below(255) as u8,
        resized: kept.is_some(),
        protected: false,
        wiped: false,
    };
    assert!(kept.is_none_or(|old| old.holds(old.filler, block.start, request.size)));
    assert!(!request.zeroed || block.holds(0, block.start, request.size));
    block.fill();
    block.set_protected(random.below(8) == 0);
    block
}

fn work(runtime: &Runtime, board: &Board, seed: u8) {
    let (_unlocked, mut random) = (runtime.unlock(), Random::new([seed; 32]));
    for _ in 0..3 {
        let cache = runtime.heap.take_cache().unwrap();
        for _ in 0..CALLS / 3 {
            let mut place = board[random.below(board.len())].lock().unwrap();
            *place = Some(replace(runtime, cache, place.take(), &mut random));
        }
        assert_eq!(calls::take(&mut runtime.heap.retire_cache(cache)), []);
    }
}

fn meddle(runtime: &Runtime, is_over: &AtomicBool) {
    let (_unlocked, heap) = (runtime.unlock(), &runtime.heap);
    let cache = heap.take_cache().unwrap();
    for turn in (0..).take_while(|_| !is_over.load(Relaxed)) {
        match turn % 16 {
            0 => assert_eq!(heap.faults().next(), None),
            odd if odd % 2 == 1 => _ = heap.trim(cache),
            _ => _ = heap.reclaim(cache),
        }
        thread::yield_now();
    }
    assert_eq!(calls::take(&mut heap.retire_cache(cache)), []);
}

#[test]
fn threads_that_share_blocks_with_an_inspector_get_no_report() {
    let settings = [
        "",
        "preset=fast,quarantine=off,on_error=log",
        "poison=on,sample=9,guard_markers=off",
        "sweep=on",
        "metadata=pkey",
        "metadata=server",
    ];
    for text in settings {
        // Few candidates make threads meet in the same bags.
        let eager = Options::new()
            .entropy(2)
            .neighbour_interval(1)
            .patrol_interval(16);
        let options = eager.parse(text.as_bytes()).unwrap();
        if !is_available(options.metadata) {
            continue;
        }
        let process = Process::start(&options, 0).unwrap();
        let (runtime, board, is_over) =
            (&*process.runtime, &Board::default(), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| meddle(runtime, &is_over));
            let start = |seed| scope.spawn(move || work(runtime, board, seed));
            let workers = Vec::from_iter((0..WORKERS).map(start));
            let failures = workers.into_iter().filter_map(|it| it.join().err()).count();
            is_over.store(true, Relaxed);
            assert_eq!(failures, 0, "under {text}");
        });
        let live = board.iter().filter(|it| it.lock().unwrap().is_some());
        let (stats, cache) = (runtime.stats(), runtime.heap.take_cache().unwrap());
        assert_eq!(stats.live_blocks, live.count(), "under {text}");
        let (vacant_bytes, busy_bytes) = runtime.heap.audit(cache);
        assert!(
            vacant_bytes <= stats.held_bytes && busy_bytes == 0,
            "under {text}"
        );
    }
}
