//! pprof's file format: the fields of its `profile.proto` that a heap profile uses.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::SystemTime;

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;

use super::{Amount, Profile, Stack};
use crate::symbolize::Call;

const COUNTERS: [[&str; 2]; 4] = [
    ["alloc_objects", "count"],
    ["alloc_space", "bytes"],
    ["inuse_objects", "count"],
    ["inuse_space", "bytes"],
];

/// A number that stands for text is an index into `strings`. Fields count up from 1, or from a `tag`.
#[derive(Message)]
struct File {
    #[prost(message, repeated)]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated)]
    samples: Vec<Sample>,
    #[prost(message, repeated)]
    mappings: Vec<Mapping>,
    #[prost(message, repeated)]
    locations: Vec<Location>,
    #[prost(message, repeated)]
    functions: Vec<Function>,
    #[prost(bytes = "vec", repeated)]
    strings: Vec<Vec<u8>>,
    #[prost(uint64)]
    drop_frames: u64,
    #[prost(uint64, tag = "9")]
    time_nanos: u64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(uint64)]
    period: u64,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64)]
    name: u64,
    #[prost(uint64)]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated)]
    locations: Vec<u64>,
    #[prost(uint64, repeated)]
    values: Vec<u64>,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64)]
    id: u64,
    #[prost(uint64)]
    start: u64,
    #[prost(uint64)]
    end: u64,
    #[prost(uint64)]
    offset: u64,
    #[prost(uint64)]
    path: u64,
    #[prost(uint64)]
    build_id: u64,
    #[prost(bool)]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64)]
    id: u64,
    #[prost(uint64)]
    mapping: u64,
    #[prost(uint64)]
    address: u64,
    #[prost(message, repeated)]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64)]
    function: u64,
    #[prost(uint32)]
    line: u32,
}

#[derive(Message)]
struct Function {
    #[prost(uint64)]
    id: u64,
    #[prost(uint64)]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

/// Adds a file's contents to `profile`. `process` is where they were read from, if not from a file.
pub fn decode(bytes: &[u8], process: Option<&Path>, profile: &mut Profile) -> Result<(), String> {
    let file = File::decode(bytes).ok();
    file.and_then(|file| file.add_to(profile, process))
        .ok_or_else(|| "this is not a heap profile, or it is damaged".into())
}

impl File {
    /// `None` if it has other counters, or refers to something that it lacks.
    fn add_to(&self, profile: &mut Profile, process: Option<&Path>) -> Option<()> {
        let bytes = |index: u64| self.strings.get(index as usize);
        let text = |index| Some(String::from_utf8_lossy(bytes(index)?).into_owned());
        let counters = self.sample_types.iter().map(|it| text(it.name));
        (counters.eq(COUNTERS.map(|[name, _]| Some(name.into())))).then_some(())?;
        profile.interval = profile.interval.max(self.period);
        profile.own_frames = text(self.drop_frames)?;

        let functions: HashMap<_, _> = self.functions.iter().map(|it| (it.id, it)).collect();
        let (mut mappings, mut locations) = (HashMap::new(), HashMap::new());
        for mapping in &self.mappings {
            mappings.insert(mapping.id, profile.mappings.len());
            profile.mappings.push(super::Mapping {
                start: mapping.start,
                end: mapping.end,
                offset: mapping.offset,
                path: OsStr::from_bytes(bytes(mapping.path)?).into(),
                build_id: text(mapping.build_id)?,
                process: process.map(Path::to_owned),
            });
        }
        for location in &self.locations {
            let calls = location.lines.iter().map(|line| {
                let function = functions.get(&line.function)?;
                Some(Call {
                    function: text(function.name)?,
                    file: text(function.file)?,
                    line: (line.line != 0).then_some(line.line),
                })
            });
            locations.insert(location.id, profile.locations.len());
            profile.locations.push(super::Location {
                mapping: mappings.get(&location.mapping).copied(),
                address: location.address,
                calls: calls.collect::<Option<_>>()?,
            });
        }
        for sample in &self.samples {
            let values = <&[u64; 4]>::try_from(&sample.values[..]).ok()?;
            let [allocated, live] = [0, 2].map(|first| Amount {
                blocks: values[first],
                bytes: values[first + 1],
            });
            let indices = sample.locations.iter().map(|id| locations.get(id).copied());
            profile.stacks.push(Stack {
                locations: indices.collect::<Option<_>>()?,
                allocated,
                live,
            });
        }
        Some(())
    }
}

/// Compressed, as pprof's own files are.
pub fn encode(profile: &Profile) -> io::Result<Vec<u8>> {
    let (mut file, mut indices) = (File::default(), HashMap::new());
    let mut string = |text: &[u8]| {
        *indices.entry(text.to_vec()).or_insert_with(|| {
            file.strings.push(text.into());
            file.strings.len() as u64 - 1
        })
    };
    string(b"");
    let mut value_type = |names: [&str; 2]| {
        let [name, unit] = names.map(|it| string(it.as_bytes()));
        ValueType { name, unit }
    };
    file.sample_types = COUNTERS.map(&mut value_type).into();
    (file.period_type, file.period) = (Some(value_type(["space", "bytes"])), profile.interval);
    file.drop_frames = string(profile.own_frames.as_bytes());
    file.time_nanos = (SystemTime::UNIX_EPOCH.elapsed()).map_or(0, |it| it.as_nanos() as u64);

    // An id is one more than an index.
    for (mapping, id) in profile.mappings.iter().zip(1..) {
        file.mappings.push(Mapping {
            id,
            start: mapping.start,
            end: mapping.end,
            offset: mapping.offset,
            path: string(mapping.path.as_os_str().as_bytes()),
            build_id: string(mapping.build_id.as_bytes()),
            has_functions: false,
        });
    }
    let mut functions = HashMap::new();
    for (location, id) in profile.locations.iter().zip(1..) {
        let lines = location.calls.iter().map(|call| {
            let [name, path] = [&call.function, &call.file].map(|it| string(it.as_bytes()));
            let function = *functions.entry((name, path)).or_insert_with(|| {
                let id = file.functions.len() as u64 + 1;
                file.functions.push(Function {
                    id,
                    name,
                    file: path,
                });
                id
            });
            let line = call.line.unwrap_or(0);
            Line { function, line }
        });
        file.locations.push(Location {
            id,
            mapping: location.mapping.map_or(0, |index| index as u64 + 1),
            address: location.address,
            lines: lines.collect(),
        });
        if let Some(index) = location.mapping {
            file.mappings[index].has_functions |= !location.calls.is_empty();
        }
    }
    // Viewers take the first mapping for the program's.
    let is_library = |it: &Mapping| {
        file.strings[it.path as usize]
            .windows(3)
            .any(|it| it == b".so")
    };
    file.mappings.sort_by_key(is_library);
    for stack in &profile.stacks {
        let values = [stack.allocated, stack.live].map(|it| [it.blocks, it.bytes]);
        file.samples.push(Sample {
            locations: stack.locations.iter().map(|&it| it as u64 + 1).collect(),
            values: values.concat(),
        });
    }
    let mut zipped = GzEncoder::new(Vec::new(), Compression::fast());
    zipped.write_all(&file.encode_to_vec())?;
    zipped.finish()
}
