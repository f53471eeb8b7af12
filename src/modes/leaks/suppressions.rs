//! A file of lines such as `leak:libfoo.so`, as LeakSanitizer reads them.

use core::ffi::CStr;

use crate::diagnose::{Entry, log};
use crate::sys::file::File;
use crate::sys::{Errno, Snapshot};

const LONGEST_FILE: usize = 1 << 20;

pub(crate) struct Suppressions(Snapshot);

impl Suppressions {
    /// Warns of what it cannot use. A leak that it was to suppress is then reported.
    pub fn read(path: &CStr) -> Option<Self> {
        let warn = |reason: core::fmt::Arguments| {
            log::write(Entry::Warning(format_args!(
                "leak_suppressions: {path:?} {reason}"
            )));
        };
        let text = File::for_reading(path).and_then(|file| Snapshot::of(file, LONGEST_FILE));
        match &text {
            Err(Errno(libc::EFBIG)) => warn(format_args!("is over 1 MiB; file skipped")),
            Err(Errno(errno)) => warn(format_args!("cannot be read (errno {errno}); file skipped")),
            Ok(text) if text.bytes().contains(&0) => {
                warn(format_args!("is not UTF-8 text; file skipped"))
            }
            Ok(_) => {
                let this = Self(text.ok()?);
                for (number, _) in this
                    .lines()
                    .filter(|(_, line)| pattern(line).is_none())
                    .take(10)
                {
                    warn(format_args!(
                        "line {number} is not leak:PATTERN; line skipped"
                    ));
                }
                return Some(this);
            }
        }
        None
    }

    /// Whether any line names this function or module.
    pub fn cover(&self, name: &[u8]) -> bool {
        let mut patterns = self.lines().filter_map(|(_, line)| pattern(line));
        patterns.any(|pattern| matches(pattern, name))
    }

    /// Those that are neither blank nor comments, with their numbers.
    fn lines(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let text = self.0.bytes();
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let lines = text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        (1..)
            .zip(lines)
            .filter(|(_, line)| !matches!(line, [] | [b'#', ..]))
    }
}

fn pattern(line: &[u8]) -> Option<&[u8]> {
    let pattern = line.strip_prefix(b"leak:")?.trim_ascii();
    (!pattern.is_empty()).then_some(pattern)
}

/// A pattern matches any part of a name. `*` stands for anything, `^` for its start and `$` for its end.
fn matches(pattern: &[u8], mut name: &[u8]) -> bool {
    let (mut at_start, pattern) = pattern
        .strip_prefix(b"^")
        .map_or((false, pattern), |it| (true, it));
    let (at_end, pattern) = pattern
        .strip_suffix(b"$")
        .map_or((false, pattern), |it| (true, it));
    let mut parts = pattern.split(|&byte| byte == b'*').peekable();
    while let Some(part) = parts.next() {
        let must_end = at_end && parts.peek().is_none();
        let mut places = 0..=if at_start { 0 } else { name.len() };
        let fits = |rest: &&[u8]| !must_end || rest.is_empty();
        match places.find_map(|at| name[at..].strip_prefix(part).filter(fits)) {
            Some(rest) => (name, at_start) = (rest, false),
            None => return false,
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn patterns_match_as_leak_sanitizers_do() {
        let fits = |pattern: &str| matches(pattern.as_bytes(), b"ab::new_ab");
        for pattern in [
            "new",
            "*",
            "^ab",
            "ab$",
            "^ab::new_ab$",
            "a*w*b",
            "^*new*$",
            "^a*b$",
        ] {
            assert!(fits(pattern), "{pattern}");
        }
        for pattern in ["old", "^new", "new$", "^ab$", "w*n", "ab*ab*ab", "New"] {
            assert!(!fits(pattern), "{pattern}");
        }
    }
}
