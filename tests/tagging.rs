//! Arm's memory tags. `.ci/aarch64` runs these under an emulator.

mod support;

use support::{SIGABRT, SIGSEGV, Scenario, command, dependent, scenario};

const SIZES: [usize; 9] = [8, 16, 100, 1000, 4096, 20_000, 120_000, 300_000, 3 << 20];
const LARGE: usize = 124 << 10;

fn tagged(case: &str, options: &str) -> Scenario {
    scenario("tagging.c", case).options(&format!("tagging=sync,{options}"))
}

#[track_caller]
fn is_quiet(program: Scenario) {
    let outcome = program.succeeds();
    assert_eq!(outcome.stderr, "", "{outcome}");
}

/// Runs a bug and its control. Returns the first line of the report.
#[track_caller]
fn is_stopped(case: &str, size: usize, kind: &str) -> String {
    // Otherwise the addresses of a large block hardly ever come back.
    let is_pooled = size >= LARGE && case.ends_with("reused");
    let program = tagged(
        case,
        if is_pooled {
            "sites=exact,entropy=0"
        } else {
            ""
        },
    )
    .arg(size);
    is_quiet(program.clone().arg(0));
    dies_of(program.arg(1), kind)
}

/// The access may also meet a guard, or the former pages of a large block.
#[track_caller]
fn dies_of(program: Scenario, kind: &str) -> String {
    let outcome = program.output();
    let has_died = matches!(outcome.signal(), Some(SIGABRT | SIGSEGV));
    let headline = outcome.stderr.lines().next().unwrap_or_default();
    let is_named = headline.starts_with(&format!("guarder: {kind} at"));
    assert!(has_died && is_named, "expected {kind}: {outcome}");
    headline.into()
}

#[needs::test(tags)]
fn a_stray_read_is_reported_with_its_block() {
    for (case, kind) in [
        ("read_after", "heap overflow"),
        ("read_before", "heap underflow"),
        ("read_freed", "use after free"),
    ] {
        for size in SIZES {
            let headline = is_stopped(case, size, kind);
            assert!(headline.contains(&format!("of {size} bytes")), "{headline}");
        }
    }
}

#[needs::test(tags)]
fn a_read_after_reuse_is_a_use_after_free() {
    for size in SIZES {
        is_stopped("read_reused", size, "use after free");
    }
}

#[needs::test(tags)]
fn a_free_after_reuse_is_a_double_free() {
    for size in SIZES {
        is_stopped("free_reused", size, "double free");
    }
}

#[needs::test(tags)]
fn every_call_knows_of_tags() {
    for (case, size, kind) in [
        ("resize_reused", 24, "double free"),
        ("copy_to_reused", 24, "use after free"),
        ("measure_reused", 24, "use after free"),
        ("send_too_much", 24, "heap overflow"),
        ("write_one_more", 20, "heap overflow"),
        ("read_what_shrank", 2000, "heap overflow"),
        ("read_what_shrank", 300_000, "heap overflow"),
        ("read_what_moved", 2000, "use after free"),
        ("read_after_in_a_thread", 24, "heap overflow"),
        ("read_after_in_a_child", 24, "heap overflow"),
    ] {
        is_stopped(case, size, kind);
    }
}

#[needs::test(tags)]
fn asynchronous_checks_report_without_an_address() {
    let program = tagged("read_after", "tagging=async").arg(32);
    is_quiet(program.clone().arg(0));
    program.arg(1).dies(SIGABRT, "guarder: tag mismatch at 0x0");
}

#[needs::test(tags)]
fn a_program_may_carry_on() {
    let outcome = tagged("carries_on", "on_error=log").arg(32).succeeds();
    let headlines = outcome.stderr.lines();
    let kinds = headlines.filter_map(|it| it.strip_prefix("guarder: ")?.split(" at ").next());
    let expected = ["double free", "size mismatch", "heap overflow"];
    assert!(kinds.take(3).eq(expected), "{outcome}");
}

#[needs::test(tags)]
fn correct_programs_bring_no_report() {
    for case in [
        "neighbours_never_share_a_tag",
        "resizing_keeps_tags_and_contents",
        "strings_end_with_their_blocks",
        "pages_come_and_go",
        "the_program_alters_its_pages",
        "a_huge_block_stays_sparse",
    ] {
        is_quiet(tagged(case, "check_at_exit=on"));
    }
}

#[needs::test(tags)]
fn threads_and_forks_bring_no_report() {
    for options in [
        "tagging=async",
        "tagging=sync,entropy=0,quarantine=off,neighbour_interval=1,patrol_interval=1",
        "tagging=sync,preset=strict,entropy=4,sample=20",
    ] {
        let threads = scenario("contention.c", "correct_program").arg(500).arg(0);
        is_quiet(threads.options(options));
    }
    let forks = scenario("fork.c", "children_start_threads_and_fork_again");
    is_quiet(forks.options("tagging=sync"));
}

#[needs::test(tags)]
fn rust_has_tags_too() {
    let write = command(dependent("with_c", "bin", &["malloc"])).without_preload();
    let write = write.options("tagging=sync,on_error=abort");
    is_quiet(write.clone().arg(6));
    dies_of(write.arg(17), "heap overflow");
}

/// qemu-user does not let a process read itself.
#[needs::test(tags, native)]
fn scans_follow_tagged_pointers() {
    is_quiet(tagged("a_tagged_pointer_holds_its_block_back", "sweep=on").arg(1000));
    is_quiet(tagged("tagged_pointers_reach_their_blocks", "leaks=fail").arg(24));
}

#[needs::test(tags, native)]
fn a_heap_that_starts_among_threads_refuses_the_option() {
    let program = tagged("a_thread_precedes_the_heap", "").arg(8);
    is_quiet(program.clone().arg(0));
    (program.arg(1)).dies(SIGABRT, "tagging: threads are already running");
}

#[needs::test(no_tags)]
fn a_machine_without_tags_refuses_the_option() {
    let program = scenario("contention.c", "correct_program")
        .arg(1)
        .arg(0)
        .options("tagging=sync");
    program.dies(SIGABRT, "tagging: this machine has no memory tags");
}
