//! `guarder --status`.

mod support;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use support::fleet::{LAUNCHER, folder, guarder, has_shape_of, json, oddly_named, stored};
use support::{Outcome, dependent, library, program};

/// A process that waits until this is dropped.
struct Running {
    child: Child,
    pid: String,
}

impl Running {
    fn start(command: &mut Command, options: &str) -> Self {
        command
            .env("GUARDER_OPTIONS", options)
            .env("DAEMON_WAITS", "1")
            .env_remove("LD_LIBRARY_PATH");
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let (mut child, mut line) = (command.spawn().unwrap(), String::new());
        BufReader::new(child.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        let pid = line.strip_prefix("ready ").unwrap().trim().into();
        Self { child, pid }
    }

    fn preloaded(executable: &Path, words: &str, options: &str) -> Self {
        let mut command = Command::new(executable);
        Self::start(
            command.args(words.split(' ')).env("LD_PRELOAD", library()),
            options,
        )
    }

    fn daemon(words: &str, options: &str) -> Self {
        Self::preloaded(&program("daemon.c").build(), words, options)
    }

    fn status_as(&self, format: &str) -> Outcome {
        guarder(&["--status", &self.pid, "--format", format]).output()
    }

    #[track_caller]
    fn expect(&self, protected: bool, detail: &str) -> Value {
        let outcome = self.status_as("json");
        let status = json(&outcome.stdout)["processes"][0].take();
        assert_eq!(status["protected"], protected, "{outcome}");
        assert!(
            status["detail"].as_str().unwrap().contains(detail),
            "{outcome}"
        );
        assert_eq!(outcome.status.code(), Some((!protected).into()));
        status
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.wait().unwrap();
    }
}

#[track_caller]
fn assert_option(status: &Value, name: &str, value: &str, origin: &str) {
    let expected = json!({"name": name, "value": value, "origin": origin});
    assert!(
        status["options"].as_array().unwrap().contains(&expected),
        "{status}"
    );
}

#[test]
fn preloaded_linked_and_static_programs_are_protected() {
    Running::daemon("idles", "").expect(true, "serves malloc");
    Running::daemon("loses_its_first_thread", "").expect(true, "serves malloc");
    let archive = support::archive();
    let archive = archive.to_str().unwrap();
    let daemon = || program("daemon.c");
    for (built, copies, origin) in [
        (daemon().linked(), "on", "default"),
        (daemon().flags(&[archive, "-s"]), "off", "unavailable"),
        (
            daemon().flags(&[archive, "-static", "-s"]),
            "off",
            "unavailable",
        ),
    ] {
        let running = Running::start(Command::new(built.build()).arg("idles"), "");
        let status = running.expect(true, "serves malloc");
        assert_option(&status, "check_copies", copies, origin);
    }
}

#[test]
fn a_rust_program_is_protected_unless_it_is_handed_back() {
    let built = dependent("rust_daemon", "bin", &[]);
    let status = Running::start(&mut Command::new(&built), "").expect(true, "Rust code");
    assert_option(&status, "entropy", "11", "code");
    assert_option(&status, "check_copies", "off", "unavailable");
    assert_option(&status, "redirect_libc", "off", "unavailable");
    Running::preloaded(&built, "", "").expect(true, "serves malloc");
    Running::start(&mut Command::new(&built), "allocator=system").expect(false, "allocator=system");
}

#[test]
fn a_loaded_library_is_not_enough() {
    Running::daemon("idles", "allocator=system").expect(false, "allocator=system");
    let own = program("daemon.c").flags(&["-DOWN_MALLOC"]).build();
    Running::preloaded(&own, "idles", "").expect(false, "another allocator");
    let plain = program("daemon.c").build();
    Running::start(Command::new(plain).arg("idles"), "").expect(false, "not loaded");
}

#[needs::test(i386)]
fn a_32_bit_program_is_not_overlooked() {
    let built = folder("32-bit").join("daemon");
    let mut compiler = Command::new("cc");
    compiler.args(["-m32", "-nostdlib", "-static", "-fno-stack-protector"]);
    compiler.arg("tests/programs/daemon32.c").arg("-o");
    assert!(compiler.arg(&built).status().unwrap().success());
    Running::start(&mut Command::new(built), "").expect(false, "not loaded");
}

#[test]
fn options_memory_and_faults_are_shown() {
    let running = Running::daemon("frees_twice", "on_error=log,preset=strict,wipe=on");
    let status = running.expect(true, "");
    assert_eq!(status["guarder_version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(status["faults"], json!({"double free": 1}));
    assert_eq!(status["lost_reports"], 0);
    assert!(status["resident_bytes"].as_u64().unwrap() > 100_000);
    assert_option(&status, "preset", "strict", "environment");
    assert_option(&status, "guard_ratio", "20%", "environment");
    assert_option(&status, "wipe", "on", "environment");
    assert_option(&status, "canary", "on", "default");
    let whole = json(&running.status_as("json").stdout);
    assert!(
        has_shape_of(&whole, &json(&stored("status-1.json"))),
        "{whole}"
    );

    let text = running.status_as("text").stdout;
    assert!(
        text.contains("double free: 1") && !text.contains("0x"),
        "{text}"
    );
}

#[test]
fn live_bytes_follow_the_blocks() {
    for (count, size) in [(0, 0), (20_000, 1000), (3, 10 << 20)] {
        let status = Running::daemon(&format!("holds {count} {size}"), "").expect(true, "");
        let (shown, held) = (status["live_bytes"].as_u64().unwrap(), count * size);
        // A small block counts as its slot.
        let expected = held..held + held / 3 + (64 << 10);
        assert!(expected.contains(&shown), "{status}");
    }
}

#[test]
fn a_child_has_none_of_its_parents_faults() {
    let running = Running::daemon("floods_and_forks", "on_error=log");
    assert_eq!(running.expect(true, "")["faults"], json!({}));
    let parent = guarder(&["--status", &running.child.id().to_string()]).succeeds();
    assert!(parent.stdout.contains("invalid free: 10"), "{parent}");
}

#[needs::test(namespaces)]
fn a_report_with_nowhere_to_go_is_counted() {
    let home = folder("nowhere");
    std::fs::create_dir(home.join("jail")).unwrap();
    let mut command = Command::new(program("daemon.c").linked().build());
    command
        .args(["settles", "root", "user", "close"])
        .current_dir(home);
    let status = Running::start(&mut command, "on_error=log").expect(true, "");
    assert_eq!(status["faults"], json!({"double free": 1}));
    assert_eq!(status["lost_reports"], 1);
}

#[track_caller]
fn expect(outcome: Outcome, status: i32, message: &str) {
    assert!(
        outcome.status.code() == Some(status) && outcome.stderr.contains(message),
        "{outcome}"
    );
}

#[test]
fn each_failure_names_its_cause() {
    expect(
        guarder(&["--status", "99999999"]).output(),
        1,
        "no such process",
    );
    for format in ["--format=text", "--format=json"] {
        expect(guarder(&["--status", format]).output(), 125, "add --all");
    }
    let metrics = guarder(&["--status", "--format", "prometheus"]).succeeds();
    assert!(metrics.stdout.contains("guarder_protected{"), "{metrics}");
    expect(
        guarder(&["--status", "--all", "1"]).output(),
        125,
        "not both",
    );
    expect(
        guarder(&["--status", "nginx"]).output(),
        125,
        "is not a process ID",
    );
    expect(
        guarder(&["--status", "--runs=2"]).output(),
        125,
        "--runs does not go with",
    );
    for (damage, message) in [
        ("16 7 1", "has version 7"),
        ("20 255 4", "is damaged"),
        ("576 10 1472", "is damaged"),
    ] {
        let running = Running::daemon(&format!("damages_its_record {damage}"), "");
        expect(running.status_as("text"), 1, message);
    }
}

#[needs::test(namespaces)]
fn a_process_that_may_not_be_read_is_named_so() {
    let running = Running::daemon("idles", "");
    let powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"];
    expect(
        guarder(&["--status", &running.pid])
            .under(&powerless)
            .output(),
        1,
        "permission denied",
    );
}

#[test]
fn a_process_that_exits_meanwhile_is_never_called_unprotected() {
    for _ in 0..100 {
        let mut running = Running::daemon("idles", "");
        let mut status = Command::new(&*LAUNCHER);
        status.args(["--status", "--format=json", &running.pid]);
        let status = status
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        drop(running.child.stdin.take());
        let answer = json(str::from_utf8(&status.wait_with_output().unwrap().stdout).unwrap());
        let has_exited = answer["errors"][0]["error"]
            .as_str()
            .is_some_and(|it| it.contains("has exited"));
        assert!(
            has_exited || answer["processes"][0]["protected"] == true,
            "{answer}"
        );
    }
}

#[test]
fn odd_names_and_a_scrambled_record_stay_text() {
    let home = folder("odd-status");
    let odd = oddly_named(&program("daemon.c").build(), &home);
    let running = Running::preloaded(&odd, "damages_its_record 24 27 552", "");
    let program = running.expect(true, "")["program"].take();
    assert!(
        program
            .as_str()
            .unwrap()
            .ends_with("\nguarder: \u{fffd}\x1b[m")
    );
    for format in ["text", "prometheus"] {
        let text = running.status_as(format).stdout;
        assert!(
            text.contains("?guarder: ") && !text.contains('\x1b'),
            "{text}"
        );
    }
}

#[needs::test(promtool)]
fn prometheus_accepts_odd_names_and_a_scrambled_record() {
    let home = folder("odd-metrics");
    let odd = oddly_named(&program("daemon.c").build(), &home);
    let running = Running::preloaded(&odd, "damages_its_record 24 27 552", "");
    let metrics = home.join("metrics");
    std::fs::write(&metrics, running.status_as("prometheus").stdout).unwrap();
    let mut check = Command::new("promtool");
    check
        .args(["check", "metrics"])
        .stdin(std::fs::File::open(metrics).unwrap());
    assert!(check.status().unwrap().success());
}

#[needs::test(namespaces)]
fn with_all_every_process_is_listed() {
    let script = r#""$0" sh -c '"$0" --status --all; true' "$0"; true"#;
    let alone = ["unshare", "-mpf", "--mount-proc", "sh", "-c", script];
    let list = guarder(&[]).under(&alone).succeeds().stdout;
    let verdicts = list
        .lines()
        .map(|line| line.split_whitespace().nth(1).unwrap());
    assert_eq!(
        Vec::from_iter(verdicts),
        ["PROTECTED", "no", "yes"],
        "{list}"
    );
}
