//! `guarder --symbolize` takes a report to the faulty line, or says why it cannot.

mod support;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use support::{Outcome, SIGABRT, SIGSEGV, Scenario, command, program, root, scratch};

const USE: &str = "account->requests++";

fn launcher() -> Scenario {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    let path = PATH.get_or_init(|| support::cargo(&["--package=guarder-launcher"]).join("guarder"));
    command(path).without_preload()
}

/// A folder of the test's own, with a copy of an example whose name is hard to parse.
struct Case {
    folder: PathBuf,
    program: PathBuf,
}

impl Case {
    fn new(name: &str, example: &str, flags: &[&str]) -> Self {
        let built = program(&format!("../../examples/{example}"));
        let built = built.flags(&["-Wl,--build-id"]).flags(flags).build();
        Self::of(name, &built)
    }

    fn accounts(name: &str) -> Self {
        Self::new(name, "accounts.c", &["-O0"])
    }

    fn of(name: &str, built: &Path) -> Self {
        let folder = scratch().join("symbolize").join(name);
        _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder).unwrap();
        let case = Self {
            program: folder.join("app (é #1)"),
            folder,
        };
        // A file that this process wrote could be held open by another test's child, and not run.
        case.tool(&["cp", built.to_str().unwrap()]);
        case
    }

    /// Runs a command in the folder, with the program as its last argument.
    fn tool(&self, words: &[&str]) {
        let mut tool = Command::new(words[0]);
        tool.args(&words[1..]).arg(&self.program);
        assert!(tool.current_dir(&self.folder).status().unwrap().success());
    }

    fn crash(&self, format: &str) -> String {
        let run = command(&self.program).options(&format!("preset=debug,log_format={format}"));
        run.dies(SIGSEGV, "use after free").stderr
    }

    /// The manual's pipeline. The launcher finds the library beside itself.
    fn pipeline(&self, flags: &str) -> Outcome {
        support::library();
        let pipeline = format!(r#""$0" --preset debug {flags} "$1" 2>&1 | "$0" --symbolize"#);
        let run = launcher().under(&["sh", "-c", &pipeline]);
        run.arg(self.program.display()).succeeds()
    }

    fn symbolize(&self, log: impl AsRef<[u8]>) -> Outcome {
        let file = self.folder.join("log");
        fs::write(&file, log).unwrap();
        let run = launcher().env("GUARDER_DEBUG_PATH", self.folder.join("store"));
        run.arg("--symbolize").arg(file.display()).succeeds()
    }
}

fn line_of(example: &str, code: &str) -> usize {
    let source = fs::read_to_string(root().join("examples").join(example)).unwrap();
    1 + source.lines().position(|it| it.contains(code)).unwrap()
}

/// Under the heading `event`, the first frame in `example` is in `function`, at the line with `code`.
#[track_caller]
fn assert_blames(outcome: &Outcome, event: &str, example: &str, function: &str, code: &str) {
    let (_, frames) = outcome.stdout.split_once(&format!("  {event} in")).unwrap();
    // Rust puts `__rust_alloc` at the line that declares the global allocator.
    let mut frames = frames.lines().filter(|it| !it.contains("__rust_alloc"));
    let frame = frames.find(|it| it.contains(&format!("/{example}:")));
    let frame = frame.unwrap_or_default().trim_end_matches(" (inlined)");
    let place = format!("/{example}:{}", line_of(example, code));
    let is_right = frame.contains(&format!(" {function} at ")) && frame.ends_with(&place);
    assert!(is_right, "{function} at {place}: {outcome}");
}

#[track_caller]
fn assert_blames_the_use(outcome: &Outcome) {
    assert_blames(outcome, "detected", "accounts.c", "handle_request", USE);
}

#[track_caller]
fn assert_has_no_lines(outcome: &Outcome, reason: &str) {
    let note = format!("app (é #1) {reason}");
    assert_eq!(outcome.stderr.matches(&note).count(), 1, "{outcome}");
    assert!(outcome.stdout.contains("app (é #1)+0x"), "{outcome}");
    assert!(!outcome.stdout.contains("accounts.c"), "{outcome}");
}

#[test]
fn one_pipeline_finds_the_bug_in_c() {
    let outcome = Case::accounts("c").pipeline("");
    assert_blames_the_use(&outcome);
    assert_blames(
        &outcome,
        "freed",
        "accounts.c",
        "close_account",
        "free(account)",
    );
    assert_blames(
        &outcome,
        "allocated",
        "accounts.c",
        "open_account",
        "calloc",
    );
}

#[test]
fn one_pipeline_finds_the_bug_in_inlined_cpp() {
    let outcome = Case::new("cpp", "queue.cpp", &["-O2"]).pipeline("");
    let (retry, add) = ("jobs::Queue::retry(jobs::Job&)", "jobs::Queue::add(int)");
    assert_blames(&outcome, "detected", "queue.cpp", retry, "job.attempts++");
    assert_blames(&outcome, "freed", "queue.cpp", add, "emplace_back");
    assert!(
        outcome.stdout.contains(" (inlined)\n    #0 main at "),
        "{outcome}"
    );
}

#[test]
fn one_pipeline_finds_the_bug_in_a_rust_release_build() {
    let built = support::debuggable("examples/caught_bug.rs", "release");
    let case = Case::of("rust", &built);
    let outcome = case.pipeline("-o guard_side=after");
    for (event, code) in [
        ("detected", "write_volatile"),
        ("allocated", "with_capacity"),
    ] {
        assert_blames(
            &outcome,
            event,
            "caught_bug.rs",
            "caught_bug::to_c_string",
            code,
        );
    }
}

#[test]
fn the_hint_under_a_report_is_a_command_that_stops_at_the_access() {
    let case = Case::of("hint", &program("off_by_one.c").build());
    let folder = support::cargo(&["--package=guarder-ffi", "--package=guarder-launcher"]);
    let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
    let after = "-o guard_side=after";
    for (bug, size, flags) in [
        ("writes_past_the_end", 48, format!("{after} /")),
        (
            "writes_past_the_end",
            40,
            format!("{after} -o guard_align=8 /"),
        ),
        (
            "writes_past_the_end",
            4999,
            format!("{after} -o guard_align=1 /"),
        ),
        (
            "writes_before_the_start",
            40,
            "-o guard_side=before /".into(),
        ),
        ("writes_after_free", 40, "/".into()),
    ] {
        let first = command(&case.program).arg(bug).arg(size);
        let first = first.dies(SIGABRT, "changed byte");
        let hint = first.stderr.lines().last().unwrap();
        let next = hint.strip_prefix("  to stop at the faulty access, rerun as: ");
        let next = next.unwrap_or_else(|| panic!("{first}"));
        assert!(
            next.starts_with(&format!("guarder --preset debug {flags}")),
            "{first}"
        );
        let shell = command("sh").without_preload().env("PATH", &path).arg("-c");
        let second = shell.arg(format!("exec {next} {bug} {size}"));
        let second = second.dies(SIGSEGV, &format!("#0 {bug}+"));
        assert!(!second.stderr.contains("rerun as"), "{second}");
    }
}

#[test]
fn a_json_report_gains_its_sources_and_stays_json() {
    let case = Case::accounts("json");
    let log = case.crash("json");
    let before: serde_json::Value = serde_json::from_str(&log).unwrap();
    for log in [log, format!("\u{feff}{before:#}").replace('\n', "\r\n")] {
        let outcome = case.symbolize(log);
        let mut after: serde_json::Value = serde_json::from_str(&outcome.stdout).unwrap();
        let call = &after["detected"][0]["source"][0];
        assert_eq!(call["function"], "handle_request");
        assert_eq!(call["line"], line_of("accounts.c", USE));
        assert!(call["file"].as_str().unwrap().ends_with("/accounts.c"));
        for event in ["detected", "freed", "allocated"] {
            for frame in after[event].as_array_mut().unwrap() {
                frame.as_object_mut().unwrap().remove("source").unwrap();
            }
        }
        assert_eq!(after, before);
    }
}

#[test]
fn so_does_each_report_of_an_indented_array() {
    let case = Case::accounts("array");
    let report: serde_json::Value = serde_json::from_str(&case.crash("json")).unwrap();
    let outcome = case.symbolize(format!("{:#}", serde_json::json!([report, report])));
    let after: [serde_json::Value; 2] = serde_json::from_str(&outcome.stdout).unwrap();
    for report in after {
        let call = &report["detected"][0]["source"][0];
        assert_eq!(call["line"], line_of("accounts.c", USE));
    }
}

#[test]
fn a_log_may_be_saved_in_any_way_and_its_other_lines_are_kept() {
    let case = Case::accounts("saved");
    let log = case.crash("text");
    let clean = case.symbolize(&log).stdout;
    let windows = format!("\u{feff}{}", log.trim_end().replace('\n', "\r\n"));
    assert_eq!(case.symbolize(windows).stdout, clean);

    let journal = |text: &str| -> String {
        let lines = text
            .lines()
            .map(|it| format!("May 1 host #2 app[7]: {it}\n"));
        lines.collect()
    };
    assert_eq!(case.symbolize(journal(&log)).stdout, journal(&clean));

    let noise = format!("{{\n{}\n{{\"detected\":[\n", "x".repeat(3 << 20));
    let noisy = case.symbolize([b"\xff\n", noise.as_bytes(), log.as_bytes()].concat());
    assert!(noisy.stdout == format!("\u{fffd}\n{noise}{clean}"));
    assert!(noisy.stderr.contains("not valid JSON"), "{}", noisy.stderr);
}

#[test]
fn a_stripped_program_needs_its_debug_file() {
    let case = Case::accounts("stripped");
    case.tool(&["strip", "--only-keep-debug", "-o", "symbols"]);
    case.tool(&["strip"]);
    let log = case.crash("text");
    assert_has_no_lines(&case.symbolize(&log), "has no debug information");

    case.tool(&["objcopy", "--add-gnu-debuglink=symbols"]);
    assert_blames_the_use(&case.symbolize(&log));

    let (_, id) = log.split_once("é #1)+0x").unwrap();
    let id = id.lines().next().unwrap().rsplit(' ').next().unwrap();
    let by_id = case.folder.join("store/.build-id").join(&id[..2]);
    fs::create_dir_all(&by_id).unwrap();
    let debug_file = by_id.join(format!("{}.debug", &id[2..]));
    fs::rename(case.folder.join("symbols"), debug_file).unwrap();
    fs::remove_file(&case.program).unwrap();
    assert_blames_the_use(&case.symbolize(&log));
}

#[test]
fn without_a_build_id_the_checksum_tells_a_stale_debug_file() {
    let case = Case::new("stale", "accounts.c", &["-O0", "-Wl,--build-id=none"]);
    case.tool(&["strip", "--only-keep-debug", "-o", "symbols"]);
    case.tool(&["objcopy", "--strip-debug", "--add-gnu-debuglink=symbols"]);
    let log = case.crash("text");
    assert_blames_the_use(&case.symbolize(&log));

    let other = Case::new("stale-other", "accounts.c", &["-O1", "-Wl,--build-id=none"]);
    fs::copy(other.program, case.folder.join("symbols")).unwrap();
    assert_has_no_lines(&case.symbolize(&log), "has a stale debug file");
}

#[needs::test(native, strace)]
fn a_module_is_loaded_once_however_its_path_is_spelled() {
    let case = Case::accounts("spellings");
    let report = case.crash("text");
    let spelled = |count| report.replace("/app (", &format!("{}/app (", "/.".repeat(count)));
    let file = case.folder.join("log");
    fs::write(&file, String::from_iter((0..300).map(spelled))).unwrap();
    let traced = launcher().under(&["strace", "-y", "-e", "trace=mmap"]);
    let outcome = traced.arg("--symbolize").arg(file.display()).succeeds();
    assert_eq!(outcome.stdout.matches(" handle_request at ").count(), 600);
    assert_eq!(outcome.stderr.matches("/app (").count(), 1, "{outcome}");
}

#[test]
fn only_the_build_that_crashed_gives_lines() {
    let case = Case::accounts("rebuilt");
    let log = case.crash("text");
    let kept = case.folder.join("kept");
    fs::rename(&case.program, &kept).unwrap();
    assert_has_no_lines(&case.symbolize(&log), "cannot be read: No such file");

    case.tool(&["mkfifo"]);
    assert_has_no_lines(
        &case.symbolize(&log),
        "cannot be read: it is not a regular file",
    );
    fs::remove_file(&case.program).unwrap();

    let rebuilt = Case::new("optimised", "accounts.c", &["-O2"]);
    fs::copy(rebuilt.program, &case.program).unwrap();
    assert_has_no_lines(&case.symbolize(&log), "is not the build that crashed");

    let store = case.folder.join("store");
    fs::create_dir(&store).unwrap();
    fs::rename(kept, store.join(case.program.file_name().unwrap())).unwrap();
    assert_blames_the_use(&case.symbolize(&log));
}

#[test]
fn lines_without_a_build_id_come_with_a_warning() {
    let case = Case::new("no-id", "accounts.c", &["-O0", "-Wl,--build-id=none"]);
    let outcome = case.symbolize(case.crash("text"));
    assert_blames_the_use(&outcome);
    assert!(outcome.stderr.contains("has no build ID"), "{outcome}");
}

#[test]
fn input_that_is_missing_or_has_no_report_is_named() {
    let missing = launcher().arg("--symbolize").arg("absent.log").output();
    assert_eq!(missing.status.code(), Some(125));
    assert!(
        missing
            .stderr
            .contains("cannot read absent.log: No such file"),
        "{missing}"
    );
    let empty = launcher().arg("--symbolize").succeeds();
    assert!(
        empty.stderr.contains("standard input has no backtrace"),
        "{empty}"
    );
}
