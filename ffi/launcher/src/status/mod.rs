//! `guarder --status`: whether guarder serves a process, with which options, and what it has found.

pub mod process;
mod prometheus;
mod record;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::{fmt, fs};

use serde::Serialize;

use crate::Outcome;
use crate::arguments::{Format, Request};
use crate::output::{complain, counted, mebibytes, print, print_json, printable};
use crate::settings::Settings;
use process::{Process, Unreadable};
use record::{Record, Service};

#[derive(Serialize)]
pub struct Status {
    pid: u32,
    program: String,
    pub protected: bool,
    /// What guarder serves, or why the process is not protected.
    pub detail: String,
    resident_bytes: u64,
    /// That of the library. It is empty if the process has none, as are the fields below.
    guarder_version: Option<String>,
    live_bytes: Option<u64>,
    faults: BTreeMap<String, u64>,
    lost_reports: u64,
    options: Vec<Setting>,
}

#[derive(Clone, Serialize)]
pub struct Setting {
    name: String,
    value: String,
    origin: String,
}

#[derive(Serialize)]
struct Failure {
    pid: u32,
    error: String,
}

#[derive(Default, Serialize)]
struct Survey {
    processes: Vec<Status>,
    /// The named processes that could not be read, and any whose record is damaged.
    errors: Vec<Failure>,
    /// In a list of all processes, the number that the caller may not inspect.
    not_permitted: u64,
}

pub fn run(request: &Request) -> Outcome {
    let is_named = !request.operands.is_empty();
    if is_named && request.all {
        return Err("--status takes process IDs or --all, and not both".into());
    }
    // Metrics give a verdict for each process. Elsewhere an empty `$(pidof app)` must not pass.
    if !is_named && !request.all && request.format != Format::Prometheus {
        return Err("--status was given no process ID; to list every process, add --all".into());
    }
    let mut pids: Vec<_> = match is_named {
        true => request
            .operands
            .iter()
            .map(parse_pid)
            .collect::<Result<_, _>>()?,
        false => other_processes()?,
    };
    pids.sort_unstable();
    pids.dedup();

    let mut survey = Survey::default();
    for pid in pids {
        match Status::of(pid) {
            Ok(status) => survey.processes.push(status),
            Err(Unreadable::Missing | Unreadable::NoMemory) if !is_named => {}
            Err(Unreadable::Forbidden) if !is_named => survey.not_permitted += 1,
            Err(error) => {
                let error = error.to_string();
                complain(format_args!("process {pid}: {error}"));
                survey.errors.push(Failure { pid, error });
            }
        }
    }
    match request.format {
        Format::Text if is_named => survey.processes.iter().try_for_each(print)?,
        Format::Text | Format::Pprof | Format::Svg => print(&survey)?,
        Format::Json => print_json(&survey)?,
        Format::Prometheus => print(prometheus::metrics(&survey))?,
    }
    let is_well = survey.errors.is_empty() && survey.processes.iter().all(|it| it.protected);
    Ok((is_named && !is_well).into())
}

fn parse_pid(word: &OsString) -> Result<u32, String> {
    let pid = word.to_str().and_then(|it| it.parse().ok());
    pid.ok_or_else(|| printable(format_args!("{word:?} is not a process ID")))
}

fn other_processes() -> Result<Vec<u32>, String> {
    let entries = fs::read_dir("/proc").map_err(|error| format!("cannot read /proc: {error}"))?;
    let pids = entries.flatten().flat_map(|it| parse_pid(&it.file_name()));
    let (own, others): (Vec<_>, _) = pids.partition(|&pid| pid == std::process::id());
    match own.is_empty() {
        true => Err("/proc is not mounted, or belongs to another PID namespace".into()),
        false => Ok(others),
    }
}

impl Status {
    pub fn of(pid: u32) -> Result<Self, Unreadable> {
        let process = Process::read(pid)?;
        // A Rust program may have its own copy of guarder, and another one preloaded for its C code.
        let protector = process
            .records
            .iter()
            .find(|it| it.service == Service::Malloc)
            .or_else(|| {
                let mut records = process.records.iter();
                records.find(|it| it.service == Service::Callers && it.is_in_executable)
            });
        let main = protector.or(process.records.first());
        let mut faults = BTreeMap::new();
        for (kind, count) in process.records.iter().flat_map(|it| &it.faults) {
            let total: &mut u64 = faults.entry(kind.clone()).or_default();
            *total = total.saturating_add(*count);
        }
        let records = || process.records.iter();
        Ok(Self {
            pid,
            protected: protector.is_some(),
            detail: describe(main).into(),
            resident_bytes: process.resident_bytes,
            guarder_version: main
                .map(|it| it.release.clone())
                .filter(|it| !it.is_empty()),
            live_bytes: records()
                .flat_map(|it| it.live_bytes)
                .reduce(u64::saturating_add),
            faults,
            lost_reports: records()
                .map(|it| it.lost_reports)
                .fold(0, u64::saturating_add),
            options: main.map(Record::options).unwrap_or_default(),
            program: process.program,
        })
    }

    fn fault_count(&self) -> u64 {
        self.faults.values().copied().fold(0, u64::saturating_add)
    }
}

fn describe(record: Option<&Record>) -> &'static str {
    match record.map(|it| (it.service, it.is_in_executable)) {
        None => "guarder is not loaded",
        Some((Service::Malloc, _)) => "guarder serves malloc",
        Some((Service::Callers, true)) => "guarder serves the program's Rust code",
        Some((Service::Callers, false)) => "guarder is loaded, but malloc is another allocator's",
        Some((Service::HandedBack, _)) => "allocator=system is set",
        Some((Service::NotStarted, _)) => "guarder is loaded, but has not started",
    }
}

impl Setting {
    pub fn all(settings: &Settings) -> Vec<Self> {
        let settings = settings.each().map(|(name, value, origin)| Self {
            name: name.into(),
            value: value.to_string(),
            origin: origin.name().into(),
        });
        settings.collect()
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let setting = printable(format_args!("{}={}", self.name, self.value));
        write!(out, "{setting:<30}  {}", printable(&self.origin))
    }
}

impl fmt::Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let verdict = if self.protected {
            "protected"
        } else {
            "not protected"
        };
        write!(
            out,
            "{} {}: {verdict} ({})",
            self.pid,
            printable(&self.program),
            self.detail
        )?;
        let Some(version) = &self.guarder_version else {
            return Ok(());
        };
        write!(out, "\n  version   {}", printable(version))?;
        write!(out, "\n  resident  {}", mebibytes(self.resident_bytes))?;
        if let Some(bytes) = self.live_bytes {
            write!(out, "\n  live      {}", mebibytes(bytes))?;
        }
        write!(out, "\n  faults    {}", self.fault_count())?;
        for (kind, count) in &self.faults {
            write!(out, "\n    {}: {count}", printable(kind))?;
        }
        if self.lost_reports > 0 {
            write!(
                out,
                "\n    {} could not be written",
                counted(self.lost_reports, "report")
            )?;
        }
        write!(out, "\n  options")?;
        self.options
            .iter()
            .try_for_each(|it| write!(out, "\n    {it}"))
    }
}

impl fmt::Display for Survey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "    PID  PROTECTED  FAULTS      RESIDENT  PROGRAM")?;
        for status in &self.processes {
            let verdict = if status.protected { "yes" } else { "no" };
            let (faults, resident) = (status.fault_count(), mebibytes(status.resident_bytes));
            let (pid, program) = (status.pid, printable(&status.program));
            write!(
                out,
                "\n{pid:>7}  {verdict:<9}  {faults:>6}  {resident:>12}  {program}"
            )?;
        }
        match self.not_permitted {
            0 => Ok(()),
            count => write!(out, "\n{count} more are not listed, for lack of rights"),
        }
    }
}
