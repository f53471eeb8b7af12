//! C++'s `new` and `delete`, however the program is put together.

mod support;

use support::{Program, SIGABRT, Scenario, emulated, program};

const OPTIONS: [&str; 3] = ["", "preset=strict", "allocator=system"];

fn operators(flags: &[&str]) -> Program {
    program("operators.cpp").flags(flags)
}

fn plugin(host: &Program, flags: &[&str], case: &str) -> Scenario {
    let plugin = operators(&["-shared", "-fPIC", "-Dmain=plugin_main"])
        .flags(flags)
        .build();
    host.case(case).env("PLUGIN", plugin)
}

/// Every operator works and fails as it should, and a size above the block's is reported.
#[track_caller]
fn behaves(run: impl Fn(&str) -> Scenario, options: &[&str]) {
    for options in options {
        let run = |case| run(case).options(options);
        run("every_pair").succeeds();
        run("failure_throws").succeeds();
        run("handler_runs_until_it_gives_up").succeeds();
        run("handler_may_throw").succeeds();
        if !emulated() {
            run("handler_may_make_room").succeeds();
        }
        run("delete_with_a_size").arg(100).succeeds();
    }
    let too_large = run("delete_with_a_size").arg(101);
    too_large.dies(SIGABRT, "size mismatch");
}

#[test]
fn with_a_shared_runtime() {
    behaves(|case| operators(&[]).case(case), &OPTIONS);
}

#[test]
fn linked_to_the_library_with_a_static_runtime() {
    let linked = operators(&["-static-libstdc++", "-static-libgcc"]).linked();
    behaves(|case| linked.case(case).without_preload(), &OPTIONS);
}

#[test]
fn linked_to_the_archive_in_a_static_program() {
    let archive = support::archive();
    let linked = operators(&[archive.to_str().unwrap(), "-static"]);
    behaves(|case| linked.case(case).without_preload(), &OPTIONS[..2]);
}

#[test]
fn loaded_privately_by_a_c_program() {
    for runtime in [&[][..], &["-static-libstdc++"]] {
        let run = |case: &str| plugin(&program("host.c"), runtime, "run_its_case").arg(case);
        behaves(run, &OPTIONS);
    }
}

#[test]
fn an_executable_with_a_private_runtime_trades_objects_with_a_plugin() {
    let host = program("host.cpp").flags(&["-static-libstdc++", "-Wl,--exclude-libs,ALL"]);
    let trade = plugin(&host, &[], "trade_objects");
    trade.options("preset=strict").succeeds();
}

/// The program counts the calls that reach its own definitions, and libstdc++ sets the standard.
#[test]
fn replaced_operators_get_the_calls_that_libstdcxx_gives_them() {
    for part in [
        "SINGLE",
        "ARRAY",
        "ALIGNED",
        "DELETE",
        "SIZED_DELETE",
        "NOTHROW_NEW",
        "MALLOC",
    ] {
        let replaced = operators(&[&format!("-DREPLACE_{part}")]);
        let expected = replaced.case("every_pair").without_preload().succeeds();
        assert_ne!(expected.stdout, "0 0\n");
        let run = |case| replaced.case(case).options("preset=strict");
        assert_eq!(
            run("every_pair").succeeds().stdout,
            expected.stdout,
            "{part}"
        );
        run("failure_throws").succeeds();
        run("handler_may_throw").succeeds();
    }
}

#[test]
fn c_calls_follow_a_replaced_malloc() {
    let replaced = operators(&["-DREPLACE_MALLOC"]);
    replaced.case("c_calls_follow_a_replaced_malloc").succeeds();
}

#[test]
fn a_size_above_the_block_is_reported_beside_replaced_operators() {
    let delete = operators(&["-DREPLACE_DELETE"]).case("delete_with_a_size");
    delete.clone().arg(100).succeeds();
    delete.arg(101).dies(SIGABRT, "size mismatch");
}

#[test]
fn a_smaller_size_or_a_wrong_family_is_reported_only_when_strict() {
    for (case, fault) in [
        ("delete_with_a_size", "size mismatch"),
        ("array_with_single_delete", "family mismatch"),
        ("malloc_with_delete", "family mismatch"),
        ("new_with_free", "family mismatch"),
    ] {
        let sloppy = operators(&[]).case(case).arg(99);
        sloppy.clone().succeeds();
        sloppy.options("preset=strict").dies(SIGABRT, fault);
    }
}

#[test]
fn checks_hold_where_the_executable_has_stubs_for_our_functions() {
    for table in ["-Wl,--hash-style=gnu", "-Wl,--hash-style=sysv"] {
        let fixed = operators(&["-DTAKE_ADDRESSES", "-fno-pie", "-no-pie", table]);
        behaves(|case| fixed.case(case), &OPTIONS);
        let mismatched = fixed.case("array_with_single_delete");
        (mismatched.options("strict_delete=on")).dies(SIGABRT, "family mismatch");
        let sized = fixed.case("free_with_a_size");
        sized.clone().arg(100).succeeds();
        sized.arg(99).dies(SIGABRT, "size mismatch");
    }
}

#[test]
fn a_failed_new_throws_in_a_program_that_hides_its_runtime() {
    let hidden = operators(&["-static-libstdc++", "-Wl,--exclude-libs,ALL"]).linked();
    hidden.case("failure_throws").without_preload().succeeds();
}

/// Named first, the runtime supplies its own operators, which call `malloc`.
#[test]
fn a_hidden_runtime_that_is_linked_first_keeps_its_handler() {
    let hidden = [
        "-static-libstdc++",
        "-static-libgcc",
        "-Wl,--exclude-libs,ALL",
    ];
    let first = operators(&hidden).flags(&["-l:libstdc++.a"]).linked();
    for case in ["failure_throws", "handler_may_throw"] {
        first.case(case).without_preload().succeeds();
    }
}
