//! Finds guarder's JSON entries in a log, whatever has been done to them on the way.
//!
//! A logger puts words before an entry, `jq` indents it or gathers all in an array, and Docker and
//! the journal put it in a string. So any `{` may start an object, and any string may hold a log.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::LazyLock;

use regex_lite::Regex;
use serde_json::{Deserializer, Value};

/// Far longer than any entry. Of a longer object, only the parts are read.
const LONGEST_OBJECT: usize = 1 << 20;

/// What was found in a log, besides its entries.
#[derive(Default)]
pub struct Leftovers {
    /// Lines that held no entry. An indented object counts as one.
    pub lines: u64,
    /// Why the first report that could not be read could not, with its line.
    pub unreadable: Option<String>,
}

/// Says whether an object is an entry that it has counted, or why it is one that it cannot read.
type Counter<'a> = &'a mut dyn FnMut(&Value) -> Result<bool, String>;

struct Reader<'a> {
    count: Counter<'a>,
    leftovers: Leftovers,
    line: usize,
    /// For each of a container's streams, the start of a long line that Docker has split.
    pieces: BTreeMap<String, String>,
}

pub fn read(input: impl Read, count: Counter) -> io::Result<Leftovers> {
    let mut reader = Reader {
        count,
        leftovers: Leftovers::default(),
        line: 1,
        pieces: BTreeMap::new(),
    };
    reader.read_all(input)?;
    for piece in std::mem::take(&mut reader.pieces).values() {
        reader.read_string(piece);
    }
    Ok(reader.leftovers)
}

impl Reader<'_> {
    fn read_all(&mut self, mut input: impl Read) -> io::Result<()> {
        let (mut window, mut line, mut is_first) = (Vec::new(), Line::default(), true);
        loop {
            let wanted = 2 * LONGEST_OBJECT;
            let has_ended = input
                .by_ref()
                .take(wanted as u64)
                .read_to_end(&mut window)?
                < wanted;
            if std::mem::take(&mut is_first)
                && let Some(advice) = foreign_encoding(&window)
            {
                return Err(io::Error::other(advice));
            }
            // Whatever starts before this point has room to end.
            let stop = window.len() - if has_ended { 0 } else { LONGEST_OBJECT };
            let mut at = 0;
            while at < stop {
                let part = &window[at..][..self.read_part(&window[at..], &mut line)];
                self.line += part.iter().filter(|&&byte| byte == b'\n').count();
                if part.ends_with(b"\n") {
                    self.leftovers.lines += u64::from(std::mem::take(&mut line).is_skipped());
                }
                at += part.len();
            }
            if has_ended {
                self.leftovers.lines += u64::from(line.is_skipped());
                return Ok(());
            }
            window.drain(..at);
        }
    }

    /// Reads one object, or the text up to the next `{` or line. Returns its length.
    fn read_part(&mut self, rest: &[u8], line: &mut Line) -> usize {
        let rest = &rest[..rest.len().min(LONGEST_OBJECT)];
        let mut objects = Deserializer::from_slice(rest).into_iter::<Value>();
        if rest[0] == b'{'
            && let Some(Ok(object)) = objects.next()
        {
            line.has_entry |= self.read_value(&object);
            line.has_content = true;
            return objects.byte_offset();
        }
        let ends = |&at: &usize| rest[at] == b'{' || rest[at - 1] == b'\n';
        let length = (1..rest.len()).find(ends).unwrap_or(rest.len());
        let text = String::from_utf8_lossy(&rest[..length]);
        line.has_content |=
            text.contains(|it: char| !it.is_whitespace() && !"[],\u{feff}".contains(it));
        if let Some(reason) = sign_of_a_report(&text) {
            self.fail(reason);
        }
        length
    }

    /// Says whether there was an entry in it.
    fn read_value(&mut self, value: &Value) -> bool {
        match (self.count)(value) {
            Ok(false) => {}
            Ok(true) => return true,
            Err(reason) => {
                self.fail(&reason);
                return false;
            }
        }
        if let (Some(piece), Some(stream)) = (value["log"].as_str(), value["stream"].as_str()) {
            let whole = self.pieces.remove(stream).unwrap_or_default() + piece;
            if whole.ends_with('\n') || whole.len() > LONGEST_OBJECT {
                return self.read_string(&whole);
            }
            self.pieces.insert(stream.into(), whole);
            // The line counts with its last piece.
            return true;
        }
        if value["SYSLOG_IDENTIFIER"] == "guarder" && value["MESSAGE"].is_null() {
            self.fail("is a report that journalctl has left out; give it --all");
        }
        let members: Vec<_> = match value {
            Value::String(text) => return self.read_string(text),
            Value::Array(items) => items.iter().collect(),
            Value::Object(members) => members.values().collect(),
            _ => return false,
        };
        members.into_iter().filter(|it| self.read_value(it)).count() > 0
    }

    fn read_string(&mut self, text: &str) -> bool {
        let (mut rest, mut line) = (text.as_bytes(), Line::default());
        while !rest.is_empty() {
            rest = &rest[self.read_part(rest, &mut line)..];
        }
        line.has_entry
    }

    fn fail(&mut self, reason: &str) {
        let first = &mut self.leftovers.unreadable;
        first.get_or_insert_with(|| format!("line {} {reason}", self.line));
    }
}

#[derive(Default)]
struct Line {
    has_entry: bool,
    /// More than blanks and an array's punctuation.
    has_content: bool,
}

impl Line {
    fn is_skipped(&self) -> bool {
        self.has_content && !self.has_entry
    }
}

/// Text outside every JSON object must not hold a report, or the summary is a false all-clear.
fn sign_of_a_report(text: &str) -> Option<&'static str> {
    static SIGNS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
        let kinds = r"((double|invalid|write after|use after) free|heap (over|under)flow|(size|family|tag) mismatch|metadata corruption)";
        let start = r#"\{\\*"+version\\*"+: ?\d+, ?\\*"+time\\*"+: ?\\*"+[^"]*"+, ?\\*"+program"#;
        [
            format!(r"guarder: ({kinds} at 0x|\d+ more faults were not shown)"),
            format!(r#"{start}|kind\\*".{{1,40}}"{kinds}"#),
        ]
        .map(|pattern| Regex::new(&pattern).expect("the pattern is valid"))
    });
    // The patterns are slow, and most lines of a log are a program's own.
    let has = |words: &[&str], sign: &Regex| {
        words.iter().any(|it| text.contains(it)) && sign.is_match(text)
    };
    if has(&["guarder: "], &SIGNS[0]) {
        Some("is a text report; set log_format=json to have reports grouped")
    } else if has(&["version", "kind"], &SIGNS[1]) {
        Some("has a report that is not whole JSON; a logger may have cut it short or quoted it")
    } else {
        None
    }
}

fn foreign_encoding(start: &[u8]) -> Option<&'static str> {
    Some(match start {
        [0x1f, 0x8b, ..] => "it is compressed; pipe it through zcat",
        [0xfd, b'7', b'z', b'X', b'Z', ..] => "it is compressed; pipe it through xzcat",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "it is compressed; pipe it through zstdcat",
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => "it is compressed; pipe it through bzcat",
        [b'P', b'K', 3, 4, ..] => "it is compressed; pipe it through unzip -p",
        [0xff, 0xfe, ..]
        | [0xfe, 0xff, ..]
        | [(1..), 0, (1..), 0, ..]
        | [0, (1..), 0, (1..), ..] => "it is UTF-16; save it as UTF-8",
        _ if start.starts_with(b"LPKSHHRH") => "it is a journal; pipe it through journalctl --file",
        _ => return None,
    })
}
