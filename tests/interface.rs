//! The C interface: glibc's behaviour, the exports, and the ways to link.

mod support;

use std::collections::BTreeSet;
use std::process::Command;

use support::{SIGABRT, SIGSEGV, cases_succeed, library, program, scenario};

const PRESETS: [&str; 3] = ["", "preset=fast", "preset=strict"];

cases_succeed!(
    "interface.c",
    PRESETS,
    [
        failures_set_errno,
        success_leaves_errno_alone,
        null_and_zero,
        every_alignment,
        page_aligned_blocks_may_be_protected,
        huge_blocks_may_be_freed_read_only,
        usable_size_is_usable,
        growing_in_tiny_steps_copies_little,
        other_names_share_the_heap,
    ]
);

#[test]
fn allocator_system_hands_every_call_to_glibc() {
    for case in [
        "failures_set_errno",
        "null_and_zero",
        "every_alignment",
        "usable_size_is_usable",
        "other_names_share_the_heap",
    ] {
        let handed_back = scenario("interface.c", case).options("allocator=system");
        handed_back.succeeds();
    }
    let figures = scenario("interface.c", "figures_are_true").options("allocator=system");
    assert!(figures.succeeds().stderr.starts_with("Arena 0:"));
}

#[test]
fn figures_are_true() {
    let outcome = scenario("interface.c", "figures_are_true").succeeds();
    assert!(outcome.stderr.contains("in use bytes"), "{outcome}");
    assert!(outcome.stdout.starts_with("<malloc version="), "{outcome}");
    assert!(
        outcome
            .stdout
            .contains(r#"<total type="mmap" count="1" size="41943040"/>"#)
    );
}

#[test]
fn trim_releases_memory() {
    if !support::emulated() {
        scenario("interface.c", "trim_releases_memory").succeeds();
    }
}

#[test]
fn an_empty_block_faults_on_access() {
    let read = scenario("interface.c", "read_an_empty_block");
    read.clone().arg(1).succeeds();
    read.arg(0).dies(SIGSEGV, "");
}

#[test]
fn free_sized_checks_the_size() {
    let free = scenario("interface.c", "free_with_a_size");
    free.clone().arg(100).succeeds();
    free.clone().arg(99).dies(SIGABRT, "size mismatch");
    free.arg(101).dies(SIGABRT, "size mismatch");
}

#[test]
fn the_archive_links_with_a_shared_or_a_static_libc() {
    let archive = support::archive();
    for libc in ["-pie", "-static", "-static-pie"] {
        let linked = program("interface.c").flags(&[archive.to_str().unwrap(), libc]);
        let run = |case| linked.case(case).without_preload();
        run("every_alignment").succeeds();
        run("every_alignment").options("sites=exact").succeeds();
        run("figures_are_true").succeeds();
        run("read_an_empty_block").arg(0).dies(SIGSEGV, "");
    }
}

fn readelf(option: &str) -> String {
    let mut readelf = Command::new("readelf");
    readelf.args(["--wide", option]).arg(library());
    String::from_utf8(readelf.output().unwrap().stdout).unwrap()
}

#[test]
fn the_library_needs_libc_alone() {
    let dynamic = readelf("--dynamic");
    let mut needed = dynamic.lines().filter(|line| line.contains("NEEDED"));
    assert!(needed.next().unwrap().contains("[libc.so.6]"), "{dynamic}");
    assert!(needed.all(|line| line.contains("[ld-linux")), "{dynamic}");
}

#[test]
fn the_library_needs_nothing_that_glibc_2_31_lacks() {
    let versions = readelf("--version-info");
    let minor_versions = versions.split("GLIBC_2.").skip(1).map(|rest| {
        let digits = rest.split(|letter: char| !letter.is_ascii_digit()).next();
        digits.unwrap().parse::<u32>().unwrap()
    });
    assert!(minor_versions.max().unwrap() <= 31, "{versions}");
}

#[test]
fn the_library_leaves_a_shadow_stack_on() {
    if readelf("--file-header").contains("X86-64") {
        assert!(readelf("--notes").contains("SHSTK"));
    }
}

#[test]
fn the_library_exports_its_interface_and_nothing_else() {
    const EXPECTED: &str = "
        malloc calloc realloc reallocarray free free_sized free_aligned_sized cfree
        aligned_alloc memalign posix_memalign valloc pvalloc malloc_usable_size
        mlockall malloc_trim mallopt mallinfo mallinfo2 malloc_info malloc_stats
        dlopen dlmopen dlsym dlvsym sigaction signal __sysv_signal prctl chroot
        __libc_malloc __libc_calloc __libc_realloc __libc_free __libc_memalign
        __libc_valloc __libc_pvalloc __libc_mallinfo __libc_mallopt";
    let header = include_str!("../ffi/include/guarder.h");
    let declared = (header.split([' ', '*']))
        .filter_map(|word| Some(word.split_once('(')?.0))
        .filter(|name| name.starts_with("guarder_"));
    let checked = support::scenario("calls.c", "lists_functions")
        .succeeds()
        .stdout;
    let declared = declared.chain(checked.split_whitespace().step_by(2));
    let symbols = readelf("--dyn-syms");
    let (operators, functions): (BTreeSet<_>, BTreeSet<_>) = (symbols.lines())
        .filter(|line| line.contains(" GLOBAL ") || line.contains(" WEAK "))
        .filter(|line| !line.contains(" UND "))
        .filter_map(|line| line.split_whitespace().last())
        .partition(|name| name.starts_with("_Z"));
    assert_eq!(operators.len(), 20, "{operators:?}");
    assert_eq!(
        functions,
        EXPECTED.split_whitespace().chain(declared).collect()
    );
}
