//! Gives a profile's locations their functions: from debug information, or else from symbols.

use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSegment, ObjectSymbol, ReadCache, SymbolKind};

use super::{Mapping, Profile};
use crate::output::{complain, printable};
use crate::symbolize::{Call, Frame, Sources, demangle, hex};

/// The file that a mapping was loaded from.
struct Module {
    path: PathBuf,
    /// Each segment's place in the file, and its address.
    segments: Vec<(Range<u64>, u64)>,
    /// In the order of their addresses.
    functions: Vec<(Range<u64>, String)>,
}

pub fn look_up(profile: &mut Profile) {
    let (mut sources, mut modules) = (Sources::default(), HashMap::new());
    for location in &mut profile.locations {
        let Some(index) = location.mapping.filter(|_| location.calls.is_empty()) else {
            continue;
        };
        let mapping = &profile.mappings[index];
        let key = (&mapping.path, &mapping.build_id);
        let is_new = !modules.contains_key(&key);
        let module = modules
            .entry(key)
            .or_insert_with(|| Module::find(mapping))
            .as_ref();
        let in_file = mapping.offset_of(location.address);
        // In most files, code has the same address as offset.
        let offset = module
            .and_then(|it| it.address_of(in_file))
            .unwrap_or(in_file);
        location.calls = sources.calls_at(Frame {
            module: &module
                .map_or(&mapping.path, |it| &it.path)
                .to_string_lossy(),
            build_id: Some(&*mapping.build_id).filter(|it| !it.is_empty()),
            offset,
        });
        if !location.calls.is_empty() {
            continue;
        } else if let Some(module) = module {
            location.calls.extend(module.function_at(offset));
        } else if is_new {
            complain(printable(format_args!(
                "{} is missing or is another build, so its functions have no names",
                mapping.path.display()
            )));
        }
    }
}

impl Mapping {
    /// Where in the file the code at `address` lies.
    pub fn offset_of(&self, address: u64) -> u64 {
        address.wrapping_sub(self.start).wrapping_add(self.offset)
    }
}

impl Module {
    /// A process may have its own root, and its program may have been replaced since it started.
    fn find(mapping: &Mapping) -> Option<Self> {
        let mut paths = vec![mapping.path.clone()];
        if let Some(process) = &mapping.process {
            let own = match mapping.path.strip_prefix("/") {
                Ok(path) => process.join("root").join(path),
                Err(_) => process.join("cwd").join(&mapping.path),
            };
            match mapping.build_id.is_empty() {
                true => paths = vec![own],
                false => paths.extend([own, process.join("exe")]),
            }
        }
        (paths.iter()).find_map(|path| Self::read(path, &mapping.build_id))
    }

    fn read(path: &Path, build_id: &str) -> Option<Self> {
        // A profile can name anything, and opening a pipe would wait for ever.
        fs::metadata(path).ok().filter(|it| it.is_file())?;
        let contents = ReadCache::new(File::open(path).ok()?);
        let elf = object::File::parse(&contents).ok()?;
        (hex(elf.build_id().ok()?.unwrap_or_default()) == build_id).then_some(())?;
        let range = |(start, len): (u64, u64)| start..start.saturating_add(len);
        let segments = (elf.segments()).map(|it| (range(it.file_range()), it.address()));
        let symbols = elf.symbols().chain(elf.dynamic_symbols());
        let mut functions: Vec<_> = symbols
            .filter(|it| it.kind() == SymbolKind::Text && it.size() > 0)
            .filter_map(|it| {
                let name = String::from_utf8_lossy(it.name_bytes().ok()?);
                Some((range((it.address(), it.size())), name.into_owned()))
            })
            .collect();
        functions.sort_by_key(|(addresses, _)| addresses.start);
        Some(Self {
            path: path.into(),
            segments: segments.collect(),
            functions,
        })
    }

    fn address_of(&self, offset: u64) -> Option<u64> {
        let (place, address) = self.segments.iter().find(|it| it.0.contains(&offset))?;
        address.checked_add(offset - place.start)
    }

    fn function_at(&self, address: u64) -> Option<Call> {
        let after = self.functions.partition_point(|it| it.0.start <= address);
        let (addresses, name) = &self.functions[after.checked_sub(1)?];
        addresses.contains(&address).then(|| Call {
            function: demangle(name),
            file: String::new(),
            line: None,
        })
    }
}
