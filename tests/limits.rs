//! Limits on memory, address space and mappings. qemu-user hides all of these.

mod support;

use support::{cases_succeed, scenario};

cases_succeed!(
    "limits.c",
    [""],
    [
        address_limit_from_the_start,
        address_limit_set_later,
        data_limit,
        drifting_sizes_reuse_memory,
        producer_and_consumer_stay_level,
        quiet_threads_stay_cheap,
        a_higher_limit_never_holds_less,
        threads_that_take_turns_share_memory,
        memory_goes_back_when_threads_exit,
        one_block_of_each_size_maps_little,
    ]
);

cases_succeed!(
    "limits.c",
    ["", "guard_markers=off"],
    [
        small_program_in_64_mib,
        thread_starts_while_memory_is_out,
        sparse_calloc_stays_cheap,
        large_blocks_spare_mappings,
        locked_blocks_come_back_zeroed,
        everything_locked needs locking,
        core_dump_stays_small,
        untouched_blocks_stay_out_of_memory,
        growth_is_linear_after_a_refusal,
        page_tables_go_back_as_sizes_drift,
        huge_blocks_outnumber_mappings needs overcommit,
    ]
);

cases_succeed!(
    "limits.c",
    ["", "metadata=server"],
    [memory_goes_back_from_any_thread]
);
cases_succeed!(
    "limits.c",
    ["", "guard_markers=on", "guard_markers=off"],
    [program_takes_nearly_every_mapping]
);
cases_succeed!("limits.c", ["", "preset=debug"], [growth_is_linear]);
cases_succeed!(
    "limits.c",
    ["", "guard_markers=off", "sites=on"],
    [each_phase_gets_the_whole_limit]
);

#[test]
fn absurd_sizes_are_refused_as_glibc_refuses_them() {
    let absurd = scenario("limits.c", "absurd_sizes");
    let expected = absurd.clone().without_preload().succeeds().stdout;
    assert!(expected.len() >= 4);
    assert_eq!(absurd.succeeds().stdout, expected);
}

#[test]
fn without_guard_markers_guards_thin_out_and_the_statistics_say_so() {
    let filled = scenario("limits.c", "small_blocks_spare_mappings");
    let outcome = filled.options("guard_markers=off,stats=1").succeeds();
    let figure = |name| -> usize {
        let (_, rest) = outcome.stderr.split_once(name).unwrap();
        rest.split_whitespace().next().unwrap().parse().unwrap()
    };
    assert!(
        figure("guards_placed") > 10_000 && figure("guards_skipped") > 0,
        "{outcome}"
    );
}
