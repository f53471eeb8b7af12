//! Reports: what they name in C, C++ and Rust, where they go, and what they survive.

#![allow(unsafe_code)]

mod support;

use std::process::Command;
use std::{env, fs};

use support::{Outcome, SIGABRT, SIGSEGV, Scenario, program};

/// For the cases in Rust, which are this executable run again.
#[global_allocator]
static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();

fn c(case: &str) -> Scenario {
    program("reports.c").linked().case(case)
}

fn cpp(case: &str) -> Scenario {
    // Families are told apart only in a program that links the C++ runtime.
    let program = program("reports.cc").flags(&["-Wl,--no-as-needed"]);
    program.linked().case(case)
}

fn rust(case: &str) -> Scenario {
    let this = support::command(env::current_exe().unwrap()).without_preload();
    this.arg("--ignored")
        .arg("--exact")
        .arg(format!("shop::{case}"))
}

/// The frames under the heading that starts with `event`.
fn frames<'a>(outcome: &'a Outcome, event: &str) -> Vec<&'a str> {
    let heading = format!("  {event} in ");
    let section = outcome
        .stderr
        .lines()
        .skip_while(|line| !line.starts_with(&heading));
    section
        .skip(1)
        .map_while(|line| line.strip_prefix("    #"))
        .collect()
}

#[track_caller]
fn assert_names(outcome: &Outcome, event: &str, function: &str) {
    let is_named = |frame: &&str| frame.contains(&format!("{function}+0x"));
    assert!(
        frames(outcome, event).iter().any(is_named),
        "{event} in {function}: {outcome}"
    );
}

/// `prefix` is what the language puts before a function's name.
fn assert_each_fault_is_traced(language: fn(&str) -> Scenario, prefix: &str) {
    for (case, kind, was_freed) in [
        ("frees_twice", "double free", true),
        ("frees_the_middle", "invalid free", false),
        ("writes_past_the_end", "heap overflow", false),
        ("writes_before_the_start", "heap underflow", false),
        ("claims_another_size", "size mismatch", false),
        ("writes_after_free", "write after free", true),
        ("reads_after_free", "use after free", true),
    ] {
        let function = format!("{prefix}{case}");
        if case != "reads_after_free" {
            let plain = language(case).dies(SIGABRT, &format!("guarder: {kind} at 0x"));
            assert!(plain.stderr.contains("block of 48 bytes"), "{plain}");
            assert_names(&plain, "detected", &function);
        }

        let debug = language(case).options("preset=debug").output();
        let kind = kind.replace("write after", "use after");
        assert!(
            debug.stderr.starts_with(&format!("guarder: {kind}")),
            "{debug}"
        );
        assert!(matches!(debug.signal(), Some(SIGABRT | SIGSEGV)), "{debug}");
        assert_names(&debug, "detected", &function);
        assert_names(&debug, "allocated", &format!("{prefix}make_block"));
        match was_freed {
            true => assert_names(&debug, "freed", &format!("{prefix}drop_block")),
            false => assert!(frames(&debug, "freed").is_empty(), "{debug}"),
        }
    }
    for options in ["", "preset=debug"] {
        assert_eq!(language("control").options(options).succeeds().stderr, "");
    }
}

#[test]
fn faults_in_c_are_traced() {
    assert_each_fault_is_traced(c, " ");
}

#[test]
fn faults_in_cpp_are_traced() {
    assert_each_fault_is_traced(cpp, " shop::");
    let mixed = cpp("mixes_families").options("preset=debug");
    let outcome = mixed.dies(SIGABRT, "guarder: family mismatch");
    assert_names(&outcome, "detected", " shop::mixes_families");
    assert_names(&outcome, "allocated", " shop::make_block");
}

#[test]
fn faults_in_rust_are_traced() {
    assert_each_fault_is_traced(rust, " reports::shop::");
}

#[test]
fn faults_in_a_static_program_are_traced() {
    fn linked_statically(case: &str) -> Scenario {
        let archive = support::archive();
        let flags = [archive.to_str().unwrap(), "-static", "-Wl,--eh-frame-hdr"];
        program("reports.c")
            .flags(&flags)
            .case(case)
            .without_preload()
    }
    assert_each_fault_is_traced(linked_statically, " ");
    for options in ["preset=strict", "sites=exact,sample=1"] {
        linked_statically("control").options(options).succeeds();
    }
}

#[test]
fn the_first_frame_leads_to_the_source_line() {
    let outcome = c("frees_twice").dies(SIGABRT, "double free");
    let place = frames(&outcome, "detected")[0].split(['(', ')']).nth(1);
    let (module, offset) = place.unwrap().rsplit_once('+').unwrap();
    let answer = Command::new("addr2line")
        .args(["-e", module, offset])
        .output();
    let answer = String::from_utf8(answer.unwrap().stdout).unwrap();
    let (file, line) = answer
        .split_whitespace()
        .next()
        .unwrap()
        .rsplit_once(':')
        .unwrap();
    let source = fs::read_to_string(file).unwrap();
    let line = source.lines().nth(line.parse::<usize>().unwrap() - 1);
    assert!(line.unwrap().ends_with("// the second free"), "{answer}");
}

#[test]
fn a_report_says_which_bytes_changed_and_not_their_values() {
    c("writes_past_the_end").dies(SIGABRT, "changed bytes 48 to 50 of the block");
    c("writes_before_the_start").dies(SIGABRT, "changed byte -1 of the block");
    c("writes_after_free").dies(SIGABRT, "changed byte 8 of the block");

    let outcome = c("shows_its_canary").dies(SIGABRT, "heap overflow");
    let (canary, report) = (&outcome.stdout, outcome.stderr.replace(' ', ""));
    let reversed: String = (0..6).rev().map(|byte| &canary[2 * byte..][..2]).collect();
    assert!(
        !report.contains(canary) && !report.contains(&reversed),
        "{outcome}"
    );
}

#[test]
fn a_report_survives_a_corrupt_stack() {
    for frame_pointer in ["0", "8", "0x4141414141414140", "0x7ffffffffff0"] {
        for return_address in ["0", "1", "0x4141414141414141"] {
            let smashed = c("has_a_frame_pointer")
                .arg(frame_pointer)
                .arg(return_address);
            assert_names(
                &smashed.dies(SIGABRT, "double free"),
                "detected",
                "smashes_its_stack",
            );
        }
    }
}

#[test]
fn a_report_fits_on_the_smallest_stack() {
    let scenario = c("fails_on_the_smallest_stack").options("preset=debug");
    assert_names(
        &scenario.dies(SIGABRT, "double free"),
        "allocated",
        "make_block",
    );
}

#[test]
fn a_report_needs_no_descriptor_and_no_symbols() {
    let outcome = c("fails_with_no_descriptor_left").dies(SIGABRT, "double free");
    assert!(outcome.stderr.contains("/reports-"), "{outcome}");
}

#[test]
fn threads_that_fail_at_once_give_one_whole_report() {
    for _ in 0..10 {
        let outcome = c("eight_threads_fail").dies(SIGABRT, "\"worker?\"");
        assert_eq!(outcome.stderr.matches("guarder: ").count(), 1, "{outcome}");
        let last_line = outcome.stderr.lines().last().unwrap();
        assert!(last_line.contains("rerun as"), "{outcome}");
    }
}

#[test]
fn log_path_takes_the_reports_or_else_stderr_does() {
    let [log, link] =
        ["log", "link"].map(|name| support::scratch().join(format!("reports.{name}")));
    _ = (fs::remove_file(&log), fs::remove_file(&link));
    let logging_to =
        |path: &std::path::Path| c("frees_twice").options(&format!("log_path={path:?}"));
    for _ in 0..2 {
        assert_eq!(logging_to(&log).dies(SIGABRT, "").stderr, "");
    }
    std::os::unix::fs::symlink(&log, &link).unwrap();
    logging_to(&link).dies(SIGABRT, "double free");
    logging_to(&log.join("no-such-folder")).dies(SIGABRT, "double free");

    let text = fs::read_to_string(&log).unwrap();
    assert_eq!(text.matches("guarder: double free").count(), 2, "{text}");
    assert_eq!(text.matches("frees_twice+").count(), 2, "{text}");
}

#[test]
fn on_error_log_carries_on_after_every_fault() {
    for (options, faults) in [
        ("", 6),
        ("preset=debug", 7),
        ("preset=debug,guard_markers=0", 7),
    ] {
        let scenario = c("survives_every_fault").options(&format!("on_error=log,{options}"));
        let outcome = scenario.succeeds();
        assert_eq!(
            outcome.stderr.matches("guarder: ").count(),
            faults,
            "{outcome}"
        );
    }
}

#[test]
fn damage_between_two_slots_is_blamed_on_one() {
    let outcome = c("underflows_often").options("on_error=log").succeeds();
    assert!(outcome.stderr.contains("heap underflow"), "{outcome}");
}

#[test]
fn on_error_log_carries_on_after_traps_in_many_threads() {
    let scenario = c("threads_stray_while_others_work").options("on_error=log,preset=debug");
    assert!(scenario.succeeds().stderr.contains("use after free"));
}

#[test]
fn a_flood_is_counted_and_does_not_hide_another_fault() {
    let outcome = c("floods").options("on_error=log").succeeds();
    let shown = outcome.stderr.matches("guarder: invalid free").count();
    let withheld = outcome.stderr.lines().filter_map(|line| {
        let count = line
            .strip_prefix("guarder: ")?
            .strip_suffix(" more faults were not shown")?;
        count.parse::<usize>().ok()
    });
    assert!((1..=6).contains(&shown), "{outcome}");
    assert_eq!(shown + withheld.sum::<usize>(), 5000, "{outcome}");
    assert_eq!(
        outcome.stderr.matches("guarder: double free").count(),
        2,
        "{outcome}"
    );
}

#[test]
fn hooks_get_the_fault() {
    let plain = c("hooks_a_double_free").dies(SIGABRT, "double free");
    assert_eq!(
        plain.stdout,
        "double free: byte 0 of 48, detected 1, allocated 0, freed 0\n"
    );
    let debug = c("hooks_a_use_after_free")
        .options("preset=debug")
        .dies(SIGSEGV, "use after free");
    assert_eq!(
        debug.stdout,
        "use after free: byte 8 of 48, detected 1, allocated 1, freed 1\n"
    );

    let in_rust = rust("hooks_a_double_free")
        .options("preset=debug")
        .dies(SIGABRT, "double free");
    assert!(in_rust.stdout.ends_with(&in_rust.stderr), "{in_rust}");
}

#[test]
fn a_hook_that_fails_still_ends_the_program() {
    let outcome = c("fails_in_the_hook").dies(SIGABRT, "guarder: double free");
    assert_eq!(
        outcome.stderr.matches("guarder: invalid free").count(),
        1,
        "{outcome}"
    );
    c("fails_in_the_hook").options("on_error=log").succeeds();
    rust("panics_in_the_hook")
        .options("on_error=log")
        .dies(SIGABRT, "double free");
}

#[test]
fn rust_still_reports_a_stack_overflow() {
    let scenario = rust("overflows_its_stack").options("preset=debug");
    scenario.dies(SIGABRT, "has overflowed its stack");
}

/// The same faults as in `programs/reports.c`. Nothing here is safe.
mod shop {
    use std::alloc::{GlobalAlloc, Layout};
    use std::hint::black_box;
    use std::io::{Write, stdout};

    use super::ALLOCATOR;

    const ORDER: Layout = Layout::new::<[u8; 48]>();

    #[inline(never)]
    fn make_block() -> *mut u8 {
        black_box(Box::into_raw(Box::new([0_u8; 48])).cast())
    }

    #[inline(never)]
    fn drop_block(block: *mut u8) -> *mut u8 {
        // SAFETY: `make_block` made this box.
        drop(unsafe { Box::from_raw(block.cast::<[u8; 48]>()) });
        black_box(block)
    }

    macro_rules! cases {
        ($($name:ident $body:block)*) => {$(
            #[test]
            #[ignore = "run by the tests above, in a process of its own"]
            #[inline(never)]
            #[allow(unused_unsafe)]
            fn $name() {
                // SAFETY: none. Each case is a bug.
                black_box(unsafe { $body });
            }
        )*};
    }

    cases! {
        control { drop_block(make_block()) }
        frees_twice { ALLOCATOR.dealloc(drop_block(make_block()), ORDER) }
        frees_the_middle { ALLOCATOR.dealloc(make_block().add(16), ORDER) }
        claims_another_size { ALLOCATOR.dealloc(make_block(), Layout::new::<[u8; 40]>()) }
        reads_after_free { drop_block(make_block()).add(8).read_volatile() }
        writes_past_the_end {
            let block = make_block();
            block.add(48).write_volatile(0);
            ALLOCATOR.dealloc(block, ORDER)
        }
        writes_before_the_start {
            let block = make_block();
            block.sub(1).write_volatile(1);
            ALLOCATOR.dealloc(block, ORDER)
        }
        writes_after_free {
            drop_block(make_block()).add(8).write_volatile(1);
            ALLOCATOR.check_heap()
        }
        hooks_a_double_free {
            ALLOCATOR.set_fault_hook(Some(|report| write!(stdout(), "{report}").unwrap()));
            frees_twice()
        }
        panics_in_the_hook {
            ALLOCATOR.set_fault_hook(Some(|_| panic!()));
            frees_twice()
        }
        overflows_its_stack { black_box(overflows_its_stack as fn())() }
    }
}
