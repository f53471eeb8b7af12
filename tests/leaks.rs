//! `leaks`: the blocks that no pointer leads to are reported at exit, and no others.

mod support;

use std::fs;

use serde_json::Value;
use support::{Scenario, command, program, root, scenario, scratch};

/// The bytes and blocks of the direct leaks, and then of the indirect ones.
type Tally = [[u64; 2]; 2];

const NONE: Tally = [[0; 2]; 2];
const SOME: Tally = [[172, 4], [80, 2]];

const LOST: [(&str, Tally); 8] = [
    ("some", SOME),
    ("each_size", [[37_606_088, 35], [20_008, 2]]),
    ("cycles", [[32 + 20 * 48, 21], [40 * 48, 40]]),
    ("cycles_with_heads", [[50 * 64, 50], [150 * 64, 150]]),
    ("by_freeing", [[3 * 56 + 72, 4], [0, 0]]),
    ("with_interior_pointers", [[16, 1], [80, 1]]),
    ("a_long_list", [[16, 1], [19_999 * 16, 19_999]]),
    ("in_a_thread_that_has_ended", SOME),
];
const KEPT: [&str; 6] = [
    "everywhere",
    "in_shared_memory",
    "by_the_caller_of_exit",
    "until_a_destructor",
    "after_the_first_thread",
    "in_a_child",
];

fn case(name: &str) -> Scenario {
    scenario("leaks.c", name)
}

fn entries(run: Scenario, options: &str) -> Vec<Value> {
    let outcome = run
        .options(&format!("leaks=on,log_format=json,{options}"))
        .succeeds();
    let parse = |line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{outcome}"));
    outcome.stderr.lines().map(parse).collect()
}

fn found(run: Scenario, options: &str) -> Tally {
    let entries = entries(run, options);
    assert!(
        entries.iter().all(|it| it.get("warning").is_none()),
        "{entries:?}"
    );
    ["direct leak", "indirect leak"].map(|kind| {
        let leaks = || entries.iter().filter(|entry| entry["kind"] == kind);
        ["bytes", "blocks"].map(|key| leaks().map(|leak| leak[key].as_u64().unwrap()).sum())
    })
}

fn found_by_valgrind(run: Scenario) -> Tally {
    let valgrind = [
        "valgrind",
        "--undef-value-errors=no",
        "--run-libc-freeres=no",
    ];
    let log = run
        .without_preload()
        .under(&valgrind)
        .succeeds()
        .stderr
        .replace(',', "");
    assert!(log.contains("HEAP SUMMARY"), "{log}");
    ["definitely lost:", "indirectly lost:"].map(|label| {
        let figures = log.split_once(label).map_or("0 0", |it| it.1);
        let mut numbers = figures.split(' ').filter_map(|word| word.parse().ok());
        [(); 2].map(|()| numbers.next().unwrap())
    })
}

#[needs::test(native)]
fn lost_blocks_are_found() {
    for options in ["", "preset=debug"] {
        for (name, lost) in LOST {
            assert_eq!(found(case(name), options), lost, "{name} {options}");
        }
    }
}

#[needs::test(native)]
fn no_other_block_is_reported() {
    let beyond_valgrind = [
        "by_their_ends",
        "though_protected",
        "by_other_threads",
        "on_a_stack_from_malloc",
    ];
    for options in ["", "preset=debug"] {
        for name in KEPT.into_iter().chain(beyond_valgrind) {
            assert_eq!(found(case(name), options), NONE, "{name} {options}");
        }
    }
}

#[needs::test(native)]
fn threads_that_are_still_at_work_lose_nothing() {
    for options in ["", "preset=debug", "sweep=on"].repeat(5) {
        assert_eq!(found(case("by_busy_threads"), options), NONE, "{options}");
    }
}

#[needs::test(native)]
fn it_works_with_every_other_mode() {
    for options in [
        "preset=fast",
        "preset=strict",
        "sweep=on",
        "sites=exact",
        "metadata=server",
    ] {
        for (name, lost) in &LOST[..5] {
            assert_eq!(found(case(name), options), *lost, "{name} {options}");
        }
        assert_eq!(found(case("in_a_child"), options), NONE, "{options}");
    }
}

#[needs::test(native, keys)]
fn it_works_under_a_protection_key() {
    assert_eq!(found(case("some"), "metadata=pkey"), SOME);
    assert_eq!(found(case("by_busy_threads"), "metadata=pkey"), NONE);
}

#[needs::test(native, valgrind)]
fn valgrind_agrees() {
    // Valgrind's heap lies so low that plain numbers seem to point into blocks of megabytes.
    let lost = LOST.into_iter().filter(|it| it.0 != "each_size");
    for (name, lost) in lost.chain(KEPT.map(|name| (name, NONE))) {
        assert_eq!(found_by_valgrind(case(name)), lost, "{name}");
    }
}

#[needs::test(native, valgrind)]
fn valgrind_agrees_on_a_threaded_cpp_program() {
    for (name, direct) in [("keep", 0), ("lose", 4)] {
        let run = program("leaks.cc").case(name);
        let lost = found(run.clone(), "");
        assert_eq!((lost, lost[0][1]), (found_by_valgrind(run), direct));
    }
}

#[needs::test(native, valgrind, git, sqlite3)]
fn real_programs_lose_no_more_than_valgrind_says() {
    let file = root().join("README.md");
    for run in [
        command("ls").arg("-l").arg(root().display()),
        command("git").arg("hash-object").arg(file.display()),
        command("sqlite3")
            .arg(":memory:")
            .arg("create table t(a); insert into t values (1); select * from t"),
    ] {
        let [direct, indirect] = found(run.clone(), "");
        let lost = found_by_valgrind(run);
        assert!((0..2).all(|it| direct[it] + indirect[it] <= lost[0][it] + lost[1][it]));
    }
}

#[needs::test(native)]
fn a_report_lists_the_direct_leaks_first_and_the_largest_first() {
    for name in ["some", "and_closes_stderr"] {
        let report = case(name).options("leaks=on").succeeds().stderr;
        let start = "guarder: direct leak of 100 bytes in 1 block\n\
            guarder: direct leak of 72 bytes in 3 blocks of 24 bytes\n\
            guarder: indirect leak of 80 bytes in 2 blocks of 40 bytes\n\
            guarder: 252 bytes in 6 blocks leaked from process ";
        assert!(
            report.starts_with(start) && report.contains("--preset debug"),
            "{report}"
        );
    }
    assert_eq!(case("some").succeeds().stderr, "");
}

#[needs::test(native)]
fn under_debug_it_shows_stacks() {
    let report = case("some")
        .options("leaks=on,preset=debug")
        .succeeds()
        .stderr;
    let first = report.split("guarder: ").nth(1).unwrap();
    assert!(
        first.contains("#0 node+") && first.contains("#1 lose_a_list+"),
        "{report}"
    );
    assert!(!report.contains("rerun"), "{report}");
}

#[needs::test(native)]
fn groups_beyond_the_hundredth_are_only_counted() {
    let entries = entries(case("many_sizes"), "");
    let total = serde_json::json!({"blocks": 130, "bytes": 130 * 131 / 2, "blocks_not_shown": 30});
    assert_eq!(
        (&entries[99]["bytes"], &entries[100]["leaked"]),
        (&31.into(), &total)
    );
}

#[needs::test(native)]
fn it_can_fail_the_exit_status_and_loses_no_output() {
    let outcome = case("some").options("leaks=fail").output();
    assert_eq!(
        (outcome.status.code(), &*outcome.stdout),
        (Some(23), "done\n")
    );
    case("everywhere").options("leaks=fail").succeeds();
}

#[needs::test(native, mounts)]
fn a_check_that_cannot_be_made_fails() {
    let hide = "mount -t tmpfs none /proc && GUARDER_OPTIONS=leaks=fail exec \"$@\"";
    let outcome = case("everywhere")
        .under(&["unshare", "-rm", "sh", "-c", hide, "sh"])
        .output();
    assert!(
        outcome.status.code() == Some(23) && outcome.stderr.contains("nothing was checked"),
        "{outcome}"
    );
}

fn suppressing(name: &str, text: &[u8]) -> String {
    let path = scratch().join(format!("{name}.supp"));
    fs::write(&path, text).unwrap();
    format!("leak_suppressions={}", path.display())
}

#[needs::test(native)]
fn a_suppression_names_a_function_or_a_module() {
    for (text, left) in [
        ("leak:lose_three", [[100, 1], [80, 2]]),
        (
            "\u{feff}# Known.\r\n\r\n  leak: ^lose*list$ \r\n",
            [[72, 3], [0, 0]],
        ),
        ("leak:^three\nleak:libother.so\n", SOME),
        ("leak:/leaks-", NONE),
    ] {
        assert_eq!(
            found(case("some"), &suppressing("good", text.as_bytes())),
            left,
            "{text}"
        );
    }
}

#[needs::test(native)]
fn a_bad_file_of_suppressions_is_named_and_hides_nothing() {
    for (options, reason) in [
        (
            suppressing("typo", b"\nlose_three\n"),
            "line 2 is not leak:PATTERN",
        ),
        (
            suppressing("empty", b"leak:\n"),
            "line 1 is not leak:PATTERN",
        ),
        (suppressing("wide", b"\xff\xfel\0e\0"), "is not UTF-8 text"),
        ("leak_suppressions=/dev/zero".into(), "is over 1 MiB"),
        ("leak_suppressions=/missing".into(), "cannot be read"),
    ] {
        let report = case("some")
            .options(&format!("leaks=on,{options}"))
            .succeeds()
            .stderr;
        assert!(
            report.contains(reason) && report.contains("252 bytes in 6 blocks"),
            "{report}"
        );
    }
}
