//! Prints an option's value as a person would set it.

use core::fmt::{self, Write};

use super::{Destination, LogPath, Quarantine, Ratio, Sites};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shown<'a> {
    Word(&'static str),
    Number(usize),
    Ratio(Ratio),
    Path(&'a [u8]),
}

pub(super) fn switch(on: bool) -> Shown<'static> {
    Shown::Word(if on { "on" } else { "off" })
}

pub(super) fn choice<T: PartialEq>(value: T, choices: &[(&'static str, T)]) -> Shown<'static> {
    let chosen = choices.iter().find(|(_, it)| *it == value);
    Shown::Word(chosen.map_or("", |(word, _)| word))
}

pub(super) fn size(bytes: usize) -> Shown<'static> {
    match bytes {
        usize::MAX => Shown::Word("unlimited"),
        _ => Shown::Number(bytes),
    }
}

pub(super) fn interval(calls: u32) -> Shown<'static> {
    match calls {
        0 => switch(false),
        _ => Shown::Number(calls as usize),
    }
}

pub(super) fn quarantine(wait: Quarantine) -> Shown<'static> {
    match wait {
        Quarantine::Off => switch(false),
        Quarantine::Auto => Shown::Word("auto"),
        Quarantine::Frees(frees) => interval(frees),
    }
}

pub(super) fn sites(sites: Sites) -> Shown<'static> {
    match sites {
        Sites::Off => switch(false),
        Sites::Exact => Shown::Word("exact"),
        Sites::Buckets(buckets) => Shown::Number(buckets.into()),
    }
}

pub(super) fn log_path(path: &LogPath) -> Shown<'_> {
    match path.destination() {
        Destination::Stderr => Shown::Word("stderr"),
        Destination::Syslog => Shown::Word("syslog"),
        Destination::File(path) => Shown::Path(path.to_bytes()),
    }
}

pub(super) fn file(path: &LogPath) -> Shown<'_> {
    (path.as_file()).map_or(Shown::Word("none"), |path| Shown::Path(path.to_bytes()))
}

impl fmt::Display for Shown<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Word(word) => out.write_str(word),
            Self::Number(number) => write!(out, "{number}"),
            Self::Ratio(ratio) => match ratio.of(10_000) {
                share if share % 100 == 0 => write!(out, "{}%", share / 100),
                share if share % 10 == 0 => write!(out, "{}.{}%", share / 100, share / 10 % 10),
                share => write!(out, "{}.{:02}%", share / 100, share % 100),
            },
            Self::Path(path) => path.utf8_chunks().try_for_each(|chunk| {
                out.write_str(chunk.valid())?;
                chunk.invalid().iter().try_for_each(|_| out.write_char('?'))
            }),
        }
    }
}
