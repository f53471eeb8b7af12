//! `guarder PROGRAM`: sets two variables and becomes the program, so that its process id, exit
//! status and signals need no passing on.

use std::ffi::{OsString, c_int};
use std::{env, io};

use crate::arguments::Request;
use crate::output::complain;
use crate::sys::{self, Variable};
use crate::{Outcome, preload, program};

pub const OPTIONS: &str = "GUARDER_OPTIONS";

// The statuses of the shells.
const CANNOT_RUN: c_int = 126;
const NOT_FOUND: c_int = 127;

/// Returns only if the program could not be started.
pub fn run(request: &Request) -> Outcome {
    let command = &request.operands;
    let mut variables = preload::variables()?;
    if !request.settings.is_empty() {
        variables.push(options(&request.settings));
    }
    let name = command[0].display();
    if let Some(reason) = program::why_unprotected(&command[0]) {
        complain(format_args!(
            "warning: {name} may run unprotected: {reason}"
        ));
    }
    let error = sys::exec(command, &variables);
    complain(format_args!("cannot run {name}: {error}"));
    Ok(match error.kind() {
        io::ErrorKind::NotFound => NOT_FOUND,
        _ => CANNOT_RUN,
    })
}

/// `GUARDER_OPTIONS` with `settings` last, where they win.
pub fn options(settings: &[OsString]) -> Variable {
    let inherited = env::var_os(OPTIONS).into_iter();
    let all: Vec<_> = inherited.chain(settings.iter().cloned()).collect();
    (OPTIONS, all.join(",".as_ref()))
}
