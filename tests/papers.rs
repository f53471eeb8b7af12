//! The option string that the manual gives for each paper does what that paper's allocator does.
//!
//! The programs are those of `benches/experiments.py`. Every bound on a rate lies at least six
//! standard deviations from its expected value.

mod support;

use support::{Outcome, SIGABRT, Scenario};

/// The status of a probe whose bug reached another block.
const HARM: Option<i32> = Some(3);

fn options_of(paper: &str) -> &'static str {
    let row = format!("| {paper} | `");
    let mut lines = include_str!("../docs/papers.md").lines();
    let rest = lines.find_map(|line| line.strip_prefix(&row));
    rest.and_then(|rest| rest.split('`').next()).expect(paper)
}

fn probe(options: &str, file: &str, case: &str, numbers: &[usize]) -> Scenario {
    let scenario = support::scenario(&format!("../../benches/probes/{file}"), case);
    numbers
        .iter()
        .fold(scenario.options(options), Scenario::arg)
}

fn figures(scenario: Scenario) -> Vec<f64> {
    let printed = scenario.succeeds().stdout;
    let words = printed.split_whitespace();
    words.filter_map(|word| word.parse().ok()).collect()
}

#[track_caller]
fn stops(options: &str, bug: &str, report: &str) {
    let scenario = probe(options, "bugs.c", bug, &[]);
    scenario.clone().arg("control").succeeds();
    scenario.dies(SIGABRT, report);
}

/// Requires `least` bits of choice among slots, for each size in each of four phases.
#[track_caller]
fn draws_among_slots(options: &str, sizes: &[usize], least: f64) {
    const DRAWS: usize = 600;
    let numbers = [&[DRAWS], sizes].concat();
    let readings = figures(probe(options, "entropy.c", "phases", &numbers));
    assert_eq!(readings.len(), 4 * sizes.len() * 3);
    for size_address_slot in readings.chunks(3) {
        assert!(size_address_slot[2] > least - 0.5, "{readings:?}");
    }
}

#[test]
fn freeguard_checks_frees_and_canaries_and_draws_among_four() {
    let options = options_of("FreeGuard");
    stops(options, "double_free", "double free");
    stops(options, "free_static", "invalid free");
    stops(options, "off_by_one", "overflow");
    draws_among_slots(options, &[100], 2.0);
}

#[test]
fn freeguard_takes_a_fresh_slot_once_in_32_calls() {
    let fresh = |options: &str| {
        let case = support::scenario("defences.c", "count_fresh_slots");
        figures(case.arg(8).arg(0).arg(6400).options(options))[0]
    };
    let options = options_of("FreeGuard");
    assert!((fresh(options) - 200.0).abs() < 90.0);
    assert!(fresh(&format!("{options},fresh_interval=off")) < 20.0);
}

#[test]
fn guarder_and_freeguard_check_neighbours_in_that_very_free() {
    let case = support::scenario("defences.c", "overflow_beside_one_free").arg(100);
    for options in ["Guarder", "FreeGuard"].map(options_of) {
        let run = |guilty, options: &str| case.clone().arg(guilty).arg(2000).options(options);
        run(0, options).succeeds();
        run(1, options).dies(SIGABRT, "heap overflow");
        run(1, &format!("{options},check_at_free=off")).succeeds();
    }
}

#[test]
fn guarder_has_ten_bits_at_every_size_in_every_phase() {
    draws_among_slots(options_of("Guarder"), &[16, 1000, 4096, 30_000], 10.0);
}

#[test]
fn guarder_has_its_shares_of_guards_and_unused_slots_without_a_period() {
    let describe = |case, numbers| figures(probe(options_of("Guarder"), "layout.c", case, numbers));
    let (guards, unused) = (
        describe("guards", &[100, 400_000]),
        describe("unused", &[400_000]),
    );
    assert!((guards[0] - 0.1).abs() < 0.025, "{guards:?}");
    assert!((unused[0] - 0.125).abs() < 0.01, "{unused:?}");
    // How often one is found at the likeliest distance from another.
    assert!(guards[1].max(unused[1]) < 0.25, "{guards:?} {unused:?}");
}

#[test]
fn s2malloc_detects_repeated_writes_at_the_published_rates() {
    const RUNS: usize = 300;
    let options = options_of("S2malloc");
    for (strategy, published) in [("one_pointer", 64), ("fresh_pointers", 95)] {
        let attack = probe(options, "dangling.c", strategy, &[1, 500]);
        let outcomes = (0..RUNS).map(|_| attack.clone().output());
        let detected = |outcome: &Outcome| outcome.signal() == Some(SIGABRT);
        let count = outcomes.filter(detected).count();
        assert!(count * 100 >= published * RUNS, "{strategy}: {count}");
    }
}

#[test]
fn s2malloc_shifts_every_size() {
    for size in [9, 16, 24, 64, 104, 1000, 20_000] {
        let shifts = support::scenario("defences.c", "is_shifted");
        let shifts = shifts.arg(size).arg(1).arg(5000);
        let options = options_of("S2malloc");
        shifts.clone().options(options).succeeds();
        let unshifted = shifts.options(&format!("{options},offset_reserve=0"));
        let outcome = unshifted.output();
        assert!(outcome.stderr.contains("expected overlaps"), "{outcome}");
    }
}

#[test]
fn cling_keeps_a_freed_address_from_other_call_sites() {
    let options = options_of("Cling");
    let spray = |options: &str| probe(options, "bugs.c", "write_after_spray", &[]);
    spray(options).succeeds();
    let without_pools = spray(&format!("{options},sites=off")).output();
    assert_eq!(without_pools.status.code(), HARM, "{without_pools}");
}

#[test]
fn heap_server_checks_frees_and_recycles_among_sixteen() {
    let options = options_of("Heap Server");
    stops(options, "double_free", "double free");
    stops(options, "free_static", "invalid free");
    let bits = figures(probe(options, "entropy.c", "guesses", &[100]));
    assert!(bits[0] > 3.5, "{bits:?}");
}
