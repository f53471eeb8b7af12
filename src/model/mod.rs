//! A model of the heap, which the property tests and the fuzzers in `fuzz/` share.
//!
//! Any bytes are a script: options, a seed, and a program's calls. The script runs on a heap of its
//! own, and panics where the heap breaks a promise. None of this is in an ordinary build.
//! With `GUARDER_TEST_TRACE` set, a script prints each step before it takes it.

#![allow(unsafe_code)]

mod block;
mod bugs;
mod calls;
#[cfg(test)]
mod footprint;
mod kernel;
mod program;
mod script;
#[cfg(test)]
mod tampering;
#[cfg(test)]
mod threads;

use self::calls::Process;
use self::kernel::Kernel;
use self::program::Program;
use self::script::{Setup, Step};
pub use crate::modes::server::hostile::send_messages;

/// What goes wrong while a script runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// Nothing, so there must be no report and no failed call.
    None,
    /// The program has bugs. Each must be reported, and nothing else.
    Bugs,
    /// The kernel refuses calls, which may make the heap's fail, but must do no other harm.
    Refusals,
}

/// Runs the script that `bytes` spell.
pub fn run(bytes: &[u8], trouble: Trouble) {
    let Some((setup, steps)) = bytes.split_first_chunk() else {
        return;
    };
    let setup = Setup::decode(setup, trouble);
    let is_traced = std::env::var_os("GUARDER_TEST_TRACE").is_some();
    let trace = |event: &dyn core::fmt::Debug| _ = is_traced.then(|| std::eprintln!("{event:?}"));
    trace(&setup);
    let kernel = Kernel::stand_in(setup.quirks);
    if trouble == Trouble::Refusals {
        kernel.plan(setup.first_refusal);
    }
    let process = Process::start(&setup.options, setup.seed);
    let Some(mut program) = (process.as_ref()).and_then(|it| Program::start(&it.runtime, &kernel))
    else {
        return assert!(kernel.has_refused(), "no heap for {setup:?}");
    };
    program.heap.guards.count_mappings(setup.mappings_taken);
    for step in steps.as_chunks().0 {
        let step = Step::decode(step, trouble);
        trace(&step);
        program.take(step);
    }
    program.heap.guards.count_mappings(-setup.mappings_taken);
    program.finish();
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Shrinks by whole steps.
    fn scripts() -> impl Strategy<Value = std::vec::Vec<u8>> {
        let steps = vec(any::<[u8; Step::LEN]>(), 0..120);
        (any::<[u8; Setup::LEN]>(), steps)
            .prop_map(|(setup, steps)| [&setup, steps.as_flattened()].concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24,
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_correct_program_is_served_without_a_report(script in scripts()) {
            run(&script, Trouble::None);
        }

        #[test]
        fn each_bug_is_reported_and_nothing_else(script in scripts()) {
            run(&script, Trouble::Bugs);
        }

        #[test]
        fn a_refused_system_call_does_no_harm(script in scripts()) {
            run(&script, Trouble::Refusals);
        }
    }
}
