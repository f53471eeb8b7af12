//! Every checked string, formatting and I/O function, beside glibc's.

mod support;

use proptest::prelude::*;
use support::{SIGABRT, Scenario, cases_succeed, library, program, scenario};

/// The fields of `given` in `calls.c`.
#[derive(Clone, Copy, Debug)]
struct Given {
    offset: usize,
    length: usize,
    limit: usize,
    seed: u32,
    spare_to: i32,
    spare_from: i32,
}

impl Given {
    /// Both blocks are just long enough, and a limit is loose.
    fn tight(length: usize) -> Self {
        Self {
            offset: 4,
            length,
            limit: length + 100,
            seed: 0,
            spare_to: 0,
            spare_from: 0,
        }
    }

    fn call(self, function: &str) -> Scenario {
        let call = scenario("calls.c", "calls").arg(function).arg(self.offset);
        let call = call.arg(self.length).arg(self.limit).arg(self.seed);
        call.arg(self.spare_to).arg(self.spare_from)
    }

    fn on_glibc(self) -> String {
        self.call("all").without_preload().succeeds().stdout
    }
}

/// The functions that have this letter among their arguments.
fn functions_with(letter: char) -> Vec<String> {
    let list = scenario("calls.c", "lists_functions").succeeds().stdout;
    let rows = list.lines().map(|line| line.split_once(' ').unwrap());
    let names = rows.filter(|(_, letters)| letters.contains(letter));
    let names: Vec<_> = names.map(|(name, _)| name.to_owned()).collect();
    assert!(names.len() > 30);
    names
}

fn within_blocks() -> impl Strategy<Value = Given> {
    let length = || prop_oneof![0..4_usize, 0..130_usize, 460..520_usize, 0..9000_usize];
    let limit = prop_oneof![4 => length(), 1 => Just(i32::MAX as usize)];
    let spare = || prop_oneof![Just(0), 0..20];
    (0..5_usize, length(), limit, 0..100_u32, spare(), spare()).prop_map(
        |(words, length, limit, seed, spare_to, spare_from)| Given {
            offset: 4 * words,
            length,
            limit,
            seed,
            spare_to,
            spare_from,
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn within_their_blocks_all_do_as_glibcs(
        given in within_blocks(),
        options in prop::sample::select(&["", "check_copies=exact", "check_copies=off", "preset=debug"]),
    ) {
        let ours = given.call("all").options(options).succeeds();
        prop_assert_eq!(ours.stderr, "");
        prop_assert_eq!(ours.stdout, given.on_glibc());
    }
}

#[test]
fn each_is_stopped_from_writing_one_byte_too_many() {
    for function in functions_with('t') {
        for (length, options) in [(12, ""), (5000, ""), (4092, "preset=debug")] {
            let given = Given {
                spare_to: -1,
                ..Given::tight(length)
            };
            let call = given.call(&function).options(options);
            let stopped = call.dies(SIGABRT, "tried to write bytes 4 to");
            assert!(stopped.stderr.contains(" make_call+0x"), "{stopped}");
        }
    }
}

#[test]
fn reading_one_byte_too_many_is_stopped_if_it_leaves_the_process_or_checks_are_exact() {
    let given = Given {
        spare_from: -1,
        limit: 12,
        ..Given::tight(12)
    };
    for function in functions_with('f') {
        let call = given.call(&function);
        (call.clone().options("check_copies=exact")).dies(SIGABRT, "tried to read bytes 4 to");
        if function.contains("write") || function.contains("send") {
            call.dies(SIGABRT, "tried to read bytes 4 to");
        } else if function.contains("mem") {
            call.succeeds();
        }
    }
    let stopped = scenario("calls.c", "sends_too_much").dies(SIGABRT, "heap overflow");
    assert_eq!(stopped.stdout, "");
}

#[test]
fn a_trial_run_carries_out_an_overflow_that_stays_in_its_slot() {
    for length in [12, 1000] {
        let given = Given {
            spare_to: -1,
            ..Given::tight(length)
        };
        let logged = given.call("all").options("on_error=log").succeeds();
        assert!(logged.stderr.contains("tried to write"), "{logged}");
        assert_eq!(logged.stdout, Given::tight(length).on_glibc());
    }
}

#[test]
fn a_trial_run_keeps_a_long_overflow_from_other_blocks() {
    let case = scenario("calls.c", "overflows_far");
    let logged = case.options("on_error=log").succeeds();
    assert_eq!(logged.stderr.matches("guarder: ").count(), 5, "{logged}");
}

cases_succeed!(
    "calls.c",
    ["", "preset=debug", "check_copies=off"],
    [
        sprintf_appends_to_its_own_text,
        failures_are_libcs,
        a_probe_of_one_byte_is_refused_quietly,
        truncation_stores_less_than_it_returns,
        waiting_calls_can_be_cancelled,
    ]
);

#[test]
fn a_truncated_datagram_can_still_overflow() {
    let case = scenario("calls.c", "truncation_stores_less_than_it_returns");
    case.arg("further")
        .dies(SIGABRT, "tried to write bytes 0 to 10");
}

#[test]
fn cancellation_unwinds_through_the_checks() {
    let unwinding = program("calls.c").flags(&["-fexceptions"]);
    unwinding.case("waiting_calls_can_be_cancelled").succeeds();
}

#[test]
fn a_hook_gets_each_call_once_in_either_order() {
    let hooks = program("call_hooks.c").flags(&["-shared", "-fPIC"]).build();
    let (ours, hooks) = (library().display(), hooks.display());
    // A loose `fgets` that fills its block makes a second call, to see whether the line goes on.
    let given = Given {
        spare_to: 1,
        ..Given::tight(12)
    };
    for preload in [format!("{hooks} {ours}"), format!("{ours} {hooks}")] {
        let hooked = given.call("all").env("LD_PRELOAD", &preload).succeeds();
        assert_eq!(hooked.stdout, given.on_glibc());
        let given = Given {
            spare_to: -1,
            ..given
        };
        let overflow = given.call("sprintf").env("LD_PRELOAD", &preload);
        overflow.dies(SIGABRT, "tried to write");
    }
}

#[test]
fn a_namesake_with_another_librarys_version_gets_no_call() {
    let flags = ["-shared", "-fPIC", "-DFOREIGN", "-Wl,--default-symver"];
    let foreign = program("call_hooks.c").flags(&flags).build();
    let preload = format!("{} {}", library().display(), foreign.display());
    let call = Given::tight(12).call("all").env("LD_PRELOAD", preload);
    assert_eq!(call.succeeds().stdout, Given::tight(12).on_glibc());
}
