//! `guarder --summarize`: groups the lines of `log_format=json` by bug.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use serde::{Deserialize, Serialize};

use crate::Outcome;
use crate::arguments::{Format, Request};
use crate::output::{complain, counted, print, print_json, printable};

/// Far longer than any report. A longer line is skipped without being held in memory.
const LONGEST_LINE: u64 = 1 << 20;

#[derive(Deserialize)]
struct Line {
    version: u32,
    time: String,
    program: String,
    kind: Option<String>,
    signature: Option<String>,
    not_shown: Option<u64>,
    #[serde(default)]
    detected: Vec<Frame>,
}

#[derive(Deserialize, Serialize)]
struct Frame {
    module: Option<String>,
    build_id: Option<String>,
    offset: String,
    function: Option<String>,
}

#[derive(Serialize)]
struct Bug {
    signature: String,
    kind: String,
    count: u64,
    programs: BTreeSet<String>,
    first: String,
    last: String,
    /// The innermost frame of the first report that was read.
    frame: Option<Frame>,
}

#[derive(Default)]
pub struct Summary {
    bugs: BTreeMap<String, Bug>,
    not_shown: u64,
    skipped_lines: u64,
}

pub fn run(request: &Request) -> Outcome {
    if request.operands.is_empty() {
        return Err("--summarize needs a file, or - for standard input".into());
    }
    if request.format == Format::Prometheus {
        return Err("--summarize prints text or json".into());
    }
    let (mut summary, mut status) = (Summary::default(), 0);
    for file in &request.operands {
        if let Err(error) = summary.read_file(file) {
            complain(printable(format_args!(
                "cannot read {}: {error}",
                file.display()
            )));
            status = crate::OWN_FAILURE;
        }
    }
    match request.format {
        Format::Json => print_json(serde_json::json!({
            "bugs": summary.commonest_first(),
            "not_shown": summary.not_shown,
            "skipped_lines": summary.skipped_lines,
        }))?,
        _ => print(&summary)?,
    }
    Ok(status)
}

impl Summary {
    pub fn read_file(&mut self, path: &OsStr) -> io::Result<()> {
        let mut input: Box<dyn BufRead> = match path == "-" {
            true => Box::new(io::stdin().lock()),
            false => Box::new(BufReader::new(File::open(path)?)),
        };
        // Either would be read as a log without a report, which is a false all-clear.
        match input.fill_buf()? {
            [0x1f, 0x8b, ..] => {
                return Err(io::Error::other("it is compressed; pipe it through zcat"));
            }
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                return Err(io::Error::other("it is UTF-16; save it as UTF-8"));
            }
            _ => {}
        }
        let mut line = Vec::new();
        while input
            .by_ref()
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut line)?
            > 0
        {
            if !line.ends_with(b"\n") {
                input.skip_until(b'\n')?;
            }
            if !line.trim_ascii().is_empty() && self.add(&String::from_utf8_lossy(&line)).is_none()
            {
                self.skipped_lines += 1;
            }
            line.clear();
        }
        Ok(())
    }

    /// A system log puts its own words before the report.
    fn add(&mut self, text: &str) -> Option<()> {
        let line: Line = serde_json::from_str(&text[text.find('{')?..]).ok()?;
        if line.version != 1 {
            return None;
        }
        if let Some(count) = line.not_shown {
            self.not_shown = self.not_shown.saturating_add(count);
            return Some(());
        }
        let (signature, kind) = (line.signature?, line.kind?);
        let bug = self.bugs.entry(signature.clone()).or_insert_with(|| Bug {
            signature,
            kind,
            count: 0,
            programs: BTreeSet::new(),
            first: line.time.clone(),
            last: line.time.clone(),
            frame: line.detected.into_iter().next(),
        });
        bug.count += 1;
        bug.programs.insert(line.program);
        // Times are in UTC and of one width, so they sort as text.
        if line.time < bug.first {
            bug.first = line.time;
        } else if line.time > bug.last {
            bug.last = line.time;
        }
        Some(())
    }

    /// Reported or not.
    pub fn faults(&self) -> u64 {
        self.reports().saturating_add(self.not_shown)
    }

    pub fn kinds(&self) -> BTreeSet<&str> {
        self.bugs.values().map(|bug| &*bug.kind).collect()
    }

    fn reports(&self) -> u64 {
        self.bugs.values().map(|bug| bug.count).sum()
    }

    fn commonest_first(&self) -> Vec<&Bug> {
        let mut bugs: Vec<_> = self.bugs.values().collect();
        bugs.sort_by_key(|bug| std::cmp::Reverse(bug.count));
        bugs
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for bug in self.commonest_first() {
            writeln!(out, "{bug}")?;
        }
        let bugs = counted(self.bugs.len() as u64, "bug");
        write!(out, "{} of {bugs}", counted(self.reports(), "report"))?;
        if self.not_shown > 0 {
            write!(out, "; {} not shown", counted(self.not_shown, "more fault"))?;
        }
        if self.skipped_lines > 0 {
            let lines = counted(self.skipped_lines, "line");
            write!(out, "; skipped {lines} with no JSON report of version 1")?;
        }
        Ok(())
    }
}

impl fmt::Display for Bug {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut line = |text: fmt::Arguments| writeln!(out, "{}", printable(text));
        let reports = counted(self.count, "report");
        line(format_args!(
            "{}: {reports}, signature {}",
            self.kind, self.signature
        ))?;
        if let Some(frame) = &self.frame {
            let [function, module] =
                [&frame.function, &frame.module].map(|it| it.as_deref().unwrap_or("?"));
            line(format_args!(
                "  found in  {function} ({module}+{})",
                frame.offset
            ))?;
        }
        for program in &self.programs {
            line(format_args!("  program   {program}"))?;
        }
        line(format_args!("  first     {}", self.first))?;
        line(format_args!("  last      {}", self.last))
    }
}
