//! A name for a bug, which is the same in every run of the same build.

use core::fmt::{self, Write};

use super::escape::{Hex, Lossy};
use super::{Report, Trace};
use crate::sys::module::Module;

/// More frames would tell apart the callers of one faulty function.
const FRAMES: usize = 6;

/// A 64-bit FNV-1a hash. Displays as 16 hexadecimal digits.
pub(super) struct Signature(u64);

impl Signature {
    pub fn of_text(text: fmt::Arguments) -> Self {
        let mut signature = Self(0xcbf2_9ce4_8422_2325);
        _ = signature.write_fmt(text);
        signature
    }

    pub fn of(report: &Report) -> Self {
        let fault = &report.fault;
        let mut signature = Self::of_text(format_args!("{}", fault.kind));
        let trace = match (fault.late_mark(), &report.allocated) {
            (None, _) => &report.detected,
            (Some(_), Some(allocated)) => allocated,
            (Some(mark), None) => {
                signature.add(Module::program(), mark);
                return signature;
            }
        };
        signature.add_frames(trace);
        signature
    }

    pub fn add_frames(&mut self, trace: &Trace) {
        let frames = trace.program_frames();
        // In a stripped program the allocator's frames cannot be told from the rest.
        let may_hold_ours = frames.len() == trace.frames().len();
        for &address in frames.iter().take(FRAMES << u32::from(may_hold_ours)) {
            if let Some(module) = Module::containing(address) {
                self.add(Some(module), address.wrapping_sub(module.bias));
            }
        }
    }

    fn add(&mut self, module: Option<Module>, number: usize) {
        let module = module.as_ref();
        _ = match (
            module.and_then(Module::build_id),
            module.and_then(Module::path),
        ) {
            (Some(build), _) => write!(self, " {}", Hex(build)),
            (None, Some(path)) => {
                let name = path.to_bytes().rsplit(|&byte| byte == b'/').next();
                write!(self, " {}", Lossy(name.unwrap_or_default()))
            }
            (None, None) => Ok(()),
        };
        _ = write!(self, "+{number}");
    }
}

impl Write for Signature {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            self.0 = (self.0 ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
        Ok(())
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:016x}", self.0)
    }
}
