//! Reads the system-wide file: settings for every program, then sections for some.
//!
//! A line holds what `GUARDER_OPTIONS` may hold. The file reaches every process on the machine,
//! so a mistake costs only its own line.

use core::ffi::CStr;
use core::fmt;

use super::parse::{self, Mistake, Quoted, is_quote};
use super::value::{self, split_before};
use super::{Options, Origin, Settings};

pub(crate) const FILE: &CStr = c"/etc/guarder.conf";
pub(crate) const LONGEST_FILE: usize = 64 << 10;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

enum Line<'a> {
    Heading(&'a [u8]),
    Settings(&'a [u8]),
}

/// Why a line was skipped.
enum Skipped<'a> {
    Setting(Mistake<'a>),
    Heading,
    /// What is skipped: a line or a section.
    LookAlike(&'static str),
    Help,
    RelativeLog(&'a [u8]),
    Utf16,
}

impl Options {
    /// These options with a configuration file on top, as by `Settings::add_file`.
    #[doc(hidden)]
    pub fn parse_config(
        self,
        text: &[u8],
        paths: &[&[u8]],
        complain: impl FnMut(usize, &dyn fmt::Display),
    ) -> Self {
        let mut settings = Settings::new(&self);
        settings.add_file(text, paths, complain);
        settings.options
    }
}

impl Settings {
    /// Adds a configuration file, for the program that `paths` name. `complain` is given the
    /// number of each skipped line, and the reason.
    pub fn add_file(
        &mut self,
        text: &[u8],
        paths: &[&[u8]],
        mut complain: impl FnMut(usize, &dyn fmt::Display),
    ) {
        if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] = text {
            return complain(1, &Skipped::Utf16);
        }
        for (number, line) in (1..).zip(lines(text)) {
            if let Err(reason) = line.check() {
                complain(number, &reason);
            }
        }
        let mut section = lines(text);
        let mut applies = true;
        loop {
            if applies {
                self.apply(|| sound_settings(section.clone()), Origin::File);
            }
            let Some(Line::Heading(heading)) = section.find(|line| line.settings().is_none())
            else {
                return;
            };
            applies = patterns(heading)
                .is_ok_and(|mut patterns| patterns.any(|pattern| names_program(pattern, paths)));
        }
    }
}

/// Splits at LF, CRLF and CR alike.
fn lines(text: &[u8]) -> impl Iterator<Item = Line<'_>> + Clone {
    text.split(|byte| *byte == b'\n')
        .map(|line| line.strip_suffix(b"\r").unwrap_or(line))
        .flat_map(|line| line.split(|byte| *byte == b'\r'))
        .map(Line::new)
}

/// The settings up to the next heading, without the lines that have a mistake.
fn sound_settings<'a>(
    section: impl Iterator<Item = Line<'a>>,
) -> impl Iterator<Item = parse::Setting<'a>> {
    section
        .map_while(|line| line.settings())
        .filter(|text| check_settings(text).is_ok())
        .flat_map(|text| parse::settings(text).flatten())
}

impl<'a> Line<'a> {
    fn new(line: &'a [u8]) -> Self {
        let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
        let line = without_comment(line).trim_ascii();
        let (before_values, _) = split_before(line, |byte| *byte == b'=');
        // A broken heading still begins a section, or one program's exceptions would reach others.
        match before_values.iter().any(is_bracket) {
            true => Self::Heading(line),
            false => Self::Settings(line),
        }
    }

    fn settings(&self) -> Option<&'a [u8]> {
        match self {
            Self::Settings(text) => Some(text),
            Self::Heading(_) => None,
        }
    }

    fn check(&self) -> Result<(), Skipped<'a>> {
        match self {
            Self::Settings(text) => check_settings(text),
            Self::Heading(heading) => patterns(heading).map(drop),
        }
    }
}

/// A comment begins with `#` or `;`, at the start of a line or after a blank, outside quotes.
fn without_comment(line: &[u8]) -> &[u8] {
    let (mut open_quote, mut after_blank) = (None, true);
    let start = line.iter().position(|byte| {
        let starts = after_blank && open_quote.is_none() && matches!(byte, b'#' | b';');
        after_blank = byte.is_ascii_whitespace();
        match open_quote {
            None if is_quote(byte) => open_quote = Some(byte),
            Some(quote) if quote == byte => open_quote = None,
            _ => {}
        }
        starts
    });
    start.and_then(|start| line.get(..start)).unwrap_or(line)
}

fn is_bracket(byte: &u8) -> bool {
    matches!(byte, b'[' | b']')
}

/// Text copied from a web page may have no-break spaces and curly quotes, which would pass for
/// part of a name or a path.
fn has_look_alike(mut text: &[u8]) -> bool {
    loop {
        text = match text {
            [0xc2, 0xa0, ..] | [0xe2, 0x80, 0x98..=0x9f, ..] => return true,
            [_, rest @ ..] => rest,
            [] => return false,
        };
    }
}

fn check_settings(text: &[u8]) -> Result<(), Skipped<'_>> {
    if has_look_alike(text) {
        return Err(Skipped::LookAlike("line"));
    }
    let alone = parse::check(text).map_err(Skipped::Setting)?;
    // `help` would stop every program, and a relative path lets a user aim a setuid program's log.
    if alone.help {
        return Err(Skipped::Help);
    }
    if alone.log_path.is_relative() || alone.profile_path.is_relative() {
        return Err(Skipped::RelativeLog(text));
    }
    Ok(())
}

/// The patterns between a heading's commas.
fn patterns(heading: &[u8]) -> Result<impl Iterator<Item = &[u8]>, Skipped<'_>> {
    let list = match heading {
        _ if has_look_alike(heading) => return Err(Skipped::LookAlike("section")),
        [b'[', list @ .., b']'] if !list.trim_ascii().is_empty() => list,
        _ => return Err(Skipped::Heading),
    };
    let patterns = list.split(|byte| *byte == b',').map(pattern);
    let sound = patterns.clone().all(|pattern| pattern.is_some());
    sound.then(|| patterns.flatten()).ok_or(Skipped::Heading)
}

/// `None` if it may be two patterns with no comma between: only one path may hold a bare blank.
fn pattern(text: &[u8]) -> Option<&[u8]> {
    let text = text.trim_ascii();
    let mut later_words = text.split(u8::is_ascii_whitespace).skip(1);
    match text {
        _ if text.iter().any(is_bracket) => None,
        [open, quoted @ .., close] if is_quote(open) && open == close => {
            (!quoted.contains(open)).then_some(quoted)
        }
        [first, ..] | [.., first] if is_quote(first) => None,
        [b'/', ..] => (!later_words.any(|word| word.starts_with(b"/"))).then_some(text),
        _ => later_words.next().is_none().then_some(text),
    }
}

/// Whether `pattern` fits one of `paths`: whole if it has a slash, else by its last part.
fn names_program(pattern: &[u8], paths: &[&[u8]]) -> bool {
    let whole = pattern.contains(&b'/');
    let mut parts = (paths.iter().filter(|path| !path.is_empty()))
        .filter_map(|path| path.rsplit(|byte| !whole && *byte == b'/').next());
    value::is(pattern, "default") || parts.any(|part| fits(pattern, part))
}

/// Matches `*` and `?`, in any letter case. Only the last `*` is ever retried, which bounds the time.
fn fits(mut pattern: &[u8], mut text: &[u8]) -> bool {
    let mut last_star: Option<(&[u8], &[u8])> = None;
    loop {
        (pattern, text) = match (pattern, text, last_star) {
            ([], [], _) => return true,
            ([b'*', rest @ ..], ..) => *last_star.insert((rest, text)),
            ([wanted, rest @ ..], [found, unread @ ..], _)
                if *wanted == b'?' || wanted.eq_ignore_ascii_case(found) =>
            {
                (rest, unread)
            }
            (.., Some((rest, [_, unread @ ..]))) => *last_star.insert((rest, unread)),
            _ => return false,
        };
    }
}

impl fmt::Display for Skipped<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Setting(mistake) => write!(out, "{mistake}; line skipped"),
            Self::Heading => write!(
                out,
                "expected [NAME, NAME...] alone on its line; section skipped"
            ),
            Self::LookAlike(skipped) => write!(
                out,
                "retype the no-break space or curly quote; {skipped} skipped"
            ),
            Self::Help => write!(out, "help works only in GUARDER_OPTIONS; line skipped"),
            Self::RelativeLog(line) => {
                write!(out, "{} needs an absolute path; line skipped", Quoted(line))
            }
            Self::Utf16 => write!(out, "this is UTF-16, save it as UTF-8; file skipped"),
        }
    }
}
