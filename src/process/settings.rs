//! Where a process's options come from: the code, then the system-wide file, then the variable.

use core::ffi::CStr;
use core::fmt::{self, Write};

use crate::settings::{Help, Metadata, Options};
use crate::sys::file::{self, File};
use crate::sys::pkey::Key;
use crate::sys::{self, Errno, Lock, Output, Snapshot, environment};

const FILE: &CStr = c"/etc/guarder.conf";
const LONGEST_FILE: usize = 64 << 10;
/// Every program on the machine prints them.
const MOST_COMPLAINTS: usize = 5;

/// The options of this process. Only the first caller's `base` counts.
pub(super) fn get(base: &Options) -> Options {
    static SETTLED: Lock<Option<Options>> = Lock::new(None);
    *SETTLED.lock().get_or_insert_with(|| resolve(base))
}

fn resolve(base: &Options) -> Options {
    let mut options = *base;
    if base.ignore_environment {
        return options;
    }
    match File::for_reading(FILE) {
        Err(Errno(libc::ENOENT | libc::ENOTDIR)) => {}
        opened => apply_file(&mut options, opened),
    }
    if let Some(text) = environment::variable(b"GUARDER_OPTIONS=")
        && !environment::is_privileged()
    {
        apply_variable(&mut options, text);
    }
    options
}

/// A mistake is skipped: it would otherwise stop every program, the editor included.
#[cold]
#[inline(never)]
fn apply_file(options: &mut Options, opened: Result<File, Errno>) {
    let text = match opened.and_then(|file| Snapshot::of(file, LONGEST_FILE)) {
        Ok(text) => text,
        Err(Errno(libc::EFBIG)) => return complain(format_args!(" is over 64 KiB; file skipped")),
        Err(Errno(errno)) => {
            return complain(format_args!(
                " cannot be read (errno {errno}); file skipped"
            ));
        }
    };
    let mut buffer = [0; libc::PATH_MAX as usize];
    let paths = [
        file::read_link(c"/proc/self/exe", &mut buffer),
        // Anyone can start a setuid program by a link that has an exempt program's name.
        environment::started_as().filter(|_| !environment::is_privileged()),
    ];
    let paths = paths.map(Option::unwrap_or_default);
    let (metadata, mut mistakes) = (options.metadata, 0);
    *options = options.parse_config(text.bytes(), &paths, |line, reason| {
        mistakes += 1;
        if mistakes <= MOST_COMPLAINTS {
            complain(format_args!(":{line}: {reason}"));
        }
    });
    if let unsaid @ 1.. = mistakes.saturating_sub(MOST_COMPLAINTS) {
        complain(format_args!(": {unsaid} more skipped"));
    }
    if options.metadata == Metadata::Pkey && !has_protection_keys() {
        complain(format_args!(
            ": this machine has no protection key to give; metadata=pkey skipped"
        ));
        options.metadata = metadata;
    }
}

fn has_protection_keys() -> bool {
    // SAFETY: no page has been given the key.
    Key::allocate().map(|key| unsafe { key.free() }).is_ok()
}

fn complain(about_file: fmt::Arguments<'_>) {
    let name = FILE.to_bytes().escape_ascii();
    _ = writeln!(Output::stderr(), "guarder: {name}{about_file}");
}

/// A mistake ends the process, so that a typo never runs with weaker protection.
#[cold]
#[inline(never)]
fn apply_variable(options: &mut Options, text: &[u8]) {
    *options = options.parse(text).unwrap_or_else(|mistake| {
        _ = writeln!(Output::stderr(), "guarder: GUARDER_OPTIONS: {mistake}");
        sys::exit(2)
    });
    if options.help {
        _ = write!(Output::stderr(), "{Help}");
        sys::exit(0)
    }
}
