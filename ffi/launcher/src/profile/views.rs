//! A profile for people: the largest stacks as text, and all of them as a flame graph.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io;

use inferno::flamegraph::{self, Options};
use regex_lite::Regex;

use super::{Amount, Location, Profile};
use crate::output::{counted, mebibytes, printable};

const MOST_STACKS: usize = 10;
const MOST_FRAMES: usize = 12;

/// A function, and its file and line if they are known.
type Frame = (String, Option<String>);

pub fn text(profile: &Profile, allocated: bool) -> String {
    let describe =
        |it: Amount| format!("{} in {}", mebibytes(it.bytes), counted(it.blocks, "block"));
    let mut stacks: Vec<_> = stacks(profile, allocated).into_iter().collect();
    stacks.sort_by_key(|(_, amount)| std::cmp::Reverse(amount.bytes));
    let total: Amount = stacks.iter().map(|it| it.1).sum();
    let (title, interval) = (title(allocated), profile.interval);
    let mut text = format!(
        "{title}: {}, from a sample every {interval} bytes\n",
        describe(total)
    );
    for (frames, amount) in stacks.iter().take(MOST_STACKS) {
        let share = 100.0 * amount.bytes as f64 / total.bytes as f64;
        _ = writeln!(text, "\n{} ({share:.0}%)", describe(*amount));
        for (number, (function, place)) in frames.iter().enumerate().take(MOST_FRAMES) {
            let place = place.as_ref().map(|it| format!(" at {it}"));
            _ = writeln!(
                text,
                "    #{number} {function}{}",
                place.unwrap_or_default()
            );
        }
        if frames.len() > MOST_FRAMES {
            text += "    ...\n";
        }
    }
    if let Some(rest @ [_, ..]) = stacks.get(MOST_STACKS..) {
        let amount = describe(rest.iter().map(|it| it.1).sum());
        _ = writeln!(
            text,
            "\n{amount} from {}",
            counted(rest.len() as u64, "other stack")
        );
    }
    text
}

pub fn flame_graph(profile: &Profile, allocated: bool) -> io::Result<Vec<u8>> {
    let fold = |(frames, amount): (Vec<Frame>, Amount)| {
        let names: Vec<_> = frames.iter().rev().map(|it| foldable(&it.0)).collect();
        format!("{} {}", names.join(";"), amount.bytes)
    };
    let lines: Vec<_> = stacks(profile, allocated).into_iter().map(fold).collect();
    if lines.is_empty() {
        return Err(io::Error::other("it has no samples to draw"));
    }
    let (mut options, mut svg) = (Options::default(), Vec::new());
    (options.title, options.count_name) = (title(allocated).into(), "bytes".into());
    options.deterministic = true;
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)?;
    Ok(svg)
}

/// Keeps a name from being read as a separator, a comment or a count, and from spoiling the XML.
fn foldable(name: &str) -> String {
    let name = name
        .replace(';', ",")
        .replace(['\u{fffe}', '\u{ffff}'], "?");
    let ends_in_count = name
        .trim_end()
        .ends_with(|it: char| it.is_ascii_digit() || it == '.');
    match ends_in_count || name.trim_start().starts_with('#') {
        true => name.replace(' ', "_"),
        false => name,
    }
}

fn title(allocated: bool) -> &'static str {
    if allocated {
        "Allocated so far"
    } else {
        "Live"
    }
}

/// The sum for each stack that has any bytes, innermost frame first and without the allocator's.
fn stacks(profile: &Profile, allocated: bool) -> BTreeMap<Vec<Frame>, Amount> {
    let own = Regex::new(&format!("^(?:{})$", profile.own_frames)).ok();
    let is_own = |frame: &Frame| own.as_ref().is_some_and(|it| it.is_match(&frame.0));
    let frames_of = |location| {
        let frames = frames(profile, location).into_iter();
        frames.map(|it| (is_own(&it), it)).collect()
    };
    let locations: Vec<Vec<_>> = profile.locations.iter().map(frames_of).collect();
    let mut sums = BTreeMap::new();
    for stack in &profile.stacks {
        let amount = if allocated {
            stack.allocated
        } else {
            stack.live
        };
        if amount.bytes == 0 {
            continue;
        }
        let all: Vec<_> = stack
            .locations
            .iter()
            .flat_map(|&it| &locations[it])
            .collect();
        let first = all.iter().rposition(|it| it.0).map_or(0, |last| last + 1);
        let mut frames: Vec<_> = all[first..].iter().map(|it| it.1.clone()).collect();
        if frames.is_empty() {
            frames.push(("?".into(), None));
        }
        let sum: &mut Amount = sums.entry(frames).or_default();
        *sum = [*sum, amount].into_iter().sum();
    }
    sums
}

fn frames(profile: &Profile, location: &Location) -> Vec<Frame> {
    if location.calls.is_empty() {
        let name = match location.mapping.map(|it| &profile.mappings[it]) {
            Some(mapping) => {
                let file = mapping.path.file_name().unwrap_or_default().display();
                format!("{file}+{:#x}", mapping.offset_of(location.address))
            }
            None => format!("{:#x}", location.address),
        };
        return vec![(printable(name), None)];
    }
    let calls = location.calls.iter().map(|call| {
        let place = (call.line).map(|line| printable(format_args!("{}:{line}", call.file)));
        (printable(&call.function), place)
    });
    calls.collect()
}
