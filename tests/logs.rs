//! Reports as a fleet collects them: their JSON, their signatures, and their way to a log.

mod support;

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::PathBuf;
use std::process::Command;
use std::{fs, io};

use serde_json::Value;
use support::fleet::{folder, has_shape_of, json, oddly_named, stored};
use support::{Program, SIGABRT, Scenario, command, program};

fn daemon() -> Program {
    program("daemon.c")
}

fn report(scenario: Scenario, options: &str) -> Value {
    let scenario = scenario.options(&format!("log_format=json,{options}"));
    let outcome = scenario.dies(SIGABRT, "");
    assert_eq!(outcome.stderr.lines().count(), 1, "{outcome}");
    json(&outcome.stderr)
}

#[test]
fn every_line_keeps_the_keys_of_the_stored_ones() {
    let options = "log_format=json,on_error=log,preset=debug,stats";
    let mut lines = Vec::new();
    for scenario in [
        program("reports.c").linked().case("survives_every_fault"),
        daemon().case("floods_and_forks"),
    ] {
        lines.extend(
            scenario
                .options(options)
                .succeeds()
                .stderr
                .lines()
                .map(json),
        );
    }
    for old in stored("reports-1.jsonl").lines().map(json) {
        let is_alike = |new: &Value| new["kind"] == old["kind"] && has_shape_of(new, &old);
        assert!(lines.iter().any(is_alike), "{old}");
    }
    assert!(lines.iter().all(|line| line["version"] == 1));
}

#[test]
fn text_and_json_give_the_same_signature_and_the_linkers_build_id() {
    let report = report(daemon().case("frees_twice"), "");
    let frame = &report["detected"][0];
    assert_eq!(frame["function"], "frees_twice");
    assert_eq!(report["block"]["size"], 48);
    let [signature, build, offset] =
        [&report["signature"], &frame["build_id"], &frame["offset"]].map(|it| it.as_str().unwrap());
    let notes = Command::new("readelf")
        .arg("-n")
        .arg(daemon().build())
        .output();
    let notes = String::from_utf8(notes.unwrap().stdout).unwrap();
    assert!(notes.contains(&format!("Build ID: {build}\n")), "{notes}");

    let text = daemon()
        .case("frees_twice")
        .dies(SIGABRT, &format!("  signature {signature}, at 2"));
    assert!(
        text.stderr.contains(&format!("+{offset}) build {build}\n")),
        "{text}"
    );
}

#[test]
fn a_signature_stays_with_its_bug() {
    let signature = |scenario, options| report(scenario, options)["signature"].clone();
    let twice = signature(daemon().case("frees_twice"), "");
    for options in ["", "preset=fast", "preset=strict", "preset=debug"] {
        assert_eq!(signature(daemon().case("frees_twice"), options), twice);
    }
    let moved = oddly_named(&daemon().build(), &folder("signature"));
    assert_eq!(signature(command(moved).arg("frees_twice"), ""), twice);
    assert_ne!(signature(daemon().case("frees_twice_elsewhere"), ""), twice);

    let of = |case, argument| signature(daemon().case(case).arg(argument), "");
    assert_eq!(
        of("overflows_and_frees", 20),
        of("overflows_and_frees", 300)
    );
    assert_eq!(of("overflows_and_keeps", 0), of("overflows_and_keeps", 1));
}

#[test]
fn a_bug_that_is_found_late_has_one_signature_and_one_report() {
    let signature = |offset| {
        let scenario = daemon().case("writes_to_freed_blocks").arg(offset);
        let outcome = scenario.options("on_error=log,log_format=json").succeeds();
        let lines = Vec::from_iter(outcome.stderr.lines().map(json));
        let reports = Vec::from_iter(lines.iter().filter(|it| it["found_late"] == true));
        // A new minute may begin meanwhile.
        assert!((1..=2).contains(&reports.len()), "{outcome}");
        assert!(lines.iter().any(|it| it["not_shown"].is_u64()), "{outcome}");
        reports[0]["signature"].clone()
    };
    assert_eq!(signature(8), signature(9));
    assert_ne!(signature(8), signature(24));
}

#[test]
fn a_log_that_is_full_does_not_end_the_program() {
    let log = folder("full").join("heap.log");
    let full = daemon()
        .case("settles")
        .arg("full")
        .options(&format!("on_error=log,log_path={log:?}"));
    assert!(full.succeeds().stderr.starts_with("guarder: double free"));
}

#[needs::test(native)]
fn a_sandbox_that_allows_only_write_gets_whole_reports_and_lives() {
    let log = folder("sandbox").join("heap.log");
    let run = |fault, options: &str| {
        let scenario = program("sandbox.c").case("may_only_write").arg(fault);
        scenario.options(options).output()
    };
    for options in ["log_format=text", "sample=10", "preset=debug"] {
        let correct = run("none", options);
        assert!(
            correct.status.success() && correct.stderr.is_empty(),
            "{correct}"
        );
        let fatal = run("bug", options);
        assert!(
            !fatal.status.success() && fatal.stderr.contains("    #1 "),
            "{fatal}"
        );

        for (fault, kind) in [("bug", "double free"), ("guard", "use after free")] {
            fs::write(&log, "").unwrap();
            let trial = format!("{options},on_error=log,log_format=json,log_path={log:?}");
            let outcome = run(fault, &trial);
            assert!(outcome.status.success(), "{outcome}");
            let report = json(&fs::read_to_string(&log).unwrap());
            assert_eq!(report["kind"], kind);
            assert_eq!(
                [&report["pid"], &report["thread"]],
                [&json(&outcome.stdout); 2]
            );
            assert!(report["detected"][0]["build_id"].is_string(), "{report}");
        }
    }
}

#[test]
fn odd_names_stay_text() {
    let odd = command(oddly_named(&daemon().build(), &folder("odd-log"))).arg("takes_an_odd_name");
    let report = report(odd.clone(), "");
    assert_eq!(report["thread_name"], "a\"\\\n\u{fffd}\x1b");
    let program = report["program"].as_str().unwrap();
    assert!(
        program.ends_with("/a \"b\\\nguarder: \u{fffd}\x1b[m"),
        "{report}"
    );
    assert_eq!(report["detected"][0]["module"], program);

    let text = odd.dies(SIGABRT, "double free");
    assert!(
        !text.stderr.contains("\nguarder") && !text.stderr.contains('\x1b'),
        "{text}"
    );
}

#[test]
fn a_child_does_not_repeat_its_parents_notice() {
    let outcome = daemon()
        .case("floods_and_forks")
        .options("on_error=log")
        .succeeds();
    assert_eq!(
        outcome.stderr.matches("were not shown").count(),
        1,
        "{outcome}"
    );
}

/// A working directory, and a mount namespace in which `/dev/log` is the test's own socket.
struct Machine {
    folder: PathBuf,
    syslog: UnixDatagram,
}

impl Machine {
    fn new(name: &str) -> Self {
        let folder = folder(name);
        for inner in ["dev", "jail"] {
            fs::create_dir(folder.join(inner)).unwrap();
        }
        fs::write(folder.join("dev/null"), "").unwrap();
        let syslog = UnixDatagram::bind(folder.join("dev/log")).unwrap();
        fs::set_permissions(folder.join("dev/log"), fs::Permissions::from_mode(0o666)).unwrap();
        syslog.set_nonblocking(true).unwrap();
        Self { folder, syslog }
    }

    /// Returns what went to stderr, and the messages in the system log.
    fn run(&self, options: &str, steps: &str) -> (String, Vec<String>) {
        let script = r#"cd "$0" && mount -n --bind /dev/null dev/null && mount -n --rbind dev /dev && exec "$@""#;
        let enter = [
            "unshare",
            "-m",
            "sh",
            "-c",
            script,
            self.folder.to_str().unwrap(),
        ];
        let scenario = daemon().linked().case("settles").without_preload();
        let scenario = steps.split_whitespace().fold(scenario, Scenario::arg);
        let scenario = scenario.under(&enter).options(options);
        std::thread::scope(|scope| {
            let running = scope.spawn(|| scenario.dies(SIGABRT, "").stderr);
            let (mut messages, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
            loop {
                let has_ended = running.is_finished();
                match self.syslog.recv(&mut buffer) {
                    Ok(length) => {
                        messages.push(String::from_utf8(buffer[..length].into()).unwrap())
                    }
                    Err(_) if has_ended => return (running.join().unwrap(), messages),
                    Err(_) => std::thread::yield_now(),
                }
            }
        })
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.folder.join(name)).unwrap_or_default()
    }
}

#[needs::test(namespaces)]
fn syslog_gets_a_message_for_each_line() {
    let machine = Machine::new("syslog");
    let (stderr, messages) = machine.run("log_path=syslog,log_format=json", "user folder close");
    let (tag, line) = messages[0].split_once(": ").unwrap();
    assert_eq!(tag, format!("<11>guarder[{}]", json(line)["pid"]));
    assert_eq!((&*stderr, messages.len()), ("", 1));

    let (stderr, messages) = machine.run("log_path=syslog,preset=debug", "");
    assert!(
        messages[0].contains("]: guarder: double free at 0x"),
        "{messages:?}"
    );
    assert!(
        messages
            .iter()
            .all(|it| it.starts_with("<11>guarder[") && !it.contains('\n'))
    );
    assert!(
        stderr.is_empty()
            && messages
                .iter()
                .any(|it| it.contains("  allocated in thread"))
    );
}

#[needs::test(namespaces)]
fn syslog_may_be_a_stream() {
    let machine = Machine::new("stream");
    let path = machine.folder.join("dev/log");
    fs::remove_file(&path).unwrap();
    let listener = UnixListener::bind(path).unwrap();
    listener.set_nonblocking(true).unwrap();
    for steps in ["", "root sandbox"] {
        let (stderr, _) = machine.run("log_path=syslog,log_format=json", steps);
        let sent = io::read_to_string(listener.accept().unwrap().0).unwrap();
        let message = sent.strip_suffix('\0').unwrap().split_once(": ").unwrap();
        assert!(stderr.is_empty() && message.0.starts_with("<11>guarder["));
        assert_eq!(json(message.1)["kind"], "double free");
    }
}

#[needs::test(namespaces)]
fn the_file_gets_the_report_whatever_the_daemon_has_done() {
    let mut signatures = Vec::new();
    for steps in [
        "",
        "user",
        "folder",
        "root",
        "close",
        "rotate",
        "reuse",
        "folder close",
        "silence root user",
        "close sandbox",
    ] {
        let machine = Machine::new("file");
        // The same path exists under the new root, where nobody would look.
        let twin = format!("{0}/jail{0}", machine.folder.display());
        fs::create_dir_all(twin).unwrap();
        let elsewhere = machine.run("log_path=heap.log,log_format=json", steps);
        assert_eq!(elsewhere, (String::new(), vec![]), "{steps}");
        assert_eq!(machine.file("data"), "");
        signatures.push(json(&machine.file("heap.log"))["signature"].clone());
    }
    assert!(
        signatures
            .iter()
            .all(|it| it.is_string() && *it == signatures[0]),
        "{signatures:?}"
    );
}

#[needs::test(namespaces)]
fn a_report_that_cannot_reach_its_log_takes_the_next_way() {
    for (log, steps, is_in_syslog) in [
        ("stderr", "", false),
        ("stderr", "silence", true),
        ("stderr", "close", true),
        ("heap.log", "user close", true),
        ("heap.log", "reuse user", false),
        ("stderr", "unread", true),
        ("stderr", "silence lenient", true),
        ("syslog", "root", true),
        ("syslog", "root reuse", false),
        ("syslog", "root user silence sandbox", true),
    ] {
        let machine = Machine::new("next-way");
        let (stderr, messages) = machine.run(&format!("log_path={log},log_format=json"), steps);
        let found = [messages.concat(), stderr].map(|it| it.contains("double free"));
        assert_eq!(found, [is_in_syslog, !is_in_syslog], "{log}, {steps}");
        assert_eq!(machine.file("data"), "");
    }
}
