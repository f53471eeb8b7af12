//! Reads a list of settings such as `preset=strict, entropy=12`.

use core::fmt;

use super::spelling;
use super::table::{self, Entry, SWITCH};
use super::value::{self, split_before};
use super::{Options, Settings};

/// Why a list of settings was refused.
#[derive(Clone, Copy, Debug)]
pub(super) enum Mistake<'a> {
    UnknownName(&'a [u8]),
    NoValue(&'static Entry),
    BadValue(&'static Entry, &'a [u8]),
    UnclosedQuote(&'static Entry),
}

/// One `name=value` whose name is known.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    pub entry: &'static Entry,
    pub value: &'a [u8],
}

impl Options {
    /// These options with the settings in `text` on top, or the first mistake in it.
    #[doc(hidden)]
    pub fn parse(self, text: &[u8]) -> Result<Self, impl fmt::Display + fmt::Debug> {
        let mut settings = Settings::new(&self);
        settings.add_variable(text).map(|()| settings.options)
    }
}

/// Tries `text` out on the default options.
pub(super) fn check(text: &[u8]) -> Result<Options, Mistake<'_>> {
    let mut trial = Options::new();
    for setting in settings(text) {
        let Setting { entry, value } = setting?;
        (entry.set)(&mut trial, value).ok_or(Mistake::BadValue(entry, value))?;
    }
    Ok(trial)
}

/// The settings in `text`, up to and including the first that cannot be read.
pub(super) fn settings(mut text: &[u8]) -> impl Iterator<Item = Result<Setting<'_>, Mistake<'_>>> {
    core::iter::from_fn(move || {
        let (_, start) = split_before(core::mem::take(&mut text), |byte| !is_separator(byte));
        (!start.is_empty()).then(|| {
            let (setting, rest) = take_setting(start)?;
            text = rest;
            Ok(setting)
        })
    })
}

pub(super) fn is_quote(byte: &u8) -> bool {
    matches!(byte, b'"' | b'\'')
}

/// Quotes count, because an environment file may leave them around the whole list.
fn is_separator(byte: &u8) -> bool {
    matches!(byte, b',' | b':' | b';') || byte.is_ascii_whitespace() || is_quote(byte)
}

fn ends_word(byte: &u8) -> bool {
    is_separator(byte) || *byte == b'='
}

fn take_setting(text: &[u8]) -> Result<(Setting<'_>, &[u8]), Mistake<'_>> {
    let (name, rest) = split_before(text, ends_word);
    let (_, next) = split_before(rest, |byte| !byte.is_ascii_whitespace() && !is_quote(byte));
    let Some(assigned) = next.strip_prefix(b"=") else {
        return Ok((bare_word(name)?, rest));
    };
    let entry = table::find(name).ok_or(Mistake::UnknownName(name))?;
    match take_value(assigned.trim_ascii_start()) {
        None => Err(Mistake::UnclosedQuote(entry)),
        Some(([], _)) => Err(Mistake::NoValue(entry)),
        Some((value, rest)) => Ok((Setting { entry, value }, rest)),
    }
}

/// `stats` is short for `stats=on`, and `strict` for `preset=strict`.
fn bare_word(word: &[u8]) -> Result<Setting<'_>, Mistake<'_>> {
    let (name, value) = match table::preset(word) {
        Some(_) => (&b"preset"[..], word),
        None => (word, &b"on"[..]),
    };
    let entry = table::find(name).ok_or(Mistake::UnknownName(word))?;
    if entry.range != SWITCH && entry.name != "preset" {
        return Err(Mistake::NoValue(entry));
    }
    Ok(Setting { entry, value })
}

/// Splits off a quoted value, or one that runs to the next separator.
fn take_value(text: &[u8]) -> Option<(&[u8], &[u8])> {
    if let [quote, quoted @ ..] = text
        && is_quote(quote)
    {
        let (value, rest) = split_before(quoted, |byte| byte == quote);
        return Some((value.trim_ascii(), rest.get(1..)?));
    }
    let (mut value, mut rest) = split_before(text, ends_word);
    while value.first().is_some_and(u8::is_ascii_digit) {
        let (word, after) = split_before(rest.trim_ascii_start(), ends_word);
        if !continues_number(value, word) {
            break;
        }
        (value, rest) = text.split_at(text.len() - after.len());
    }
    Some((value, rest))
}

/// The spaces in `64 KiB`, `10 %` and `1 / 10` separate nothing.
fn continues_number(number: &[u8], word: &[u8]) -> bool {
    match word {
        [] => false,
        [b'%' | b'/', ..] => true,
        _ => number.ends_with(b"/") || value::unit(word).is_some(),
    }
}

/// Shows what someone typed, cut short and safe for a terminal.
pub(super) struct Quoted<'a>(pub &'a [u8]);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.split_at_checked(60) {
            Some((start, [_, ..])) => write!(out, "\"{}...\"", start.escape_ascii()),
            _ => write!(out, "\"{}\"", self.0.escape_ascii()),
        }
    }
}

impl fmt::Display for Mistake<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::UnknownName([]) => write!(out, "\"=\" has no option's name before it"),
            Self::UnknownName(typed) => {
                write!(out, "unknown option {}", Quoted(typed))?;
                spelling::nearest(typed).map_or(Ok(()), |Entry { name, range, .. }| {
                    write!(out, "; the nearest is {name} ({range})")
                })
            }
            Self::NoValue(Entry {
                name,
                range,
                default,
                ..
            }) => {
                write!(
                    out,
                    "{name} needs a value ({range}), as in {name}={default}"
                )
            }
            Self::BadValue(Entry { name, range, .. }, typed) => {
                write!(out, "bad value {} for {name} ({range})", Quoted(typed))
            }
            Self::UnclosedQuote(Entry { name, .. }) => {
                write!(out, "the value of {name} has no closing quote")
            }
        }
    }
}
