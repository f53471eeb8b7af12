//! Prometheus's text format, for node_exporter's textfile collector.

use std::collections::BTreeMap;

use super::{Status, Survey};
use crate::output::printable;

/// A process's samples of one metric: labels beyond `pid` and `program`, and the value.
type Samples = fn(&Status) -> Vec<(String, u64)>;

const METRICS: &[(&str, &str, Samples)] = &[
    ("protected", "Whether guarder serves the process.", |it| {
        vec![(String::new(), it.protected.into())]
    }),
    ("info", "The version of the library.", |it| {
        it.guarder_version
            .iter()
            .map(|it| (label("version", it), 1))
            .collect()
    }),
    (
        "resident_bytes",
        "Resident memory of the whole process.",
        |it| if_loaded(it, Some(it.resident_bytes)),
    ),
    (
        "live_bytes",
        "Memory in blocks that are not yet freed.",
        |it| if_loaded(it, it.live_bytes),
    ),
    ("faults_total", "Heap faults found.", |it| {
        if_loaded(it, Some(it.fault_count()))
    }),
    (
        "faults_by_kind_total",
        "Heap faults found, by kind.",
        |it| {
            // Two damaged names may print alike, and a repeated series would spoil the whole file.
            let kinds = it
                .faults
                .iter()
                .map(|(kind, &count)| (label("kind", kind), count));
            kinds.collect::<BTreeMap<_, _>>().into_iter().collect()
        },
    ),
    (
        "lost_reports_total",
        "Reports that could not be written anywhere.",
        |it| if_loaded(it, Some(it.lost_reports)),
    ),
];

pub(super) fn metrics(survey: &Survey) -> String {
    let mut text = String::new();
    for (name, help, samples) in METRICS {
        text += &heading(name, help);
        for status in &survey.processes {
            let (pid, program) = (status.pid, label("program", &status.program));
            for (labels, value) in samples(status) {
                text += &format!("guarder_{name}{{pid=\"{pid}\"{program}{labels}}} {value}\n");
            }
        }
    }
    let unread = survey.errors.len() as u64 + survey.not_permitted;
    text += &heading("unread_processes", "Processes that could not be inspected.");
    text + &format!("guarder_unread_processes {unread}")
}

fn if_loaded(status: &Status, value: Option<u64>) -> Vec<(String, u64)> {
    let value = value.filter(|_| status.guarder_version.is_some());
    value
        .map(|value| (String::new(), value))
        .into_iter()
        .collect()
}

fn heading(name: &str, help: &str) -> String {
    let kind = if name.ends_with("_total") {
        "counter"
    } else {
        "gauge"
    };
    format!("# HELP guarder_{name} {help}\n# TYPE guarder_{name} {kind}\n")
}

fn label(name: &str, value: &str) -> String {
    let escaped = printable(value).replace('\\', "\\\\").replace('"', "\\\"");
    format!(",{name}=\"{escaped}\"")
}
