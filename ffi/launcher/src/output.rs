//! What the commands print.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

pub fn print(text: impl Display) -> Result<(), String> {
    writeln!(io::stdout(), "{text}").map_err(|error| format!("cannot print: {error}"))
}

/// Prints `{"version": 1, ...}` with the fields of `body`, on one line.
pub fn print_json(body: impl Serialize) -> Result<(), String> {
    #[derive(Serialize)]
    struct Versioned<T> {
        version: u32,
        #[serde(flatten)]
        body: T,
    }
    print(serde_json::to_string(&Versioned { version: 1, body }).map_err(|it| it.to_string())?)
}

pub fn complain(message: impl Display) {
    // A stderr that cannot be written is no reason to stop the program.
    _ = writeln!(io::stderr(), "guarder: {message}");
}

/// Text from outside, made unable to start a line of its own or to steer a terminal.
pub fn printable(text: impl Display) -> String {
    let is_control = |it: char| {
        it.is_control() || matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.to_string().replace(is_control, "?")
}

/// As in `1 fault` and `2 faults`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
