//! `guarder --compare`: what each preset costs the user's own command.

mod trial;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};

use crate::arguments::Request;
use crate::output::{complain, counted, mebibytes, print, printable};
use crate::settings::Options;
use crate::settings::table::PRESETS;
use crate::summarize::Summary;
use crate::{Outcome, launch, preload};
use trial::{Log, Measure, Trial};

const USUAL_RUNS: usize = 5;
const BASELINE: &str = "glibc";

/// One allocator, and what its runs came to.
struct Contender<'a> {
    name: &'static str,
    trial: Trial<'a>,
    measures: Vec<Measure>,
    reports: Summary,
    /// Why it takes no further part.
    failure: Option<String>,
}

pub fn run(request: &Request) -> Outcome {
    let log = Log::new().map_err(|error| format!("cannot make a temporary file: {error}"))?;
    let mut contenders = contenders(request, &log)?;
    let (runs, count) = (request.runs.unwrap_or(USUAL_RUNS), contenders.len());
    // Round zero fills the caches and looks at who serves the program. It is not measured.
    for round in 0..=runs {
        for turn in 0..count {
            // Each round starts one further on, so that none always runs after the same other.
            let contender = &mut contenders[(round + turn) % count];
            if contender.failure.is_none() {
                show_progress(round, runs, contender.name);
                contender.failure = contender.take_turn(round > 0, &log).err();
            }
            if let Some(failure) = &contenders[0].failure {
                erase_progress();
                complain(format_args!(
                    "nothing to compare with: on {BASELINE}, {failure}"
                ));
                return Ok(1);
            }
        }
    }
    erase_progress();
    print_table(&contenders, runs)?;
    let is_well = |it: &Contender| it.failure.is_none() && it.reports.faults() == 0;
    Ok((!contenders.iter().all(is_well)).into())
}

/// glibc, and then each preset, or only the one that the flags name.
fn contenders<'a>(request: &'a Request, log: &Log) -> Result<Vec<Contender<'a>>, String> {
    let (_, given) = launch::options(&request.settings);
    if let Err(mistake) = Options::new().parse(given.as_encoded_bytes()) {
        return Err(mistake.to_string());
    }
    let is_named = |name| {
        request
            .settings
            .iter()
            .any(|it| it.eq_ignore_ascii_case(format!("preset={name}")))
    };
    let mut names: Vec<_> = PRESETS.iter().map(|&(name, _)| name).collect();
    if names.iter().any(|&name| is_named(name)) {
        names.retain(|&name| is_named(name));
    }
    names.insert(0, BASELINE);

    let contender = |name| {
        // A program that is linked to guarder needs the option to get glibc's allocator.
        let (mut variables, choice) = match name {
            BASELINE => (vec![preload::without_guarder()], "allocator=system".into()),
            _ => (preload::variables()?, format!("preset={name}")),
        };
        let logging = format!(
            "on_error=log,log_format=json,log_path=\"{}\"",
            log.path.display()
        );
        let ours = [choice, logging].map(OsString::from);
        variables.push(launch::options(&[&request.settings[..], &ours].concat()));
        Ok(Contender {
            name,
            trial: Trial {
                command: &request.operands,
                variables,
            },
            measures: Vec::new(),
            reports: Summary::default(),
            failure: None,
        })
    };
    names.into_iter().map(contender).collect()
}

impl Contender<'_> {
    fn take_turn(&mut self, is_measured: bool, log: &Log) -> Result<(), String> {
        let outcome = match (is_measured, self.name) {
            (true, _) => self.trial.measure(log).map(|it| self.measures.push(it)),
            (false, BASELINE) => self.trial.measure(log).map(drop),
            (false, _) => self.trial.check_protection(log),
        };
        let read = self.reports.read_file(log.path.as_ref());
        outcome.and(read.map_err(|error| format!("cannot read the reports: {error}")))
    }

    /// The median, and half the range as a share of it.
    fn figure(&self, of: fn(&Measure) -> f64) -> (f64, f64) {
        let mut values: Vec<_> = self.measures.iter().map(of).collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        (median, (values[last] - values[0]) / 2.0 / median)
    }
}

fn print_table(contenders: &[Contender], runs: usize) -> Result<(), String> {
    let noise = |share: f64| match runs {
        1 => "?".into(),
        _ => format!("{:.0}%", share * 100.0),
    };
    let figures = |it: &Contender| (it.figure(|it| it.seconds), it.figure(|it| it.peak_bytes));
    let ((base_time, _), (base_memory, _)) = figures(&contenders[0]);
    print("              time  ratio  noise   peak memory  ratio  noise")?;
    for contender in contenders {
        let mut row = format!("{:<8}", contender.name);
        if let Some(failure) = &contender.failure {
            row += &format!(" {failure}");
        } else {
            let ((time, time_noise), (memory, memory_noise)) = figures(contender);
            row += &format!(
                "{time:>8.3} s{:>7.2}{:>7}",
                time / base_time,
                noise(time_noise)
            );
            let (amount, ratio) = (mebibytes(memory as u64), memory / base_memory);
            row += &format!("{amount:>14}{ratio:>7.2}{:>7}", noise(memory_noise));
        }
        if let faults @ 1.. = contender.reports.faults() {
            let kinds = Vec::from_iter(contender.reports.kinds()).join(", ");
            row += &format!("  {}: {}", counted(faults, "fault"), printable(kinds));
        }
        print(row)?;
    }
    let runs = counted(runs as u64, "run");
    print(format_args!(
        "Medians of {runs}. Noise is half the range; a smaller difference means nothing."
    ))
}

fn show_progress(round: usize, runs: usize, name: &str) {
    erase_progress();
    let end = if io::stderr().is_terminal() { "" } else { "\n" };
    _ = match round {
        0 => write!(io::stderr(), "warming up: {name}{end}"),
        _ => write!(io::stderr(), "run {round} of {runs}: {name}{end}"),
    };
}

fn erase_progress() {
    if io::stderr().is_terminal() {
        _ = write!(io::stderr(), "\r\x1b[K");
    }
}
