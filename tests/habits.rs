//! Things that real programs do and glibc's allocator bears: small stacks, locked memory, and
//! pages that they protect or advise on.

mod support;

use support::program;

/// Each case runs on glibc's allocator first, which shows that it asks for nothing more.
macro_rules! borne {
    ($($case:ident $(needs $need:ident)?,)*) => {$(
        #[needs::test($($need)?)]
        fn $case() {
            let case = program("habits.c").flags(&["-Wl,-z,now"]).case(stringify!($case));
            case.clone().without_preload().succeeds();
            for options in ["", "preset=fast"] {
                assert_eq!(case.clone().options(options).succeeds().stderr, "");
            }
        }
    )*};
}

borne! {
    a_coroutine_needs_little_stack,
    a_threads_first_call_needs_little_stack,
    mlockall_locks_every_live_block needs locking,
    mlockall_fits_the_usual_limit,
    the_real_time_recipe_takes_no_page_fault needs locking,
    locked_blocks_use_up_no_limit_once_freed,
    a_block_is_freed_with_a_protected_page_inside,
    a_block_is_protected_whole_for_a_while,
    advice_ends_with_its_block,
    an_aligned_block_is_discarded_whole,
    a_child_works_beside_blocks_kept_from_it,
    blocks_are_freed_while_the_kernel_grants_nothing,
}

/// The deepest call is one in which a generator happens to run out, so one run may not meet it.
#[test]
fn a_coroutine_needs_little_stack_whatever_is_drawn() {
    let program = program("habits.c").flags(&["-Wl,-z,now"]);
    for _ in 0..60 {
        program.case("a_coroutine_needs_little_stack").succeeds();
    }
}

#[test]
fn a_partly_locked_sample_is_freed() {
    let case = program("habits.c").case("a_partly_locked_block_is_freed");
    case.clone().without_preload().succeeds();
    assert_eq!(case.options("sample=1").succeeds().stderr, "");
}
