//! `guarder --summarize`, `--check-config` and `--compare`.

mod support;

use std::fs;

use serde_json::{Value, json};
use support::fleet::{folder, guarder, has_shape_of, json, stored, stored_path};
use support::{Outcome, program};

fn file(name: &str, text: impl AsRef<[u8]>) -> String {
    let path = folder(name).join("file");
    fs::write(&path, text).unwrap();
    path.display().to_string()
}

#[track_caller]
fn expect(words: &[&str], status: i32, messages: &[&str]) -> Outcome {
    let outcome = guarder(words).output();
    let printed = format!("{}{}", outcome.stdout, outcome.stderr);
    assert_eq!(outcome.status.code(), Some(status), "{outcome}");
    assert!(
        messages.iter().all(|it| printed.contains(it)),
        "{messages:?}: {outcome}"
    );
    outcome
}

#[test]
fn the_stored_reports_give_the_stored_summary_however_they_are_saved() {
    let (reports, old) = (stored("reports-1.jsonl"), json(&stored("summary-1.json")));
    let tagged = reports
        .lines()
        .map(|line| format!("Mar  1 14:05:09 host guarder[7]: {line}\n"));
    for text in [
        reports.clone(),
        format!("\u{feff}{}", reports.replace('\n', "\r\n\r\n").trim_end()),
        tagged.collect(),
    ] {
        let new = json(
            &expect(
                &["--summarize", "--format=json", &file("stored", text)],
                0,
                &[],
            )
            .stdout,
        );
        assert!(has_shape_of(&new, &old), "{new}");
        assert_eq!(
            [&new["not_shown"], &new["skipped_lines"]],
            [&old["not_shown"], &old["skipped_lines"]]
        );
        for (index, bug) in old["bugs"].as_array().unwrap().iter().enumerate() {
            for (key, value) in bug.as_object().unwrap() {
                assert_eq!(new["bugs"][index][key], *value);
            }
        }
    }
}

#[test]
fn reports_are_read_in_every_form_of_json() {
    let reports = stored("reports-1.jsonl");
    let values = Vec::from_iter(reports.lines().map(json));
    let each = |form: &dyn Fn(&Value) -> String| String::from_iter(values.iter().map(form));
    let docker = |stream, log: &str| format!("{}\n", json!({ "log": log, "stream": stream }));
    for text in [
        each(&|it| format!("{it:#}\n")),
        json!(values).to_string(),
        format!("{:#}", json!({ "hits": values })),
        format!(
            "[{}{{}}]",
            each(&|it| format!("{it},{}", " ".repeat(400_000)))
        ),
        each(&|it| format!("[app] {{pid 7}} {it}\n")),
        each(&|it| format!("{}\n", json!({ "MESSAGE": it.to_string() }))),
        each(&|it| docker("stderr", &format!("{it}\n"))),
        each(&|it| {
            let line = format!("{it}\n");
            let (start, end) = line.split_at(50);
            docker("stderr", start) + &docker("stdout", "hello\n") + &docker("stderr", end)
        }),
    ] {
        let log = file("forms", text);
        expect(
            &["--summarize", &log],
            0,
            &["10 reports of 9 bugs; 9 more faults"],
        );
    }
}

#[test]
fn a_report_that_cannot_be_read_is_a_failure_with_its_cause() {
    let whole = stored("reports-1.jsonl").lines().next().unwrap().to_owned();
    let text = "Mar  1 host guarder[7]: guarder: double free at 0x10 (block of 8 bytes at 0x10)";
    for (line, cause) in [
        (text.into(), "is a text report; set log_format=json"),
        (
            json!({ "log": text, "stream": "stderr" }).to_string(),
            "is a text report",
        ),
        (whole[..70].into(), "has a report that is not whole JSON"),
        (whole[..400].into(), "has a report that is not whole JSON"),
        (
            whole.replace('"', "\"\""),
            "has a report that is not whole JSON",
        ),
        (whole.replacen(":1,", ":2,", 1), "has a report of version 2"),
        (
            whole.replace("\"time\"", "\"date\""),
            "has a damaged report: missing field `time`",
        ),
        (
            r#"{"SYSLOG_IDENTIFIER":"guarder","MESSAGE":null}"#.into(),
            "is a report that journalctl",
        ),
    ] {
        let alone = file("unreadable", format!("hello\n{line}"));
        assert_eq!(expect(&["--summarize", &alone], 125, &[cause]).stdout, "");
        let among_others = file("unreadable", format!("{whole}\n{line}\n{whole}\n"));
        expect(
            &["--summarize", &among_others],
            125,
            &[cause, "2 reports of 1 bug"],
        );
    }
    let quiet = file(
        "quiet",
        "-- No entries --\nthe kind of double free that guarder: stops\n",
    );
    expect(&["--summarize", &quiet], 0, &["0 reports of 0 bugs"]);
}

#[test]
fn reports_are_grouped_and_other_lines_counted() {
    let line = |year: u32, program: &str| {
        format!(
            r#"{{"version":1,"time":"{year}","program":"{program}","kind":"double free","signature":"5"}}"#
        )
    };
    let foreign = r#"{"version":2,"time":"2030","kind":"login","signature":"5"}"#;
    let lines = [
        line(2021, "/a"),
        "{".repeat(1 << 16) + &"x".repeat(3 << 20),
        line(2022, "/b\\n\\u001b"),
        "guarder: statistics of process 7".into(),
        line(2020, "/a"),
        foreign.into(),
    ];
    let log = file(
        "grouped",
        [lines.join("\n").as_bytes(), b"\n\xff\0"].concat(),
    );
    let summary = "double free: 3 reports, signature 5\n  program   /a\n  program   /b??\n  first     2020\n  last      2022\n";
    expect(
        &["--summarize", &log],
        0,
        &[summary, "3 reports of 1 bug; skipped 4 lines"],
    );
    expect(
        &["--summarize", "/no/log", &log],
        125,
        &["cannot read /no/log: No such file", summary],
    );
    expect(
        &["--summarize", &file("packed", b"\x1f\x8b\x08")],
        125,
        &["it is compressed"],
    );
    expect(&["--summarize", "-"], 0, &["0 reports of 0 bugs"]);
}

#[test]
fn every_mistake_in_a_file_is_named_with_its_line() {
    let sound = file("sound", "\u{feff}entropy = 10\r\n[a]\r\nlog_path = syslog");
    expect(&["--check-config", &sound], 0, &["has no mistakes"]);
    let broken = file("broken", format!("stats\n{}[a\n", "entrpy = 3\n".repeat(7)));
    let named = [
        "file:2: unknown option \"entrpy\"",
        "file:8: unknown",
        "file:9: expected [NAME",
    ];
    assert_eq!(
        expect(&["--check-config", &broken], 1, &named)
            .stderr
            .lines()
            .count(),
        8
    );
    expect(
        &["--check-config", "/no/file"],
        125,
        &["cannot read /no/file: No such file"],
    );
    expect(&["--check-config", "/dev/zero"], 1, &["over 64 KiB"]);
}

#[test]
fn a_programs_options_are_shown_with_their_origins() {
    let config = stored_path("guarder-0.1.conf");
    let shown = guarder(&["--check-config", &config, "--for", "/opt/bin/python3.11"]);
    let shown = shown.options("canary=off").succeeds().stdout;
    let shown = Vec::from_iter(shown.split_whitespace()).join(" ");
    for setting in [
        "entropy=2 file",
        "quarantine=64 file",
        "canary=off environment",
        "stats=off default",
    ] {
        assert!(shown.contains(setting), "{shown}");
    }
    expect(
        &["--check-config", &config, "--for=no-such-program"],
        125,
        &["is not on PATH"],
    );
}

#[test]
fn a_comparison_interleaves_glibc_and_every_preset() {
    let log = file("compared", "");
    let probe = program("which_allocator.c").build().display().to_string();
    let words = [
        "--compare",
        "--runs=2",
        "sh",
        "-c",
        r#""$0" >>"$1""#,
        &probe,
        &log,
    ];
    let outcome = expect(&words, 0, &["run 2 of 2: strict", "Medians of 2 runs"]);
    let rows = outcome
        .stdout
        .lines()
        .skip(1)
        .take(5)
        .map(|row| Vec::from_iter(row.split_whitespace()));
    for (row, name) in rows.zip(["glibc", "fast", "default", "strict", "debug"]) {
        assert!(
            row[0] == name && row[3].parse::<f64>().unwrap() > 0.0,
            "{outcome}"
        );
    }
    let served = fs::read_to_string(log).unwrap();
    let served = Vec::from_iter(served.lines());
    assert_eq!(served.len(), 15);
    for round in served.chunks(5) {
        assert_eq!(
            round.iter().filter(|&&it| it == "system").count(),
            1,
            "{served:?}"
        );
    }
}

#[test]
fn a_comparison_says_what_went_wrong() {
    let compare = |command: &[&str], message| {
        expect(
            &[
                &["--compare", "--runs", "1", "--preset", "default"],
                command,
            ]
            .concat(),
            1,
            &[message],
        );
    };
    let built = |source, flags| program(source).flags(flags).build().display().to_string();
    compare(
        &[&built("which_allocator.c", &[]), "overflow"],
        "2 faults: heap overflow",
    );
    compare(
        &[&built("which_allocator.c", &["-static"])],
        "not protected: guarder is not loaded",
    );
    compare(
        &[&built("daemon.c", &["-DOWN_MALLOC"]), "idles"],
        "another allocator",
    );
    compare(
        &["sh", "-c", "echo oh no >&2; exit 3"],
        "on glibc, the command failed with exit status: 3, after printing \"oh no\"",
    );
    compare(
        &["sh", "-c", "[ -z \"$LD_PRELOAD\" ] || kill $$"],
        "default  the command failed with signal: 15",
    );
    compare(&["/no/program"], "cannot run /no/program");
    expect(
        &["--compare", "-o", "entropy=99", "true"],
        125,
        &["bad value"],
    );
}
