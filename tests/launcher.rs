//! The `guarder` command.

mod support;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use support::fleet::{LAUNCHER, guarder};
use support::{SIGABRT, Scenario, command, library, program, scratch};

const SHOW: &str = r#"echo "$LD_PRELOAD|$GUARDER_OPTIONS|$*""#;

fn launch(launcher: &Path, words: &[&str]) -> Scenario {
    (words.iter()).fold(command(launcher).without_preload(), Scenario::arg)
}

/// A new folder holding copies of `files`, each under the path paired with it.
fn tree(name: &str, files: &[(&Path, &str)]) -> PathBuf {
    let top = scratch().join("launcher").join(name);
    _ = fs::remove_dir_all(&top);
    for (source, place) in files {
        let place = top.join(place);
        fs::create_dir_all(place.parent().unwrap()).unwrap();
        // Copying in this process would let another test's child hold the file open for writing.
        command("cp")
            .without_preload()
            .arg(source.display())
            .arg(place.display())
            .succeeds();
    }
    top
}

fn probe() -> String {
    program("which_allocator.c").build().display().to_string()
}

#[test]
fn the_program_and_its_children_run_on_guarder() {
    let outcome = guarder(&["sh", "-c", "\"$0\"; true", &probe()]).succeeds();
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("guarder\n", ""));
    guarder(&[&probe(), "overflow"]).dies(SIGABRT, "heap overflow");
    assert_eq!(
        command(probe()).without_preload().succeeds().stdout,
        "system\n"
    );
}

#[test]
fn flags_follow_what_was_inherited_and_end_at_the_program() {
    let flags = [
        "--preset",
        "fast",
        "--preset=strict",
        "-o",
        "entropy=5",
        "-owipe=on",
        "--stats",
    ];
    let outcome = guarder(&[&flags[..], &["--", "sh", "-c", SHOW, "sh", "--help", "-o"]].concat())
        .env("LD_PRELOAD", format!("libm.so.6 {}", library().display()))
        .options("entropy=4")
        .succeeds();
    let ours = LAUNCHER.with_file_name("libguarder.so");
    let options = "entropy=4,preset=fast,preset=strict,entropy=5,wipe=on,stats=on";
    assert_eq!(
        outcome.stdout,
        format!("{}:libm.so.6|{options}|--help -o\n", ours.display())
    );
}

#[test]
fn status_and_signals_are_the_programs_own() {
    assert_eq!(
        guarder(&["sh", "-c", "exit 42"]).output().status.code(),
        Some(42)
    );
    let pipe = ["sh", "-c", "kill -PIPE $$"];
    guarder(&pipe).dies(libc::SIGPIPE, "");
    guarder(&pipe)
        .under(&["sh", "-c", r#"trap '' PIPE; exec "$@""#, "sh"])
        .succeeds();
}

#[test]
fn each_failure_has_its_status_and_message() {
    for (words, status, message) in [
        (&[][..], 125, "no program to run"),
        (&["--presets", "ls"], 125, "--presets is not a flag"),
        (&["-o"], 125, "-o needs a value"),
        (&["/"], 126, "cannot run /"),
        (&["/no/such/program"], 127, "cannot run /no/such/program"),
        (
            &["--preset", "stict", "ls"],
            2,
            "bad value \"stict\" for preset",
        ),
    ] {
        let outcome = guarder(words).output();
        assert_eq!(outcome.status.code(), Some(status), "{outcome}");
        assert!(outcome.stderr.contains(message), "{outcome}");
    }
}

#[test]
fn help_version_and_man_page_agree() {
    let version = guarder(&["--version"]).succeeds().stdout;
    assert_eq!(
        version,
        concat!("guarder ", env!("CARGO_PKG_VERSION"), "\n")
    );
    let help = guarder(&["--help"]).succeeds().stdout;
    let man_page = include_str!("../ffi/package/guarder.1.in").replace("\\-", "-");
    assert!(help.contains("--preset"));
    for flag in help
        .split_whitespace()
        .filter(|word| word.starts_with("--"))
    {
        assert!(man_page.contains(flag), "{flag}");
    }
}

#[test]
fn a_program_out_of_reach_gets_a_warning_and_still_runs() {
    let fixed = program("which_allocator.c").flags(&["-static"]).build();
    let script = scratch().join("launcher-script");
    fs::write(&script, format!("#! {}\n", fixed.display())).unwrap();
    let top = tree(
        "warnings",
        &[
            (&fixed, "static"),
            (&script, "script"),
            (probe().as_ref(), "setuid"),
        ],
    );
    for (name, mode, warning) in [
        ("static", 0o700, "is statically linked"),
        ("script", 0o700, "is statically linked"),
        ("setuid", 0o4700, "is setuid"),
    ] {
        fs::set_permissions(top.join(name), fs::Permissions::from_mode(mode)).unwrap();
        let outcome = guarder(&[name]).env("PATH", &top).succeeds();
        assert!(outcome.stderr.contains(warning), "{outcome}");
    }
}

#[test]
fn a_program_for_another_c_library_gets_a_warning() {
    let for_musl = program("which_allocator.c").flags(&["-Wl,--dynamic-linker=/none/ld-musl.so.1"]);
    let outcome = guarder(&[for_musl.build().to_str().unwrap()]).output();
    assert!(outcome.stderr.contains("another C library"), "{outcome}");
    assert_eq!(guarder(&[&probe()]).succeeds().stderr, "");
}

#[test]
fn the_library_is_found_in_the_prefix_or_nothing_runs() {
    for (prefix, place, status, printed) in [
        ("plain", "lib/libguarder.so.0", 0, "guarder\n"),
        ("with space", "lib64/libguarder.so.0", 0, "guarder\n"),
        ("with:colon", "lib/libguarder.so.0", 125, ""),
        ("missing", "elsewhere/libguarder.so.0", 125, ""),
    ] {
        let top = tree(prefix, &[(&LAUNCHER, "bin/guarder"), (library(), place)]);
        let outcome = launch(&top.join("bin/guarder"), &[&probe()]).output();
        assert_eq!(
            (outcome.status.code(), &*outcome.stdout),
            (Some(status), printed),
            "{outcome}"
        );
    }
}
