//! `sweep`: no freed block is reused while a pointer to it remains. qemu-user has no
//! `process_vm_readv`, and so cannot sweep.

mod support;

use std::collections::HashSet;
use std::hint::black_box;

use guarder::{Guarder, Options};
use support::{SIGABRT, Scenario, program};

#[global_allocator]
static ALLOCATOR: Guarder = Guarder::with_options(Options::new().sweep(true));

/// A small slot, a big one, and a large block.
const SIZES: [usize; 3] = [64, 20_000, 8 << 20];

fn case(name: &str, size: usize, options: &str) -> Scenario {
    // Lazy binding would save stale registers deep in the stack.
    let program = program("sweep.c").flags(&["-Wl,-z,now"]).linked();
    let case = program.case(name).arg(size);
    case.options(&format!("sweep=on,{options}"))
}

#[track_caller]
fn passes(name: &str, sizes: &[usize], options: &str) {
    for &size in sizes {
        assert_eq!(case(name, size, options).succeeds().stderr, "");
    }
}

macro_rules! cases {
    ($sizes:expr, [$($name:ident),* $(,)?]) => {$(
        #[needs::test(native)]
        fn $name() {
            passes(stringify!($name), &$sizes, "");
        }
    )*};
}

// Each shows that a pointer there holds the block, and that the block comes back without it.
cases!(
    SIZES,
    [
        in_data,
        in_bss,
        in_tls,
        on_the_stack,
        in_a_register,
        in_a_small_block,
        in_a_large_block,
        in_a_mapping,
        in_a_read_only_mapping,
        in_a_mapped_file,
        in_the_break,
        on_another_threads_stack,
        in_another_threads_tls,
        to_the_middle,
        left_by_realloc,
        only_in_freed_blocks,
    ]
);

cases!([0, 8, 16, 24, 4096, 20_000, 8 << 20], [just_past_the_end]);

cases!(
    [1000],
    [
        mappings_come_and_go,
        a_pointer_lies_beyond_holes,
        a_mapped_file_shrinks,
        untouched_pages_stay_out,
        in_a_file_page_made_read_only,
        lies_among_many_mappings,
        opens_nothing_after_start_up,
        its_descriptors_are_replaced,
        the_first_thread_has_exited,
        a_held_large_block_has_no_pages,
        counts,
        holds_even_at_its_limit,
        scans_before_malloc_fails,
        an_absurd_request_costs_no_scan,
        forks,
        holds_among_threads,
    ]
);

#[needs::test(native)]
fn it_holds_without_privileges_descriptors_or_a_new_kernel() {
    for hindrance in 0..5 {
        let hindered = case("is_hindered", 1000, "").arg(hindrance);
        assert_eq!(hindered.succeeds().stderr, "");
    }
}

#[needs::test(native, overcommit, page_scans)]
fn a_sparse_reservation_costs_little() {
    passes("a_sparse_reservation_costs_little", &[1000], "");
}

#[needs::test(native, unfiltered)]
fn its_page_map_shows_no_physical_address() {
    passes("its_page_map_shows_no_physical_address", &[1000], "");
}

cases!([1000, 40_000], [in_a_block_that_keeps_moving]);

#[needs::test(native)]
fn a_write_to_a_held_block_is_found_at_exit() {
    for size in [64, 20_000] {
        // The patrol must not come upon it first.
        let exits = case(
            "writes_to_a_held_block_and_exits",
            size,
            "patrol_interval=off",
        );
        exits.clone().arg(0).succeeds();
        exits.arg(1).dies(SIGABRT, "write after free");
    }
}

#[needs::test(native)]
fn held_slots_give_up_their_pages() {
    for options in ["", "poison=on"] {
        passes("held_slots_give_up_their_pages", &[400, 20_000], options);
    }
}

cases!([40, 20_000, 300_000], [fills_its_limit_again_and_again]);

#[needs::test(native)]
fn a_double_free_is_found_however_late() {
    for size in SIZES {
        case("frees_again_much_later", size, "").dies(SIGABRT, "guarder: double free");
    }
}

#[needs::test(native)]
fn if_it_cannot_scan_it_says_so_once_and_keeps_holding() {
    for (name, errno) in [
        ("may_not_read_itself", libc::EPERM),
        ("has_no_proc", libc::ENOENT),
        ("sees_no_mappings", libc::ENODATA),
        ("runs_out_of_descriptors_for_a_while", libc::EMFILE),
    ] {
        let warning = format!(
            "sweep: memory cannot be scanned (errno {errno}), so freed blocks are not being reused"
        );
        let text = case(name, 1000, "").succeeds();
        assert_eq!(text.stderr, format!("guarder: {warning}\n"));
        let json = case(name, 1000, "log_format=json").succeeds();
        let line: serde_json::Value = serde_json::from_str(&json.stderr).unwrap();
        assert_eq!(line["warning"], warning);
    }
}

#[needs::test(native)]
fn it_holds_with_every_other_mode() {
    for options in [
        "preset=fast",
        "preset=strict",
        "sites=exact",
        "sample=10",
        "metadata=server",
        "on_error=log,quarantine=off,wipe=off",
    ] {
        passes("holds_among_threads", &SIZES, options);
        passes("forks", &[1000], options);
        passes("counts", &[100], options);
    }
    let snug = "preset=debug,guard_side=after,guard_align=1";
    passes("just_past_the_end", &[8 << 20], snug);
}

#[needs::test(native, keys)]
fn it_holds_under_a_protection_key() {
    passes("holds_among_threads", &SIZES, "metadata=pkey");
    passes("forks", &[1000], "metadata=pkey");
}

#[needs::test(native)]
fn scans_are_rarer_in_a_larger_heap_or_with_a_larger_share() {
    let scans = |heap_mib, share| -> usize {
        let outcome = case("counts_scans", heap_mib, &format!("sweep_share={share}"));
        outcome.succeeds().stdout.parse().unwrap()
    };
    let usual = scans(16, "1/4");
    assert!(usual > 2 * scans(64, "1/4") && 2 * usual < scans(16, "1/16"));
}

#[needs::test(native)]
fn a_short_soak_is_quiet() {
    let soak = support::scenario("soak.c", "soak").arg(4);
    assert_eq!(soak.options("sweep=on").succeeds().stderr, "");
}

#[needs::test(native)]
fn it_works_from_rust() {
    let address = || &raw const *black_box(Box::new([1_u8; 200])) as usize;
    let dangling: HashSet<usize> = (0..1000).map(|_| address()).collect();
    assert_eq!(dangling.len(), 1000);
    let enough = ALLOCATOR.stats().sweeps + 5;
    while ALLOCATOR.stats().sweeps < enough {
        assert!((0..1000).all(|_| !dangling.contains(&address())));
    }
    assert!(ALLOCATOR.stats().held_back_blocks >= 1000);
}
