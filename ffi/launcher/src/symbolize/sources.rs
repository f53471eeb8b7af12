//! From a frame to the lines of source that it stands for.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::error::Error;
use std::path::Path;

use addr2line::Loader;

use super::debug_file::{DebugFile, Identity};
use crate::output::{complain, printable};

/// A code address, as a report gives it.
pub struct Frame<'a> {
    pub module: &'a str,
    pub build_id: Option<&'a str>,
    pub offset: u64,
}

/// A function, and where in it the program was.
pub struct Call {
    pub function: String,
    pub file: String,
    pub line: Option<u32>,
}

/// The debug information of every module so far, each looked for once.
#[derive(Default)]
pub struct Sources {
    /// By a module's path and build ID, as reports spell them.
    modules: HashMap<(String, Option<String>), Option<Identity>>,
    /// Each may take many megabytes.
    loaders: HashMap<Identity, Loader>,
    /// What the user has yet to be told.
    pub notes: Vec<String>,
}

impl Sources {
    /// Innermost first: all but the last were inlined. Empty if nothing is known.
    pub fn calls_at(&mut self, frame: Frame) -> Vec<Call> {
        let key = (frame.module.into(), frame.build_id.map(String::from));
        let known = self.modules.entry(key).or_insert_with(|| {
            let loaded =
                DebugFile::find(Path::new(frame.module), frame.build_id).and_then(|file| {
                    let identity = file.identity();
                    if let Entry::Vacant(place) = self.loaders.entry(identity.clone()) {
                        place.insert(file.load()?);
                    }
                    Ok(identity)
                });
            let unchecked = "has no build ID in the report, so its lines may be another build's";
            let remark = match &loaded {
                Ok(_) => frame.build_id.is_none().then_some(unchecked),
                Err(reason) => Some(reason.as_str()),
            };
            self.notes
                .extend(remark.map(|it| format!("{} {it}", frame.module)));
            loaded.ok()
        });
        let Some(loader) = known.as_ref().map(|it| &self.loaders[it]) else {
            return Vec::new();
        };
        calls_in(loader, frame.offset).unwrap_or_else(|error| {
            let module = frame.module;
            self.notes
                .push(format!("{module} has damaged debug information: {error}"));
            Vec::new()
        })
    }

    pub fn print_notes(&mut self) {
        self.notes.drain(..).map(printable).for_each(complain);
    }

    pub fn is_unused(&self) -> bool {
        self.modules.is_empty()
    }
}

fn calls_in(loader: &Loader, offset: u64) -> Result<Vec<Call>, Box<dyn Error>> {
    let mut calls = Vec::new();
    let mut frames = loader.find_frames(offset)?;
    while let Some(frame) = frames.next()? {
        let function = match frame.function {
            Some(function) => demangle(&function.raw_name()?),
            None => demangle(loader.find_symbol(offset).unwrap_or("?")),
        };
        let place = frame.location.as_ref();
        calls.push(Call {
            function,
            file: place.and_then(|it| it.file).unwrap_or("?").into(),
            line: place.and_then(|it| it.line),
        });
    }
    Ok(calls)
}

/// Rust's and C++'s names begin with `_R` or `_Z`. A C function named `f` must not become `float`.
pub fn demangle(name: &str) -> String {
    match name.starts_with("_Z") || name.starts_with("_R") {
        true => addr2line::demangle_auto(name.into(), None).into(),
        false => name.into(),
    }
}
