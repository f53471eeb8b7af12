//! Calls are checked however the program was linked and whatever is loaded beside guarder.

mod support;

use std::path::{Path, PathBuf};
use std::process::Command;

use support::{SIGABRT, Scenario, command, library, program};

fn with_flags(flags: &[&str]) -> PathBuf {
    program("one_byte_too_many.c").flags(flags).build()
}

fn beside(others: &[&Path], executable: PathBuf) -> Scenario {
    let all = [&[library()], others].concat();
    command(executable).env("LD_PRELOAD", std::env::join_paths(all).unwrap())
}

#[track_caller]
fn is_checked(scenario: Scenario) {
    scenario.clone().succeeds();
    (scenario.env("TOO_MANY", "1")).dies(SIGABRT, "tried to write bytes 0 to 5");
}

#[needs::test(native)]
fn when_libc_has_another_name() {
    let mut compiler = Command::new("cc");
    let libc = compiler.arg("-print-file-name=libc.so.6").output().unwrap();
    let copy = support::fleet::folder("renamed").join("libc-copy.so");
    std::fs::copy(str::from_utf8(&libc.stdout).unwrap().trim(), &copy).unwrap();
    is_checked(beside(&[&copy], with_flags(&[])));
}

#[test]
fn in_a_constructor_that_comes_before_guarders() {
    let early = with_flags(&["-shared", "-fPIC", "-DEARLY", "-Wl,-z,initfirst"]);
    is_checked(beside(&[&early], with_flags(&[])));
}

#[test]
fn in_an_executable_with_a_copy_of_the_loaders_record() {
    is_checked(command(with_flags(&["-fno-pie", "-no-pie", "-DR_DEBUG"])));
}

/// Its functions come before guarder's, and pass their calls on.
#[needs::test(native, clang)]
fn a_sanitizer_still_sees_every_call() {
    let built = support::fleet::folder("sanitized").join("program");
    let mut clang = Command::new("clang");
    clang.args(["-fsanitize=address", "-fno-builtin", "-w", "-o"]);
    let source = support::root().join("tests/programs/one_byte_too_many.c");
    assert!(clang.arg(&built).arg(source).status().unwrap().success());
    let sanitized = command(built).env("ASAN_OPTIONS", "abort_on_error=1:symbolize=0");
    assert_eq!(sanitized.clone().succeeds().stderr, "");
    (sanitized.env("TOO_MANY", "1")).dies(SIGABRT, "AddressSanitizer: heap-buffer-overflow");
}
