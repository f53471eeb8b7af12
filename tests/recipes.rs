//! The manual's recipes for `cargo test` and for libFuzzer.

mod support;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::{Scenario, command, root, scratch};

/// `cargo test` in a crate whose tests overflow a block if `index` is 7.
fn cargo_test(kind: &str, index: &str) -> Scenario {
    let (root, folder) = (root(), scratch().join("tested"));
    let sources = root.join("tests/programs/tested");
    let manifest = format!(
        "package = {{ name = 'tested', edition = '2024' }}
        lib.path = {:?}
        test = [{{ name = 'integration', path = {:?} }}]
        dependencies.guarder = {{ path = {root:?}, optional = true }}
        features.in-lib = ['dep:guarder']
        workspace = {{}}",
        sources.join("src/lib.rs"),
        sources.join("tests/integration.rs"),
    );
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("Cargo.toml"), manifest).unwrap();
    fs::copy(root.join("Cargo.lock"), folder.join("Cargo.lock")).unwrap();
    command(env!("CARGO"))
        .without_preload()
        .env("INDEX", index)
        .env("CARGO_TARGET_DIR", folder.join("target"))
        .arg("test")
        .arg("--offline")
        .arg(format!("--manifest-path={}/Cargo.toml", folder.display()))
        .arg(kind)
}

#[test]
fn both_recipes_cover_every_kind_of_cargo_test() {
    support::library();
    let launcher = support::cargo(&["--package=guarder-launcher"]).join("guarder");
    let manual = include_str!("../docs/install.md");
    let table = manual
        .lines()
        .find(|it| it.starts_with("[target."))
        .unwrap();
    let runner = format!(
        "--config={}.runner = {launcher:?}",
        table.trim_matches(['[', ']'])
    );
    for kind in ["--lib", "--test=integration", "--doc"] {
        cargo_test(kind, "7").succeeds();
        for recipe in ["--features=in-lib", &runner] {
            let harmless = cargo_test(kind, "6").arg(recipe).succeeds();
            assert!(harmless.stdout.contains(" 1 passed"), "{harmless}");
            let buggy = cargo_test(kind, "7").arg(recipe).output();
            let reported = buggy.to_string().contains("guarder: heap overflow");
            assert!(reported && !buggy.status.success(), "{buggy}");
        }
    }
    // The recipe for `unsafe` code traps reads too.
    let read = |index| {
        let words = ["--features=in-lib", "--", "--ignored"];
        let test = words.iter().fold(cargo_test("--lib", index), Scenario::arg);
        test.options("preset=debug,guard_side=after,guard_align=1")
    };
    assert!(read("6").succeeds().stdout.contains(" 1 passed"));
    let buggy = read("7").output();
    assert!(buggy.stderr.contains("guarder: heap overflow"), "{buggy}");
    let fuzzed = cargo_test("--lib", "7").env("RUSTFLAGS", "--cfg fuzzing");
    fuzzed.arg(runner).succeeds();
}

fn fuzzer(name: &str, flags: &[&str]) -> PathBuf {
    let (built, libraries) = (scratch().join(name), support::library().parent().unwrap());
    let mut clang = Command::new("clang");
    clang.args(["-g", "-O1", "-fsanitize=fuzzer", "-Iffi/include"]);
    clang.arg("examples/fuzz_target.c").args(flags);
    clang.arg("-L").arg(libraries).arg("-lguarder");
    clang.arg(format!("-Wl,-rpath,{}", libraries.display()));
    assert!(clang.arg("-o").arg(&built).status().unwrap().success());
    built
}

/// Fuzzes until the fault is found, and says whether the input that was saved has the bug.
fn blames_rightly(fuzzer: &Path, seed: u32) -> bool {
    let saved = fuzzer.with_extension("crash");
    _ = fs::remove_file(&saved);
    let outcome = command(fuzzer)
        .without_preload()
        .env("UBSAN_OPTIONS", "symbolize=0")
        .arg(format!("-seed={seed}"))
        .arg(format!("-exact_artifact_path={}", saved.display()))
        .output();
    let reported = outcome.stderr.contains("guarder: write after free");
    assert!(reported, "{outcome}");
    fs::read(saved).unwrap().starts_with(b"()")
}

#[needs::test(clang)]
fn libfuzzer_saves_the_input_that_did_the_damage() {
    let checked = fuzzer("fuzzer", &[]);
    assert!((1..=5).all(|seed| blames_rightly(&checked, seed)));
    let too_short_for_the_bug = command(checked).arg("-max_len=1").arg("-runs=1000");
    too_short_for_the_bug.without_preload().succeeds();

    // Without the check, most runs save a later input.
    let unchecked = fuzzer("late-fuzzer", &["-Dguarder_check_heap=getpid"]);
    assert!(!(1..=30).all(|seed| blames_rightly(&unchecked, seed)));
}
