//! A large block inherits nothing from the one before, whatever the program did to its pages.

mod support;

use support::{SIGABRT, cases_succeed, scenario};

/// Each case runs while mappings are plentiful, after `mallopt`, and once mappings have run short.
macro_rules! in_every_state {
    ($($case:ident,)*) => {$(
        #[test]
        fn $case() {
            for (state, options) in [
                ("plain", ""),
                ("plain", "preset=fast"),
                ("plain", "preset=strict"),
                ("plain", "preset=debug"),
                ("pinned", ""),
                ("crowded", ""),
                ("crowded", "guard_markers=off"),
            ] {
                let case = scenario("pages.c", stringify!($case)).arg(state);
                assert_eq!(case.options(options).succeeds().stderr, "");
            }
        }
    )*};
}

in_every_state! {
    a_file_is_left_alone,
    a_shared_segment_is_left_alone,
    a_lock_ends_with_its_block,
    advice_ends_with_its_block,
    protection_ends_with_its_block,
    markers_end_with_their_block,
    discarding_is_no_overflow,
    resizing_among_many_blocks_copies_little,
    pages_stay_put_after_mallopt,
}

cases_succeed!(
    "pages.c",
    ["", "preset=fast", "guard_markers=off"],
    [
        barely_used_buffers_fault_little,
        sector_aligned_pages_waste_little,
        a_huge_alignment_costs_nothing,
        address_space_goes_back,
    ]
);

/// `free` reserves a new place, removes any guard markers of the program's, joins the tail and moves
/// the pages. `malloc` covers the tail.
#[needs::test(native, strace)]
fn a_recycled_block_takes_five_system_calls() {
    let traced = scenario("pages.c", "recycle_between_marks").under(&["strace"]);
    let trace = traced.succeeds().stderr;
    let calls = trace.split("getppid").nth(1).unwrap().lines().skip(1);
    // A guess at a place may be taken, and the address map may need another leaf.
    assert!((5000..5020).contains(&calls.count()), "{trace}");
}

#[test]
fn a_former_address_is_the_programs_once_it_maps_it() {
    let case = |maps: u8| scenario("pages.c", "a_former_address_is_the_programs").arg(maps);
    assert_eq!(case(1).succeeds().stderr, "");
    case(0).dies(SIGABRT, "use after free");
}

#[test]
fn zeroes_past_a_page_aligned_block_are_reported() {
    for (size, resized) in [
        (200_000, 0),
        (1 << 20, 0),
        (1 << 20, 900_000),
        (200_000, 3_000_000),
    ] {
        let case = scenario("pages.c", "clear_an_aligned_block")
            .arg(size)
            .arg(resized);
        case.clone().arg(0).succeeds();
        for excess in [1, 8, 100] {
            case.clone().arg(excess).dies(SIGABRT, "heap overflow");
        }
    }
}

#[needs::test(native)]
fn advice_does_not_hide_an_overflow() {
    let case = scenario("pages.c", "fill_an_advised_blocks_last_page");
    case.clone().arg(0).succeeds();
    case.arg(1).dies(SIGABRT, "heap overflow");
}
