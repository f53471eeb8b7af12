//! Sandboxes, debugging tools and other machines.

mod support;

use libc::{EINVAL, ENOSYS, EPERM};
use support::{SIGABRT, Scenario, cases_succeed, library, program, scenario};

cases_succeed!(
    "sandbox.c",
    ["", "guard_markers=off", "preset=strict"],
    [only_memory_calls_after_start_up]
);

cases_succeed!("sandbox.c", [""], [without_files]);

/// An error of 0 is a false success.
#[test]
fn system_calls_may_fail_or_lie() {
    for (case, error, from_the_start) in [
        ("without_madvise", 0, true),
        ("without_madvise", 0, false),
        ("without_madvise", EINVAL, true),
        ("without_madvise", EPERM, false),
        ("without_mremap", EPERM, false),
        ("without_getrandom", ENOSYS, true),
    ] {
        let refused = scenario("sandbox.c", case).arg(error);
        refused.arg(u8::from(from_the_start)).succeeds();
    }
}

/// A correct run, and one that guarder stops, both under a tool.
#[track_caller]
fn works_under(tool: &[&str]) {
    let correct = scenario("hooks.c", "allocate_in_every_hook");
    correct.under(tool).succeeds();
    let faulty = scenario("interface.c", "free_with_a_size").arg(101);
    faulty.under(tool).dies(SIGABRT, "size mismatch");
}

#[needs::test(strace)]
fn strace() {
    works_under(&["strace", "--follow-forks", "--output=/dev/null"]);
}

/// Memcheck replaces any library's `malloc`, unless it is told not to.
#[needs::test(valgrind)]
fn valgrind() {
    let valgrind = ["valgrind", "--quiet", "--error-exitcode=1"];
    let beside_guarder = [&valgrind[..], &["--soname-synonyms=somalloc=none"]].concat();
    works_under(&beside_guarder);
    let remapping = scenario("interface.c", "large_blocks_move_and_grow");
    remapping.under(&beside_guarder).succeeds();
    // It is longer than the address at which Valgrind loads it.
    let perl = support::command("perl").arg("-e1");
    perl.under(&["valgrind", "--quiet", "--tool=none"])
        .succeeds();
    let replaced = scenario("operators.cpp", "every_pair");
    replaced.under(&valgrind).succeeds();
}

#[needs::test(gdb)]
fn gdb_shows_the_faulty_function() {
    let preload = format!("set environment LD_PRELOAD={}", library().display());
    let gdb = [
        "gdb",
        "-nx",
        "-batch",
        "-ex",
        &preload,
        "-ex",
        "run",
        "-ex",
        "backtrace",
        "--args",
    ];
    let faulty = program("interface.c").case("free_with_a_size").arg(101);
    let outcome = faulty.without_preload().under(&gdb).succeeds();
    assert!(
        outcome.stdout.contains("in free_with_a_size ()"),
        "{outcome}"
    );
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_processor_without_aes_or_avx() {
    works_under(&["qemu-x86_64", "-cpu", "qemu64"]);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_processor_with_aes_but_no_avx() {
    works_under(&["qemu-x86_64", "-cpu", "Westmere"]);
}

/// An error of 0 kills.
fn advice_filter(error: i32, allowed: &[i32]) -> Scenario {
    let case = scenario("sandbox.c", "advice_is_filtered").arg(error);
    allowed.iter().fold(case, |case, advice| case.arg(advice))
}

#[test]
fn a_filter_may_refuse_any_kind_of_advice() {
    for error in [EPERM, EINVAL] {
        advice_filter(error, &[libc::MADV_DONTNEED]).succeeds();
    }
}

/// The list is the one in `docs/compatibility.md`.
#[test]
fn without_guard_markers_a_filter_that_kills_need_allow_only_the_listed_advice() {
    const MADV_GUARD_REMOVE: i32 = 103;
    let listed = [
        libc::MADV_DONTNEED,
        libc::MADV_POPULATE_READ,
        libc::MADV_POPULATE_WRITE,
        libc::MADV_HUGEPAGE,
        libc::MADV_NOHUGEPAGE,
        MADV_GUARD_REMOVE,
    ];
    let kills = |allowed| advice_filter(0, allowed).options("guard_markers=off");
    kills(&listed).succeeds();
    kills(&listed[1..]).dies(libc::SIGSYS, "");
}

#[test]
fn a_filter_on_the_flags_of_mmap_need_allow_only_four() {
    let usual = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let filtered = scenario("sandbox.c", "mappings_are_filtered");
    (filtered.clone().arg(libc::MAP_PRIVATE)).dies(libc::SIGSYS, "");
    (filtered.arg(usual | libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE)).succeeds();
}

#[test]
fn a_collector_reads_every_writable_mapping() {
    let scan = scenario("scanners.c", "read_every_writable_mapping");
    scan.succeeds();
}

#[needs::test(gdb)]
fn gcore_saves_every_block() {
    let core = support::scratch().join("scanners.core");
    let preload = format!("set environment LD_PRELOAD={}", library().display());
    let save = format!("gcore {}", core.display());
    let commands = ["-ex", &preload, "-ex", "run", "-ex", &save, "--args"];
    let stopped = scenario("scanners.c", "stop_for_the_debugger").without_preload();
    let gdb = [&["gdb", "-nx", "-batch"][..], &commands].concat();
    stopped.under(&gdb).succeeds();
    let saved = std::fs::read(&core).unwrap();
    std::fs::remove_file(core).unwrap();
    let blocks = saved.windows(12).filter(|text| text == b"live block #");
    assert!(blocks.count() >= 20_000);
}
