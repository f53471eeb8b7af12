//! The `guarder` command: runs a program on the allocator, and looks after those that do.

// Rust's own `main` would ignore SIGPIPE and open closed standard streams, and the program would
// inherit both.
#![no_main]

mod arguments;
mod check_config;
mod compare;
mod launch;
mod output;
mod preload;
mod program;
// The library's own parser, so that the two cannot disagree.
#[allow(dead_code, unused_imports)]
#[path = "../../../src/settings/mod.rs"]
mod settings;
mod status;
mod summarize;
mod symbolize;
mod sys;

use std::env;
use std::ffi::c_int;

use arguments::{Command, USAGE};
use output::{complain, print};

/// An exit status, or why the command could not do its work.
type Outcome = Result<c_int, String>;

/// The status of `env` for the same case, which programs seldom use themselves.
const OWN_FAILURE: c_int = 125;

// SAFETY: under `no_main` nothing else defines this symbol.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    run().unwrap_or_else(|message| {
        complain(message);
        OWN_FAILURE
    })
}

fn run() -> Outcome {
    let request = arguments::parse(env::args_os().skip(1))?;
    match request.command {
        Command::Launch => launch::run(&request),
        Command::Help => print(USAGE).map(|()| 0),
        Command::Version => print(concat!("guarder ", env!("CARGO_PKG_VERSION"))).map(|()| 0),
        Command::Status => status::run(&request),
        Command::Summarize => summarize::run(&request),
        Command::Symbolize => symbolize::run(&request),
        Command::CheckConfig => check_config::run(&request),
        Command::Compare => compare::run(&request),
    }
}
