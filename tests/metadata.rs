//! `metadata=server` and `metadata=pkey` as a program sees them. Attacks on the metadata itself are
//! in `src/heap/tampering.rs`.

mod support;

use support::{SIGABRT, Scenario, emulated, scenario};

const SERVER: &str = "metadata=server";
const PKEY: &str = "metadata=pkey";

fn case(name: &str, options: &str) -> Scenario {
    scenario("metadata.c", name).options(options)
}

/// Makes a test of each case, which must succeed with `options` where the machine allows them.
macro_rules! succeed {
    ($need:ident, $options:ident, [$($case:ident),* $(,)?]) => {$(
        #[needs::test($need)]
        fn $case() {
            case(stringify!($case), $options).succeeds();
        }
    )*};
}

succeed!(
    native,
    SERVER,
    [
        leaves_on_exit,
        leaves_on_crash,
        leaves_on_kill,
        leaves_on_exec,
        stays_after_the_first_thread,
        is_invisible,
        is_invisible_to_a_reaper,
        holds_no_descriptor,
        needs_no_descriptor,
        ignores_signals,
        children_without_handlers,
        children_where_advice_is_ignored,
        daemonises,
        keeps_no_copy_of_the_heap,
        replies_are_read_only,
    ]
);

succeed!(
    keys,
    PKEY,
    [
        key_covers_every_chunk,
        key_in_a_signal_handler,
        key_in_other_threads,
        key_leaves_the_programs_keys_alone,
    ]
);

fn serves_threads_and_children_with_any_other_option(mode: &str) {
    for others in [
        "preset=default",
        "preset=fast",
        "preset=strict",
        "sites=exact,sample=50",
    ] {
        let options = format!("{others},{mode},check_at_exit=on,stats=on");
        case("many_threads", &options).succeeds();
        case("children_have_their_own_ledger", &options).succeeds();
    }
}

#[needs::test(native)]
fn a_child_puts_slots_where_large_blocks_were() {
    case("a_child_puts_slots_where_large_blocks_were", SERVER).succeeds();
}

#[needs::test(native)]
fn the_server_suits_any_other_option() {
    serves_threads_and_children_with_any_other_option(SERVER);
}

#[needs::test(keys)]
fn a_key_suits_any_other_option() {
    serves_threads_and_children_with_any_other_option(PKEY);
}

#[needs::test(native)]
fn a_program_whose_server_dies_stops_even_if_it_would_only_log() {
    for name in ["server_is_killed", "server_is_killed_while_awaited"] {
        case(name, "metadata=server,on_error=log").dies(SIGABRT, "server has died");
    }
}

#[needs::test(native)]
fn a_daemon_learns_of_that_from_its_log() {
    let log = support::scratch().join("server-died.log");
    std::fs::write(&log, "").unwrap();
    let options = format!("{SERVER},log_path={}", log.display());
    case("server_is_killed", &options).dies(SIGABRT, "");
    assert!(
        std::fs::read_to_string(log)
            .unwrap()
            .contains("server has died")
    );
}

#[test]
fn a_mode_that_cannot_be_had_stops_the_program() {
    let refusals = [
        (SERVER, libc::SYS_clone, "server cannot be started"),
        (SERVER, libc::SYS_memfd_create, "server cannot be started"),
        (
            SERVER,
            libc::SYS_set_robust_list,
            "server cannot be started",
        ),
        (PKEY, libc::SYS_pkey_alloc, "no memory protection key"),
    ];
    for (mode, call, message) in refusals {
        if emulated() {
            case("use_heap", mode).dies(SIGABRT, message);
        } else {
            case("start_in_a_sandbox", mode)
                .arg(call)
                .dies(SIGABRT, message);
            case("start_in_a_sandbox", "").arg(call).succeeds();
        }
    }
}
