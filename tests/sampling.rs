//! Sampled blocks, and the handler for `SIGSEGV` beside the program's own.

mod support;

use std::env;
use std::hint::black_box;

use support::fleet::{LAUNCHER, folder, guarder, json};
use support::{SIGABRT, SIGSEGV, Scenario, program};

fn case(name: &str) -> Scenario {
    let program = program("reports.c").linked();
    program.case(name).options("preset=debug")
}

#[test]
fn a_stray_read_stops_at_its_instruction() {
    for options in ["preset=debug", "preset=debug,guard_markers=0"] {
        for (name, kind, byte) in [
            ("reads_past_the_end", "heap overflow", 64),
            ("reads_before_the_start", "heap underflow", -17),
            ("reads_after_free", "use after free", 8),
        ] {
            let outcome = case(name).options(options).dies(SIGSEGV, kind);
            let expected = [format!("byte {byte} of the block"), format!("#0 {name}+")];
            assert!(
                expected.iter().all(|it| outcome.stderr.contains(it)),
                "{outcome}"
            );
            assert_eq!(outcome.stderr.matches("guarder: ").count(), 1, "{outcome}");
        }
    }
}

#[test]
fn with_the_side_chosen_a_read_that_is_off_by_one_is_trapped_at_every_size() {
    for markers in ["on", "off"] {
        for (side, name, kind) in [
            ("after,guard_align=1", "reads_past_the_end", "heap overflow"),
            ("before", "reads_before_the_start", "heap underflow"),
        ] {
            let options = format!("preset=debug,guard_markers={markers},guard_side={side}");
            let case = |name: &str| program("off_by_one.c").case(name).options(&options);
            case(&format!("always_traps_{name}")).succeeds();
            for size in [1, 40, 4096, 30_001, 3_000_001] {
                let outcome = case(name).arg(size).dies(SIGSEGV, kind);
                let byte = if side == "before" { -1 } else { size };
                let expected = format!("tried to read byte {byte} of the block");
                assert!(outcome.stderr.contains(&expected), "{outcome}");
            }
        }
    }
}

#[test]
fn debug_finds_what_misses_the_guard_at_every_size() {
    for side in ["after", "before"] {
        let options = format!("preset=debug,guard_side={side}");
        for name in [
            "loops_past_the_end_and_never_frees",
            "copies_from_past_the_end",
        ] {
            for size in (1..=33).chain([4095, 4096, 4097, 70_001, 3_000_000]) {
                let case = program("off_by_one.c").case(name).arg(size);
                let outcome = case.options(&options).output();
                let is_reported = outcome.stderr.starts_with("guarder: heap overflow");
                assert!(is_reported && outcome.signal().is_some(), "{outcome}");
            }
        }
    }
}

#[test]
fn the_advice_leads_on_when_the_kernel_made_the_write() {
    let case = |name| program("off_by_one.c").case(name).arg(48);
    let overflow = case("kernel_writes_past_the_end");
    (overflow.clone()).dies(SIGABRT, "write: guard_side=before shows where");
    let silent = overflow.clone().options("preset=debug,guard_side=after");
    assert_eq!(silent.succeeds().stderr, "");
    let traced = overflow.options("preset=debug,guard_side=before");
    let traced = traced.dies(SIGABRT, "write: strace -k");
    let (_, origin) = traced.stderr.split_once("allocated in").unwrap();
    assert!(origin.contains(" kernel_writes_past_the_end+"), "{traced}");

    let stale = case("kernel_writes_after_free");
    stale.clone().dies(SIGABRT, "write: strace -k");
    let refused = stale.options("preset=debug").succeeds();
    assert_eq!(refused.stderr, "getrandom: Bad address\n");
}

#[test]
fn guards_of_other_blocks_are_explained_too() {
    case("reads_an_empty_block").dies(SIGSEGV, "(block of 0 bytes");
    let rare = case("reads_into_a_bags_guard").options("sample=4000000000");
    rare.dies(SIGSEGV, "guarder: heap ");
}

#[needs::test(native)]
fn a_log_or_the_launcher_turns_the_handler_on() {
    let freed = || case("reads_a_freed_large_block");
    let launched = || freed().under(&[LAUNCHER.to_str().unwrap()]);
    for options in ["report_segv=on", "log_format=text", "log_path=stderr"] {
        freed()
            .options(options)
            .dies(SIGSEGV, "guarder: use after free");
    }
    for silent in [
        freed().options(""),
        freed().options("log_format=json,report_segv=off"),
    ] {
        assert_eq!(silent.dies(SIGSEGV, "").stderr, "");
    }
    launched()
        .options("")
        .dies(SIGSEGV, "guarder: use after free");
    assert_eq!(
        launched()
            .options("report_segv=off")
            .dies(SIGSEGV, "")
            .stderr,
        ""
    );
    freed().options("log_format=text,on_error=log").succeeds();
}

#[test]
fn a_trial_run_outlives_guards_and_unmapped_slots() {
    case("strays_harmlessly").options("").dies(SIGSEGV, "");
    for options in ["on_error=log", "on_error=log,guard_markers=on"] {
        let log = case("strays_harmlessly").options(options).succeeds().stderr;
        for sign in ["tried to read", "(block of 0 bytes", "use after free"] {
            assert!(log.contains(sign), "{sign} is not in {log}");
        }
    }
}

#[test]
fn an_overflow_into_a_guard_is_grouped_and_taken_to_its_line() {
    let log = folder("guard").join("heap.log");
    for size in [8, 48, 5000, 200_000, 3_000_000].repeat(8) {
        let options = format!("log_format=json,log_path={log:?}");
        case("overflows_in_a_loop")
            .arg(size)
            .options(&options)
            .dies(SIGSEGV, "");
    }
    for size in [8, 5000, 200_000, 3_000_000].repeat(5) {
        let backwards = case("overflows_in_a_loop").arg(size).arg("backwards");
        backwards
            .options("report_segv=on")
            .dies(SIGSEGV, "guarder: heap underflow");
    }
    let log = log.to_str().unwrap();
    let summary = guarder(&["--summarize", log]).succeeds();
    assert!(
        summary.stdout.contains("heap overflow: 40 reports"),
        "{summary}"
    );
    let source = include_str!("programs/reports.c");
    let line = source
        .lines()
        .position(|it| it.ends_with("the endless loop"));
    for report in guarder(&["--symbolize", log])
        .succeeds()
        .stdout
        .lines()
        .map(json)
    {
        assert_eq!(
            report["detected"][0]["source"][0]["line"],
            line.unwrap() + 1
        );
    }
}

#[test]
fn a_handler_of_the_programs_own_comes_after_the_report() {
    for name in ["has_a_handler_from_before", "has_a_handler_from_after"] {
        let outcome = case(name)
            .options("report_segv=on")
            .dies(SIGSEGV, "\nown handler");
        assert_eq!(outcome.stderr.matches("guarder: ").count(), 1, "{outcome}");
    }
}

#[test]
fn about_one_block_in_n_is_sampled() {
    let outcome = case("counts_samples").options("sample=100").succeeds();
    let samples: usize = outcome.stdout.parse().unwrap();
    // Of 100,000 blocks. The standard deviation is 18.
    assert!((850..1150).contains(&samples), "{samples}");
}

#[test]
fn other_signals_go_where_they_would_without_sampling() {
    for name in [
        "crashes",
        "raises",
        "ignores_a_raise",
        "passes_a_crash_on",
        "handles_a_crash_once",
        "protects_its_own_block",
        "recovers_often",
        "sees_only_its_own_handlers",
    ] {
        let (with, without) = (case(name).output(), case(name).options("").output());
        assert_eq!(
            (with.status, &with.stderr),
            (without.status, &without.stderr),
            "{with}"
        );
        assert_ne!(with.status.code(), Some(1), "{with}");
    }
}

#[test]
fn a_heap_fault_is_reported_once_and_then_passed_on() {
    let outcome = case("passes_a_heap_fault_on").dies(SIGSEGV, "passed on");
    assert!(
        outcome.stderr.starts_with("guarder: use after free"),
        "{outcome}"
    );
    assert_eq!(outcome.stderr.matches("guarder: ").count(), 1, "{outcome}");
}

#[test]
fn the_handler_survives_what_programs_do_with_handlers() {
    for name in ["recovers_and_then_fails", "fails_on_a_small_signal_stack"] {
        case(name).dies(SIGSEGV, "guarder: use after free");
    }
    case("restores_with_signal").dies(SIGSEGV, "guarder: use after free");
    case("restores_with_signal_and_raises").dies(SIGSEGV, "");
}

#[test]
fn a_preloaded_rust_program_still_reports_a_stack_overflow() {
    let this = support::command(env::current_exe().unwrap()).options("preset=debug");
    let overflow = this
        .arg("--ignored")
        .arg("--exact")
        .arg("overflows_its_stack");
    overflow.dies(SIGABRT, "has overflowed its stack");
}

#[test]
#[ignore = "run by the test above, in a process of its own"]
fn overflows_its_stack() {
    black_box(overflows_its_stack as fn())();
    black_box(());
}

/// A million blocks take 5 GB. These are enough to pass the kernel's limit on mappings.
#[test]
fn more_samples_can_be_live_than_there_are_mappings() {
    let outcome = case("holds_many_blocks").arg(100_000).output();
    if outcome.stdout != "no guard markers" {
        assert!(
            outcome.stderr.starts_with("guarder: use after free"),
            "{outcome}"
        );
    }
}
