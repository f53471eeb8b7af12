//! The frames of a JSON report. Each gains a `source`, and loses nothing.

use serde_json::{Value, json};

use super::sources::{Frame, Sources, demangle};
use crate::output::printable;

pub fn is_report(entry: &str) -> bool {
    entry.contains("\"detected\":")
}

/// `None` if the report is damaged.
pub fn rewrite(entry: &str, sources: &mut Sources) -> Option<String> {
    let (lead, object) = entry.split_at(entry.find('{')?);
    // A report in an array is followed by a comma.
    let (object, comma) = object.split_at(object.trim_end().trim_end_matches(',').len());
    let mut report: Value = serde_json::from_str(object)
        .map_err(|error| {
            sources
                .notes
                .push(format!("a report is not valid JSON: {error}"))
        })
        .ok()?;
    for event in ["detected", "freed", "allocated"] {
        let frames = report.get_mut(event).and_then(Value::as_array_mut);
        for frame in frames.into_iter().flatten() {
            if let Some(source) = source_of(frame, sources) {
                frame["source"] = source;
            }
            if let Some(Value::String(name)) = frame.get_mut("function") {
                *name = demangle(name);
            }
        }
    }
    let object = match object.starts_with("{\n") {
        true => format!("{report:#}"),
        false => report.to_string(),
    };
    Some(format!(
        "{lead}{}{}\n",
        escape_controls(&object),
        comma.trim_end()
    ))
}

/// The library escapes the controls from DEL upward too, which `serde_json` leaves as they are.
fn escape_controls(json: &str) -> String {
    let escaped = json
        .chars()
        .map(|it| match it >= '\x7f' && printable(it) == "?" {
            true => format!("\\u{:04x}", u32::from(it)),
            false => it.into(),
        });
    escaped.collect()
}

fn source_of(frame: &Value, sources: &mut Sources) -> Option<Value> {
    let offset = frame["offset"].as_str()?.strip_prefix("0x")?;
    let calls = sources.calls_at(Frame {
        module: frame["module"].as_str()?,
        build_id: frame["build_id"].as_str(),
        offset: u64::from_str_radix(offset, 16).ok()?,
    });
    let objects = (calls.iter())
        .map(|call| json!({ "function": call.function, "file": call.file, "line": call.line }));
    Some(objects.collect())
}
