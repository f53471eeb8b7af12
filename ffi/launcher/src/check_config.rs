//! `guarder --check-config`: reads the system-wide file as the library does.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::arguments::Request;
use crate::output::{complain, print, printable};
use crate::settings::{FILE, LONGEST_FILE, Metadata, Options, Settings, Tagging};
use crate::status::Setting;
use crate::{Outcome, launch, program, sys};

pub fn run(request: &Request) -> Outcome {
    let path = match &request.operands[..] {
        [] => Path::new(OsStr::from_bytes(FILE.to_bytes())),
        [path] => Path::new(path),
        _ => return Err("--check-config takes one file".into()),
    };
    let name = printable(path.display());
    let (text, verdict) = match read(path) {
        Ok(text) => (text, "has no mistakes"),
        Err(error) if error.kind() == io::ErrorKind::NotFound && request.operands.is_empty() => {
            (Vec::new(), "does not exist, so the defaults apply")
        }
        Err(error) => return Err(format!("cannot read {name}: {error}")),
    };
    if text.len() > LONGEST_FILE {
        complain(format_args!("{name} is over 64 KiB; file skipped"));
        return Ok(1);
    }

    let paths = request.for_program.as_deref().map(paths_of).transpose()?;
    let paths: Vec<_> = paths
        .iter()
        .flatten()
        .map(|it| it.as_os_str().as_bytes())
        .collect();
    let (mut settings, mut is_sound) = (Settings::new(&Options::new()), true);
    settings.add_file(&text, &paths, |line, reason| {
        complain(format_args!("{name}:{line}: {reason}"));
        is_sound = false;
    });
    if settings.options.metadata == Metadata::Pkey && !sys::has_protection_keys() {
        complain(format_args!(
            "{name}: this machine has no protection key to give; metadata=pkey skipped"
        ));
        (settings.options.metadata, is_sound) = (Metadata::Local, false);
    }
    if settings.options.tagging != Tagging::Off && !sys::has_memory_tags() {
        complain(format_args!(
            "{name}: this machine has no memory tags; tagging skipped"
        ));
        (settings.options.tagging, is_sound) = (Tagging::Off, false);
    }

    if request.for_program.is_some() {
        let variable = env::var_os(launch::OPTIONS).unwrap_or_default();
        if let Err(mistake) = settings.add_variable(variable.as_bytes()) {
            complain(format_args!("{}: {mistake}", launch::OPTIONS));
            return Ok(1);
        }
        Setting::all(&settings).iter().try_for_each(print)?;
    } else if is_sound {
        print(format_args!("{name} {verdict}"))?;
    }
    Ok((!is_sound).into())
}

/// Stops just past the limit.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    File::open(path)?
        .take(LONGEST_FILE as u64 + 1)
        .read_to_end(&mut text)?;
    Ok(text)
}

/// The two paths by which a section can name a program: the one it is started by, and the real one.
fn paths_of(name: &OsStr) -> Result<[PathBuf; 2], String> {
    let unknown = || {
        format!(
            "{} is not on PATH; give its whole path",
            printable(name.display())
        )
    };
    let started = program::locate(name).ok_or_else(unknown)?;
    // The file may be meant for a machine that has the program, though this one has not.
    let real = program::executable(started.clone()).canonicalize();
    Ok([started, real.unwrap_or_default()])
}
