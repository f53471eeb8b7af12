//! Names and paths from outside, which must stay text whatever bytes they hold.

use core::fmt::{self, Display, Write};

/// Bytes as text, with U+FFFD for each run that is not UTF-8.
#[derive(Clone, Copy)]
pub(super) struct Lossy<'a>(pub &'a [u8]);

impl Display for Lossy<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            out.write_str(chunk.valid())?;
            if !chunk.invalid().is_empty() {
                out.write_char(char::REPLACEMENT_CHARACTER)?;
            }
        }
        Ok(())
    }
}

/// Text that can neither start a line of its own in a log nor steer a terminal.
pub(super) struct Printable<T>(pub T);

impl<T: Display> Display for Printable<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let replace = |it| out.write_char(if is_control(it) { '?' } else { it });
        write!(EachCharacter(replace), "{}", self.0)
    }
}

/// A JSON string.
pub(super) struct Quoted<T>(pub T);

impl<T: Display> Display for Quoted<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_char('"')?;
        let escape = |it| match it {
            '"' | '\\' => write!(out, "\\{it}"),
            _ if is_control(it) => write!(out, "\\u{:04x}", it as u32),
            _ => out.write_char(it),
        };
        write!(EachCharacter(escape), "{}", self.0)?;
        out.write_char('"')
    }
}

/// Text that a shell takes as one word, and as nothing but text.
pub(super) struct ShellWord<T>(pub T);

impl<T: Display> Display for ShellWord<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let escape = |it: char| {
            if it.is_ascii() && !it.is_ascii_alphanumeric() && !"/._-+".contains(it) {
                out.write_char('\\')?;
            }
            out.write_char(it)
        };
        write!(EachCharacter(escape), "{}", self.0)
    }
}

/// Two digits a byte.
pub(super) struct Hex<'a>(pub &'a [u8]);

impl Display for Hex<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        (self.0.iter()).try_for_each(|byte| write!(out, "{byte:02x}"))
    }
}

/// Includes Unicode's line separators, and the marks that reorder text.
fn is_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

struct EachCharacter<F>(F);

impl<F: FnMut(char) -> fmt::Result> Write for EachCharacter<F> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().try_for_each(&mut self.0)
    }
}
