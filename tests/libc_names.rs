//! Code that asks the C library itself for `malloc`: by `RTLD_DEEPBIND`, or by `dlsym`.

mod support;

use std::fs;
use std::path::PathBuf;

use support::{SIGABRT, SIGSEGV, Scenario, library, program, scenario, scratch};

const PROGRAM: &str = "libc_names.c";
const TRADE: &str = "blocks_pass_to_and_from_libcs_functions";
const OWN_BLOCK: &str = "the_library_frees_its_own_block";
const UNCHANGED: &str = "libcs_malloc_is_its_own";

fn plugin(flags: &[&str]) -> PathBuf {
    let plugin = program(PROGRAM).flags(&["-shared", "-fPIC", "-DPLUGIN"]);
    plugin.flags(flags).build()
}

fn with_archive(flags: &[&str], case: &str) -> Scenario {
    let archive = support::archive();
    let linked = program(PROGRAM).flags(&[archive.to_str().unwrap()]);
    let run = linked.flags(flags).case(case).without_preload();
    run.env("PLUGIN", plugin(&[]))
}

#[test]
fn libcs_functions_share_the_heap() {
    for options in ["", "preset=strict", "allocator=system"] {
        scenario(PROGRAM, TRADE).options(options).succeeds();
    }
    with_archive(&[], TRADE).succeeds();
}

#[test]
fn a_deeply_bound_library_is_served_and_checked() {
    let frees = scenario(PROGRAM, "a_deeply_bound_library_frees").env("PLUGIN", plugin(&[]));
    frees.clone().arg(1).succeeds();
    frees.arg(2).dies(SIGABRT, "double free");
}

#[test]
fn the_next_malloc_after_a_later_library_is_ours() {
    let preload = format!("{} {}", library().display(), plugin(&[]).display());
    let case = scenario(PROGRAM, "a_later_library_finds_our_malloc");
    case.env("LD_PRELOAD", preload).succeeds();
}

#[test]
fn a_library_that_is_loaded_before_our_constructor_has_one_heap() {
    with_archive(&["-DEARLY"], OWN_BLOCK).succeeds();
}

#[test]
fn a_family_that_is_partly_exported_is_left_to_libc() {
    let script = scratch().join("some-exports.map");
    fs::write(
        &script,
        "{ global: malloc; calloc; realloc; free; local: *; };",
    )
    .unwrap();
    let flag = format!("-Wl,--version-script={}", script.display());
    with_archive(&[&flag], UNCHANGED).succeeds();
    with_archive(&[&flag], OWN_BLOCK).succeeds();
}

#[test]
fn libc_is_left_alone_unless_guarder_comes_first() {
    let behind = program(PROGRAM).flags(&["-DOWN_MALLOC"]);
    behind.case(UNCHANGED).succeeds();
    let late = scenario(PROGRAM, "load_guarder_late").arg(library().display());
    late.without_preload().succeeds();
}

#[test]
fn a_library_may_lie_below_the_address_it_was_linked_for() {
    let high = plugin(&["-Wl,-Ttext-segment=0x1000000000000"]);
    let linked = program(PROGRAM).flags(&["-Wl,--no-as-needed", high.to_str().unwrap()]);
    linked.linked().case(TRADE).without_preload().succeeds();
}

#[test]
fn libcs_symbols_are_read_only_again() {
    let write = scenario(PROGRAM, "write_to_a_symbol_of_libc");
    write.clone().arg(0).succeeds();
    write.arg(1).dies(SIGSEGV, "");
}

#[test]
fn libc_is_left_alone_on_request() {
    let unchanged = scenario(PROGRAM, UNCHANGED);
    unchanged.clone().options("redirect_libc=off").succeeds();
    assert_eq!(unchanged.output().status.code(), Some(1));
}
