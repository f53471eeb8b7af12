//! `guarder --summarize`: groups the lines of `log_format=json` by bug.

mod reader;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Outcome;
use crate::arguments::{Format, Request};
use crate::output::{complain, counted, print, print_json, printable};

#[derive(Deserialize)]
struct Report {
    time: String,
    program: String,
    kind: String,
    signature: String,
    block: Option<Block>,
    #[serde(default)]
    found_late: bool,
    #[serde(default)]
    detected: Vec<Frame>,
}

#[derive(Deserialize)]
struct Block {
    size: u64,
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
    /// Whether that frame is only where an unrelated call came upon the damage.
    found_late: bool,
    /// The least and the greatest.
    block_sizes: Option<[u64; 2]>,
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
        // It would read as an all-clear.
        _ if status != 0 && summary.faults() == 0 => {}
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
    /// Counts every report that can be read, even if it then fails for one that cannot.
    pub fn read_file(&mut self, path: &OsStr) -> io::Result<()> {
        let input: Box<dyn Read> = match path == "-" {
            true => Box::new(io::stdin()),
            false => Box::new(File::open(path)?),
        };
        let leftovers = reader::read(input, &mut |value| self.count(value))?;
        self.skipped_lines += leftovers.lines;
        (leftovers.unreadable).map_or(Ok(()), |reason| Err(io::Error::other(reason)))
    }

    /// Says whether `value` was a report, or the number of some.
    fn count(&mut self, value: &Value) -> Result<bool, String> {
        let has = |keys: &[&str]| keys.iter().all(|key| value.get(key).is_some());
        let is_report = has(&["kind", "signature"]) && (has(&["program"]) || has(&["detected"]));
        if !is_report && !has(&["version", "program", "not_shown"]) {
            return Ok(false);
        }
        if let Some(version) = value.get("version").filter(|&it| it != 1) {
            return Err(format!(
                "has a report of version {version}, and this guarder reads version 1"
            ));
        }
        let counted = match is_report {
            true => Report::deserialize(value).map(|report| self.add(report)),
            false => u64::deserialize(&value["not_shown"])
                .map(|count| self.not_shown = self.not_shown.saturating_add(count)),
        };
        counted
            .map(|()| true)
            .map_err(|error| format!("has a damaged report: {error}"))
    }

    fn add(&mut self, report: Report) {
        let bug = self
            .bugs
            .entry(report.signature.clone())
            .or_insert_with(|| Bug {
                signature: report.signature,
                kind: report.kind,
                count: 0,
                programs: BTreeSet::new(),
                first: report.time.clone(),
                last: report.time.clone(),
                frame: report.detected.into_iter().next(),
                found_late: report.found_late,
                block_sizes: None,
            });
        bug.count += 1;
        bug.programs.insert(report.program);
        if let Some(Block { size }) = report.block {
            let [least, greatest] = bug.block_sizes.unwrap_or([size; 2]);
            bug.block_sizes = Some([least.min(size), greatest.max(size)]);
        }
        // Times are in UTC and of one width, so they sort as text.
        if report.time < bug.first {
            bug.first = report.time;
        } else if report.time > bug.last {
            bug.last = report.time;
        }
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
            write!(out, "; skipped {lines} with no report")?;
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
            let late = if self.found_late {
                ", after the fact"
            } else {
                ""
            };
            line(format_args!(
                "  found in  {function} ({module}+{}){late}",
                frame.offset
            ))?;
        }
        match self.block_sizes {
            Some([least, most]) if least < most => {
                line(format_args!("  blocks    {least} to {most} bytes"))?
            }
            Some([size, _]) => line(format_args!("  blocks    {}", counted(size, "byte")))?,
            None => {}
        }
        for program in &self.programs {
            line(format_args!("  program   {program}"))?;
        }
        line(format_args!("  first     {}", self.first))?;
        line(format_args!("  last      {}", self.last))
    }
}
