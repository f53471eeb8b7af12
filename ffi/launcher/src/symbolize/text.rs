//! The frames of a text report: `#0 main+0x19 (/srv/app+0x11e6) build 5c1e…`.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::sources::{Frame, Sources, demangle};
use crate::output::printable;

/// The lead takes in whatever a logger has put before the frame's number. That may have a `#` of
/// its own, so an indented number is preferred.
static FRAME: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x)
        ^(?<lead>(?:.*?\ {4}|.*?)\#\d+\ )
        (?:(?<function>.+?)\+0x[0-9a-f]+\ )?
        \((?<module>.+)\+0x(?<offset>[0-9a-f]+)\)
        (?:\ build\ (?<build>[0-9a-f]+))?\s*$";
    Regex::new(pattern).expect("the pattern is valid")
});

/// One line for each function at the frame's address. `None` if `line` is not a frame.
pub fn rewrite(line: &str, sources: &mut Sources) -> Option<String> {
    if !line.contains("+0x") {
        return None;
    }
    let parts = FRAME.captures(line)?;
    let calls = sources.calls_at(Frame {
        module: &parts["module"],
        build_id: parts.name("build").map(|it| it.as_str()),
        offset: u64::from_str_radix(&parts["offset"], 16).ok()?,
    });
    let lead = &parts["lead"];
    if calls.is_empty() {
        let function = parts.name("function")?;
        let name = printable(demangle(function.as_str()));
        return Some(format!("{lead}{name}{}", &line[function.end()..]));
    }
    let lines = calls.iter().enumerate().map(|(index, call)| {
        let (function, file) = (printable(&call.function), printable(&call.file));
        let line = call.line.map(|it| format!(":{it}")).unwrap_or_default();
        let inlined = if index + 1 < calls.len() {
            " (inlined)"
        } else {
            ""
        };
        format!("{lead}{function} at {file}{line}{inlined}\n")
    });
    Some(lines.collect())
}
