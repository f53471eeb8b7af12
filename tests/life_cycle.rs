//! Start-up, exit, threads and `fork`.

mod support;

use support::{cases_succeed, emulated, program, scenario};

const PRESETS: [&str; 2] = ["", "preset=strict"];

cases_succeed!(
    "life_cycle.c",
    PRESETS,
    [
        first_call_of_a_thread_with_a_small_stack,
        exit_among_busy_threads,
        main_thread_leaves_first,
    ]
);

cases_succeed!(
    "life_cycle.c",
    [""],
    [calls_while_threads_exit, first_call_in_a_late_destructor]
);

cases_succeed!("hooks.c", PRESETS, [allocate_in_every_hook]);

cases_succeed!(
    "fork.c",
    PRESETS,
    [
        many_handlers_before_the_first_call,
        threads_fork_at_once,
        handler_waits_for_a_thread_that_allocates,
        streams_are_busy,
        children_start_threads_and_fork_again,
    ]
);

// Under all of `strict` the busy threads fill pools of 400 MiB, which each child then trims.
cases_succeed!(
    "fork.c",
    ["", "preset=strict,pool_bytes=64K"],
    [handlers_allocate]
);

cases_succeed!(
    "fork_order.c",
    [""],
    [a_thread_registers_handlers, a_thread_opens_pipes]
);

#[test]
fn any_call_may_come_before_every_constructor() {
    let first = scenario("life_cycle.c", "first_call_of_the_process");
    for call in 0..12 {
        first.clone().arg(call).succeeds();
        first
            .clone()
            .arg(call)
            .options("allocator=system")
            .succeeds();
    }
}

#[test]
fn options_hold_before_every_constructor() {
    let first = scenario("life_cycle.c", "first_call_of_the_process").arg(0);
    let outcome = first.options("entropi=9").output();
    assert!(
        !outcome.status.success() && outcome.stderr.contains("entropi"),
        "{outcome}"
    );
}

#[test]
fn calls_may_follow_the_last_destructor() {
    let late = scenario("life_cycle.c", "calls_after_the_last_destructor");
    assert_eq!(
        late.options("check_at_exit=on").succeeds().stdout,
        "flushed"
    );
}

/// From the 33rd key on, glibc allocates to store a value; 1,024 are all there are.
#[test]
fn the_program_may_take_the_pthread_keys_first() {
    for keys in [40, 1024] {
        let taken = scenario("life_cycle.c", "keys_taken_before_the_first_call");
        taken.arg(keys).succeeds();
    }
}

#[test]
fn children_draw_their_own_addresses() {
    for size in [24, 5000, 1 << 20] {
        let forks = scenario("fork.c", "children_draw_their_own_addresses").arg(size);
        forks.clone().arg(0).succeeds();
        if !emulated() {
            forks.arg("1").succeeds();
        }
    }
}

#[test]
fn a_short_soak_is_quiet() {
    let soak = scenario("soak.c", "soak").arg(4);
    assert_eq!(soak.options("neighbour_interval=1").succeeds().stderr, "");
}

/// Linked from the archive, our handlers come after those of the program.
#[test]
fn earlier_handlers_may_allocate_and_even_start_the_heap() {
    let archive = support::archive();
    let linked = program("fork.c").flags(&[archive.to_str().unwrap()]);
    let run = |case| linked.case(case).without_preload();
    run("handlers_allocate").succeeds();
    run("children_draw_their_own_addresses")
        .arg(24)
        .arg(0)
        .succeeds();
    scenario("fork.c", "heap_starts_inside_fork").succeeds();
    run("heap_starts_inside_fork").succeeds();
}

#[test]
fn a_signal_handler_may_fork_in_the_middle_of_a_call() {
    for child_goes_on in [0, 1] {
        let forks = scenario("fork.c", "fork_in_a_signal_handler").arg(child_goes_on);
        for options in ["", "preset=fast"] {
            assert_eq!(forks.clone().options(options).succeeds().stderr, "");
        }
    }
}

/// A handler that is older than ours stands for the locks that libc takes after all handlers.
#[test]
fn a_stalled_fork_lets_others_allocate() {
    let archive = support::archive();
    let linked = program("fork.c").flags(&[archive.to_str().unwrap()]);
    let stalls = linked.case("a_stalled_fork_lets_others_allocate");
    stalls.without_preload().succeeds();
}
