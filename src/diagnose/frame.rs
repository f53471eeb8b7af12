//! From a code address to its module and function.

use core::fmt;

use super::demangle::Name;
use super::escape::{Hex, Lossy, Printable};
use super::symbols::{PROGRAM, Symbols};
use crate::sys::module::Module;
use crate::sys::{environment, file, sandbox};

/// Displays as the path of the main program.
pub(super) struct Program;

impl fmt::Display for Program {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut buffer = [0; 512];
        // A daemon that has changed its root has no `/proc`.
        let path = sandbox::unless_entered(|| file::read_link(PROGRAM, &mut buffer))
            .or(environment::started_as());
        Lossy(path.unwrap_or(b"program")).fmt(out)
    }
}

/// An address as `addr2line` takes it. Displays as the path of its module.
pub(super) struct Place {
    module: Module,
    pub offset: usize,
}

impl Place {
    pub fn of(address: usize) -> Option<Self> {
        let module = Module::containing(address)?;
        let offset = address.wrapping_sub(module.bias);
        Some(Self { module, offset })
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.module.build_id()
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.module.path() {
            Some(path) => Lossy(path.to_bytes()).fmt(out),
            None => Program.fmt(out),
        }
    }
}

/// Keeps the last module's file open, since neighbouring frames tend to share it.
#[derive(Default)]
pub(super) struct Namer {
    module: Option<Module>,
    symbols: Option<Symbols>,
}

impl Namer {
    pub fn write_frame(&mut self, out: &mut fmt::Formatter, address: usize) -> fmt::Result {
        if let Some((name, distance)) = self.function(address) {
            write!(out, "{}+{distance:#x} ", Printable(name))?;
        }
        let Some(place) = Place::of(address) else {
            return writeln!(out, "({address:#x})");
        };
        write!(out, "({}+{:#x})", Printable(&place), place.offset)?;
        if let Some(build) = place.build_id() {
            write!(out, " build {}", Hex(build))?;
        }
        writeln!(out)
    }

    /// The function that `address` lies in, and how far into it that is.
    pub fn function(&mut self, address: usize) -> Option<(Name<'_>, usize)> {
        let Place { module, offset } = Place::of(address)?;
        if self.module.replace(module) != Some(module) {
            self.symbols = Symbols::of(&module);
        }
        let (name, distance) = self.symbols.as_ref()?.function_at(offset)?;
        Some((Name(name), distance))
    }
}
