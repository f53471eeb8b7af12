//! Under `on_error=log`, a call that comes upon many faults reports every one.

mod support;

use support::scenario;

fn reports_each(case: &str) {
    let run = |spoilt: usize| {
        // A slot that is still in quarantine would keep its pages, and its neighbours', from a trim.
        let options = "on_error=log,patrol_interval=off,neighbour_interval=off,quarantine=off";
        let case = scenario("many_faults.c", case).arg(spoilt);
        case.options(options).succeeds().stderr
    };
    assert_eq!(run(0), "");
    assert!(run(20).contains("write after free"));
}

#[test]
fn one_trim_reports_each_damaged_slot() {
    reports_each("one_trim_reports_each");
}

#[needs::test(native)]
fn a_steady_overflow_costs_no_memory() {
    let case =
        scenario("many_faults.c", "a_steady_overflow_costs_no_memory").options("on_error=log");
    assert_eq!(case.clone().arg(0).succeeds().stderr, "");
    assert!(case.arg(1).succeeds().stderr.contains("heap overflow"));
}

#[needs::test(native)]
fn unmapping_at_a_limit_reports_each_write_to_a_released_slot() {
    reports_each("unmapping_at_a_limit_reports_each");
}
