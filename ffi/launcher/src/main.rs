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
mod profile;
mod program;
// The library's own parser, so that the two cannot disagree.
#[allow(dead_code, unused_imports)]
#[path = "../../../src/settings/mod.rs"]
mod settings;
mod status;
mod summarize;
mod symbolize;
mod sys;

use std::ffi::{CStr, OsStr, OsString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;

use arguments::{Command, USAGE};
use output::{complain, print};

/// An exit status, or why the command could not do its work.
type Outcome = Result<c_int, String>;

/// The status of `env` for the same case, which programs seldom use themselves.
const OWN_FAILURE: c_int = 125;

// SAFETY: under `no_main` nothing else defines this symbol.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn main(count: c_int, words: *const *const c_char) -> c_int {
    // Without Rust's `main`, `env::args` is empty on musl.
    let words = (1..count as usize).map(|index| {
        // SAFETY: the C library passes that many strings, which last as long as the process.
        let word = unsafe { CStr::from_ptr(*words.add(index)) };
        OsStr::from_bytes(word.to_bytes()).to_owned()
    });
    run(words).unwrap_or_else(|message| {
        complain(message);
        OWN_FAILURE
    })
}

fn run(words: impl Iterator<Item = OsString>) -> Outcome {
    let request = arguments::parse(words)?;
    match request.command {
        Command::Launch => launch::run(&request),
        Command::Help => print(USAGE).map(|()| 0),
        Command::Version => print(concat!("guarder ", env!("CARGO_PKG_VERSION"))).map(|()| 0),
        Command::Status => status::run(&request),
        Command::Profile => profile::run(&request),
        Command::Summarize => summarize::run(&request),
        Command::Symbolize => symbolize::run(&request),
        Command::CheckConfig => check_config::run(&request),
        Command::Compare => compare::run(&request),
    }
}
