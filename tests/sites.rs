//! Call sites keep their addresses to themselves, and finding them never harms a program.

mod support;

use std::collections::HashSet;

use support::{SIGABRT, Scenario, command, program, scenario};

const EXACT: &str = "sites=exact";
const OFF: &str = "sites=off";

fn overlaps(case: &Scenario, options: &str) -> usize {
    let outcome = case.clone().options(options).succeeds();
    outcome.stdout.trim().parse().unwrap()
}

#[track_caller]
fn assert_kept_apart(case: Scenario) {
    assert_eq!(overlaps(&case, EXACT), 0, "{case:?}");
    assert_ne!(overlaps(&case, OFF), 0, "{case:?}");
}

fn assert_wrappers_seen_through(flags: &[&str]) {
    let program = program("sites.cc").flags(flags);
    for case in [
        "direct",
        "operator_new",
        "wrapper",
        "four_wrappers",
        "varying_frame",
        "large_frame",
        "duplicated_string",
    ] {
        assert_kept_apart(program.case(case));
    }
}

#[test]
fn no_buffer_lands_on_a_freed_vtable_without_frame_pointers() {
    assert_wrappers_seen_through(&["-O2", "-fomit-frame-pointer"]);
}

#[test]
fn no_buffer_lands_on_a_freed_vtable_with_frame_pointers() {
    assert_wrappers_seen_through(&["-O0", "-fno-omit-frame-pointer", "-no-pie"]);
}

#[test]
fn every_entry_point_knows_its_caller() {
    let run = |options| {
        scenario("sites.cc", "entry_points")
            .options(options)
            .succeeds()
            .stdout
    };
    let (exact, off) = (run(EXACT), run(OFF));
    assert_eq!(exact, "0\n".repeat(9));
    assert!(off.lines().all(|overlaps| overlaps != "0"), "{off}");
}

#[test]
fn threads_agree_on_sites() {
    assert_kept_apart(scenario("sites.cc", "threads"));
}

#[test]
fn wrappers_hide_sites_until_a_second_size_and_beyond_a_depth_of_four() {
    for case in ["wrapper_of_one_size", "five_wrappers"] {
        assert_ne!(overlaps(&scenario("sites.cc", case), EXACT), 0, "{case}");
    }
}

#[test]
fn large_blocks_stay_with_their_site() {
    for size in [100_000, 300_000, 3 << 20] {
        assert_kept_apart(scenario("sites.cc", "large_blocks").arg(size));
    }
}

#[test]
fn a_site_reuses_its_addresses_field_upon_field() {
    for size in [64, 1000, 5000] {
        let case = scenario("sites.cc", "same_site").arg(size);
        assert_ne!(overlaps(&case, EXACT), 0, "{size}");
    }
}

#[test]
fn a_grown_block_stays_with_its_site() {
    assert_kept_apart(scenario("sites.cc", "grown_by_other_site"));
    let control = scenario("sites.cc", "grown_by_same_site");
    assert_ne!(overlaps(&control, EXACT), 0);
}

#[test]
fn a_write_after_free_is_found_though_its_site_never_allocates_again() {
    for sites in [EXACT, "sites=4"] {
        let options = format!("{sites},patrol_interval=0,neighbour_interval=0");
        let case = scenario("sites.cc", "dormant_site").options(&options);
        case.clone().arg(0).succeeds();
        case.arg(1).dies(SIGABRT, "write after free");
    }
}

/// By chance, 64 sites miss one of four buckets once in 25 million runs.
#[test]
fn buckets_never_share_and_are_dealt_anew_in_each_process() {
    let groups = |options| {
        scenario("sites.cc", "groups")
            .options(options)
            .succeeds()
            .stdout
    };
    let count = |groups: &str| groups.trim().chars().collect::<HashSet<_>>().len();
    let (first, second) = (groups("sites=4"), groups("sites=4"));
    assert_eq!((count(&first), count(&second)), (4, 4), "{first}{second}");
    assert_ne!(first, second);
    assert_eq!((count(&groups(OFF)), count(&groups(EXACT))), (1, 64));
}

fn rust_program(profile: &str) -> Scenario {
    command(support::debuggable("tests/programs/two_types.rs", profile)).without_preload()
}

fn assert_rust_types_kept_apart(program: &Scenario, rounds: usize) {
    let case = |name| program.clone().arg(name).arg(rounds);
    for name in ["boxed", "pushed", "reserved", "zeroed"] {
        assert_kept_apart(case(name));
    }
    assert_ne!(overlaps(&case("same_type"), EXACT), 0);
    for options in [OFF, EXACT, "sites=4"] {
        for name in ["named_and_not", "two_names", "grown_outside"] {
            assert_eq!(overlaps(&case(name), options), 0, "{name} {options}");
        }
        assert_ne!(overlaps(&case("one_name"), options), 0, "{options}");
    }
}

#[test]
fn two_rust_types_of_one_layout_stay_apart_in_a_release_build() {
    assert_rust_types_kept_apart(&rust_program("release"), 1_000_000);
}

#[test]
fn two_rust_types_of_one_layout_stay_apart_in_a_debug_build() {
    assert_rust_types_kept_apart(&rust_program("dev"), 20_000);
}

#[test]
fn a_partition_that_c_names_is_kept_apart_in_every_mode() {
    for options in [OFF, EXACT, "sites=4"] {
        let case = |name| program("sites.cc").case("named").arg(name);
        assert_ne!(overlaps(&case(0), options), 0, "{options}");
        assert_eq!(overlaps(&case(1), options), 0, "{options}");
    }
}

#[test]
fn statistics_show_sites_wrappers_and_memory_by_pool() {
    let table = |sites| {
        let options = format!("{sites},stats=1");
        scenario("sites.cc", "hoards")
            .options(&options)
            .succeeds()
            .stderr
    };
    let row = |table: &str, word: &str| -> Vec<String> {
        let row = table.lines().find(|row| row.contains(word)).expect(table);
        row.split_whitespace().map(String::from).collect()
    };
    let figure = |table: &str, name| row(table, name)[1].parse::<usize>().unwrap();
    let (exact, buckets, off) = (table(EXACT), table("sites=4"), table(OFF));

    assert!((3..20).contains(&figure(&exact, " sites ")), "{exact}");
    assert!(figure(&exact, " wrappers ") >= 1 && figure(&buckets, " wrappers ") >= 1);
    assert_eq!(row(&exact, "hoard_small")[1..3], ["10000", "1000000"]);
    assert_eq!(row(&exact, "hoard_large")[..3], ["0", "2", "6000000"]);
    assert!(
        exact.find("hoard_large") < exact.find("hoard_small"),
        "{exact}"
    );
    assert_eq!(row(&buckets, " bucket ")[..3], ["0", "2", "6000000"]);
    assert_eq!(row(&off, " partition 7")[1..3], ["1", "50000"]);
    assert_eq!(
        [" sites ", " wrappers ", " pools "].map(|name| figure(&off, name)),
        [0, 0, 1]
    );
}

#[test]
fn odd_stacks_and_busy_runtimes_do_no_harm() {
    for case in [
        "coroutine",
        "wrong_tables",
        "generated_code",
        "signal_stack",
        "busy_loader",
        "busy_unwinder",
    ] {
        for options in [OFF, EXACT, "sites=4"] {
            scenario("odd_stacks.c", case).options(options).succeeds();
        }
    }
}

#[test]
fn a_library_loaded_in_the_place_of_another_is_unwound_by_its_own_tables() {
    // Frames too large for a remembered offset to be tried.
    replace_library(["0x100000", "0x2000"], "apart");
    // Here the old offset may confuse sites, but must do no harm.
    replace_library(["0x200", "0x100"], "unharmed");
}

fn replace_library(frames: [&str; 2], expectation: &str) {
    let [tall, short] = frames.map(|frame| {
        let frame = format!("-DFRAME={frame}");
        let flags = [&frame, "-shared", "-fPIC", "-fno-stack-clash-protection"];
        program("wrapper_plugin.c").flags(&flags).build()
    });
    let case = scenario("odd_stacks.c", "replaced_library").options(EXACT);
    let case = case.arg(expectation).arg(tall.display());
    case.arg(short.display()).arg(tall.display()).succeeds();
}
