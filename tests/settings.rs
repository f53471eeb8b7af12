//! Where a running program's options come from.
//!
//! The file is tested in a private mount namespace, with a scratch folder over `/etc`.

mod support;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::{SIGABRT, Scenario, command, library, program, scenario, scratch};

const PROBE: &str = "which_allocator.c";
const HAND_BACK: &str = "allocator = system\n";

/// A stand-in for `/etc`.
struct Etc {
    folder: PathBuf,
    unshare_flags: &'static str,
}

impl Etc {
    fn new(name: &str) -> Self {
        let allowed = |flags: &&str| {
            let trial = Command::new("unshare").args([flags, "true"]).output();
            trial.is_ok_and(|trial| trial.status.success())
        };
        let unshare_flags = ["-m", "-rm"].into_iter().find(allowed).unwrap();
        let folder = scratch().join("etc").join(name);
        _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder).unwrap();
        Self {
            folder,
            unshare_flags,
        }
    }

    fn file(&self) -> PathBuf {
        self.folder.join("guarder.conf")
    }

    fn write(&self, text: impl AsRef<[u8]>) -> &Self {
        fs::write(self.file(), text).unwrap();
        self
    }

    /// Runs a linked program, so that the tools before it see none of guarder.
    fn run_under(&self, tool: &[&str], executable: &Path) -> Scenario {
        let script = r#"mount -n --bind "$0" /etc && exec "$@""#;
        let enter = [
            "unshare",
            self.unshare_flags,
            "sh",
            "-c",
            script,
            self.folder.to_str().unwrap(),
        ];
        command(executable)
            .without_preload()
            .under(&[&enter, tool].concat())
    }

    fn run(&self, executable: &Path) -> Scenario {
        self.run_under(&[], executable)
    }

    /// A symbolic link to the probe.
    fn alias(&self) -> PathBuf {
        let alias = self.folder.join("alias");
        symlink(linked_probe(), &alias).unwrap();
        alias
    }
}

fn linked_probe() -> PathBuf {
    program(PROBE).linked().build()
}

#[track_caller]
fn expect(run: Scenario, allocator: &str, messages: &[&str]) {
    let outcome = run.succeeds();
    assert_eq!(outcome.stdout.trim(), allocator, "{outcome}");
    assert_eq!(outcome.stderr.lines().count(), messages.len(), "{outcome}");
    for (line, message) in outcome.stderr.lines().zip(messages) {
        assert!(
            line.starts_with("guarder: ") && line.contains(message),
            "{outcome}"
        );
    }
}

#[test]
fn the_variable_is_obeyed() {
    let overflow = scenario(PROBE, "overflow");
    overflow
        .clone()
        .env("GUARDER_OPTIONS_2", "on_error=log")
        .dies(SIGABRT, "heap overflow");
    overflow.options("On-Error = LOG").succeeds();
}

#[test]
fn a_mistake_in_the_variable_stops_the_program() {
    let outcome = scenario(PROBE, "").options("entorpy=12").output();
    assert_eq!((outcome.status.code(), &*outcome.stdout), (Some(2), ""));
    assert!(
        include_str!("../docs/options.md").contains(&format!("```text\n{}```", outcome.stderr)),
        "{outcome}"
    );
}

#[test]
fn help_lists_the_options_in_place_of_running() {
    let outcome = scenario(PROBE, "").options("help=1").succeeds();
    assert!(outcome.stdout.is_empty() && outcome.stderr.contains("entropy=9  (0 to 16)"));
}

#[test]
fn a_program_that_never_allocates_is_stopped_too() {
    let idle = scenario(PROBE, "idle");
    expect(idle.clone(), "", &[]);
    assert_eq!(idle.options("typo").output().status.code(), Some(2));
}

#[test]
fn the_variable_is_read_before_libc_has_started() {
    let early = program(PROBE)
        .flags(&["-DEARLY"])
        .case("GUARDER_OPTIONS=typo");
    expect(early.clone(), "guarder", &[]);
    expect(early.options("allocator=system"), "system", &[]);
}

#[needs::test(native, mounts)]
fn the_file_is_optional_and_the_variable_overrides_it() {
    let etc = Etc::new("order");
    let run = etc.run(&linked_probe());
    expect(run.clone(), "guarder", &[]);
    etc.write(HAND_BACK);
    expect(run.clone(), "system", &[]);
    expect(run.options("allocator=guarder"), "guarder", &[]);
}

#[needs::test(native, mounts)]
fn the_loader_can_preload_into_every_program_but_one() {
    let etc = Etc::new("everywhere");
    let list = etc.folder.join("ld.so.preload");
    fs::write(list, library().as_os_str().as_encoded_bytes()).unwrap();
    let plain = program(PROBE).build();
    let exempt = etc.folder.join("exempt");
    symlink(&plain, &exempt).unwrap();
    etc.write(format!("[exempt]\n{HAND_BACK}"));
    expect(etc.run(&plain), "guarder", &[]);
    expect(etc.run(&exempt), "system", &[]);
    // The exception is not inherited.
    etc.write(format!("[env]\n{HAND_BACK}"));
    expect(etc.run_under(&["env"], &plain), "guarder", &[]);
}

#[needs::test(native, mounts)]
fn a_section_names_the_path_typed_or_the_real_one() {
    let etc = Etc::new("names");
    let alias = etc.alias();
    for (pattern, allocator) in [
        ("alias", "system"),
        ("/*/which_allocator-*", "system"),
        ("other", "guarder"),
    ] {
        etc.write(format!("[{pattern}]\n{HAND_BACK}"));
        expect(etc.run(&alias), allocator, &[]);
    }
}

#[needs::test(native, mounts)]
fn a_broken_file_never_stops_a_program() {
    let etc = Etc::new("broken");
    let run = || etc.run(&linked_probe());

    etc.write(format!("\nentorpy=3\nhelp\n{HAND_BACK}"));
    expect(
        run(),
        "system",
        &["/etc/guarder.conf:2: unknown option", ":3: help"],
    );
    etc.write("?\n".repeat(30_000));
    expect(
        run(),
        "guarder",
        &[":1:", ":2:", ":3:", ":4:", ":5:", "29995 more"],
    );
    etc.write(b"\xff\xfes\0t\0a\0t\0s\0\n\0");
    expect(run(), "guarder", &["UTF-16"]);

    let padded = |length: usize| "\n".repeat(length - HAND_BACK.len()) + HAND_BACK;
    etc.write(padded(65536));
    expect(run(), "system", &[]);
    etc.write(padded(65537));
    expect(run(), "guarder", &["over 64 KiB"]);

    fs::remove_file(etc.file()).unwrap();
    assert!(
        Command::new("mkfifo")
            .arg(etc.file())
            .status()
            .unwrap()
            .success()
    );
    expect(run(), "guarder", &[]);
    fs::remove_file(etc.file()).unwrap();
    fs::create_dir(etc.file()).unwrap();
    expect(run(), "guarder", &["cannot be read"]);
}

#[needs::test(native, mounts)]
fn a_setting_that_the_machine_lacks_is_skipped_only_in_the_file() {
    let etc = Etc::new("keys");
    let without_keys = program("without_keys.c").build();
    let run = etc.run_under(&[without_keys.to_str().unwrap()], &linked_probe());
    run.clone()
        .options("metadata=pkey")
        .dies(SIGABRT, "metadata=pkey");
    etc.write("metadata = pkey");
    expect(run, "guarder", &["metadata=pkey skipped"]);
}

#[needs::test(native, mounts, root)]
fn a_privileged_program_trusts_only_the_file_and_its_real_path() {
    let etc = Etc::new("privileged");
    // The kernel treats any exec with unequal real and effective users as it treats setuid.
    let alias = etc.alias();
    let run = etc.run_under(&["setpriv", "--ruid=65534"], &alias);
    expect(run.clone().options("allocator=system"), "guarder", &[]);
    expect(run.clone().options("typo"), "guarder", &[]);
    etc.write(format!("[alias]\n{HAND_BACK}"));
    expect(run.clone(), "guarder", &[]);
    etc.write(format!("[which_allocator-*]\n{HAND_BACK}"));
    expect(run, "system", &[]);
}
