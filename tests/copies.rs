//! Object sizes, and copies that are checked against them.

mod support;

use support::{SIGABRT, Scenario, library, program};

const WRITES: [&str; 6] = [
    "memcpy",
    "memmove",
    "memset",
    "memcpy_chk",
    "memmove_chk",
    "memset_chk",
];
const READS: [&str; 4] = [
    "memcpy from",
    "memmove from",
    "memcpy_chk from",
    "memmove_chk from",
];
const SIZES: [i64; 3] = [10, 5000, 1 << 20];
const OPTIONS: [&str; 8] = [
    "",
    "check_copies=exact",
    "preset=fast",
    "preset=strict",
    "sample=10",
    "sweep=on",
    "check_copies=off",
    "allocator=system",
];

fn case(name: &str) -> Scenario {
    program("copies.c").linked().case(name)
}

fn touches(size: i64, offset: i64, length: i64, how: &str) -> Scenario {
    let case = case("touches");
    case.arg(size).arg(offset).arg(length).arg(how)
}

#[track_caller]
fn stops_one_byte_too_many(options: &str, verb: &str, forms: &[&str]) {
    for (how, size) in forms.iter().flat_map(|how| SIZES.map(|size| (how, size))) {
        touches(size, 3, size - 3, how).options(options).succeeds();
        let too_many = touches(size, 3, size - 2, how).options(options);
        let stopped = too_many.dies(SIGABRT, "guarder: heap overflow");
        let bytes = format!("tried to {verb} bytes 3 to {size} of the block");
        assert!(stopped.stderr.contains(&bytes), "{stopped}");
        assert!(stopped.stderr.contains(" touch+0x"), "{stopped}");
    }
}

#[test]
fn object_sizes_are_exact_from_any_pointer() {
    for options in ["", "preset=fast", "preset=strict", "preset=debug"] {
        let case = case("knows_object_sizes");
        case.options(options).succeeds();
    }
}

#[test]
fn writing_one_byte_too_many_is_stopped_in_every_function() {
    stops_one_byte_too_many("", "write", &WRITES);
}

#[test]
fn exact_checks_stop_reading_one_byte_too_many() {
    stops_one_byte_too_many("check_copies=exact", "read", &READS);
}

#[test]
fn by_default_a_read_is_stopped_once_it_leaves_the_slot() {
    for how in READS {
        for size in [10, 5000, (1 << 20) + 1] {
            let within = touches(size, 0, size + 4, how).succeeds();
            assert_eq!(within.stderr, "");
            touches(size, 0, 2 * size + 100, how).dies(SIGABRT, "tried to read bytes");
        }
    }
}

#[test]
fn the_option_decides() {
    // The block is never freed, so nothing else looks at its canary.
    let overflows =
        |options| touches(10, 0, 11, "memset").options(&format!("{options},patrol_interval=off"));
    for options in ["check_copies=off", "preset=fast"] {
        overflows(options).succeeds();
    }
    for options in [
        "preset=fast,check_copies=on",
        "preset=strict",
        "metadata=server",
    ] {
        overflows(options).dies(SIGABRT, "tried to write");
    }
}

#[test]
fn other_stray_copies_are_stopped() {
    touches(0, 0, 1, "memset").dies(SIGABRT, "heap overflow");
    touches(10, 0, -1, "memset").dies(SIGABRT, "heap overflow");
    touches(1 << 20, -1, 2, "memcpy").dies(SIGABRT, "heap underflow");
    for size in SIZES {
        let freed = case("copies_a_freed_block").arg(size);
        freed.dies(SIGABRT, "use after free");
    }
    for options in ["", "check_copies=off", "allocator=system"] {
        let fortified = case("exceeds_what_the_compiler_knows").options(options);
        fortified.dies(SIGABRT, "buffer overflow detected");
    }
}

#[test]
fn an_over_read_is_stopped_or_else_cut_short() {
    let echo = case("echoes_too_much");
    (echo.clone()).dies(SIGABRT, "tried to read bytes 0 to 65535 of the block");
    let logged = echo.options("on_error=log").succeeds();
    assert_eq!(logged.stderr.matches("guarder: ").count(), 2, "{logged}");
}

#[test]
fn correct_copies_pass() {
    for options in OPTIONS {
        let passed = case("copies_correctly").options(options);
        let passed = passed.succeeds();
        assert_eq!(passed.stderr, "");
    }
    case("maps_where_a_block_was").succeeds();
}

#[needs::test(keys)]
fn copies_are_checked_under_a_protection_key() {
    case("copies_correctly").options("metadata=pkey").succeeds();
    let overflow = touches(10, 0, 11, "memset").options("metadata=pkey");
    overflow.dies(SIGABRT, "tried to write");
}

/// Preloading `other` before guarder, and after it.
fn both_orders(other: &str) -> [String; 2] {
    let other = program(other).flags(&["-shared", "-fPIC"]).build();
    let (ours, other) = (library().display(), other.display());
    [format!("{other} {ours}"), format!("{ours} {other}")]
}

#[test]
fn a_hook_gets_the_programs_copies_and_none_of_ours() {
    for preload in both_orders("copy_hook.c") {
        for options in ["", "preset=strict", "check_copies=off"] {
            case("reaches_a_hook")
                .env("LD_PRELOAD", &preload)
                .options(options)
                .succeeds();
        }
        touches(10, 0, 11, "memcpy")
            .env("LD_PRELOAD", &preload)
            .dies(SIGABRT, "tried to write");
    }
}

#[test]
fn copies_work_before_the_library_is_relocated() {
    for preload in both_orders("early_copy.c") {
        case("copies_correctly")
            .env("LD_PRELOAD", preload)
            .succeeds();
    }
}

#[test]
fn the_archive_leaves_copies_to_libc() {
    let archive = support::archive();
    let linked = program("copies.c").flags(&["-static", archive.to_str().unwrap()]);
    let case = |name| linked.case(name).without_preload();
    case("knows_object_sizes").succeeds();
    case("copies_correctly").succeeds();
    case("copies_a_freed_block").arg(10).succeeds();
}

#[test]
fn no_stray_write_can_redirect_a_call() {
    for function in ["memmove", "read", "dlopen", "pthread_setspecific"] {
        case("targets_are_read_only").arg(function).succeeds();
    }
}
