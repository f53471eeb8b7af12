//! Where a process's options come from: the code, then the system-wide file, then the variable.

use core::fmt::{self, Write};

use crate::diagnose::status;
use crate::settings::{
    Abilities, Allocator, FILE, Help, LAUNCHED, LONGEST_FILE, LogPath, Metadata, Options, Settings,
    Tagging,
};
use crate::sys::file::{self, File};
use crate::sys::pkey::Key;
use crate::sys::{
    self, Errno, Lock, Output, Snapshot, environment, exports, logging, module, tags,
};

/// Every program on the machine prints them.
const MOST_COMPLAINTS: usize = 5;

/// The options of this process. Only the first caller's `base` counts.
pub(super) fn get(base: &Options) -> Options {
    static SETTLED: Lock<Option<Options>> = Lock::new(None);
    *SETTLED.lock().get_or_insert_with(|| {
        let mut in_code = *base;
        // That feature displaces the sanitizer's `malloc`, and so leaves nobody to hand back to.
        if !cfg!(feature = "malloc") && environment::has_address_sanitizer() {
            in_code.allocator = Allocator::System;
        }
        let mut settings = Settings::new(&in_code);
        if !base.ignore_environment {
            apply_surroundings(&mut settings);
        }
        let is_launched = !base.ignore_environment
            && environment::variable(LAUNCHED.as_bytes()).is_some()
            && !environment::is_privileged();
        let is_permanent = cfg!(feature = "serves-libc") || module::is_in_program();
        settings.settle_handler(is_launched, is_permanent);
        let options = &mut settings.options;
        let paths = [&mut options.log_path, &mut options.profile_path];
        (paths.into_iter().filter(|path| path.is_relative())).for_each(anchor);
        let is_malloc = is_malloc();
        settings.keep_to(&Abilities {
            check_copies: cfg!(feature = "serves-libc") && replaces_copies(),
            // musl has no deep binding, and calls some of its names for blocks of its own.
            redirect_libc: is_malloc && cfg!(target_env = "gnu"),
            leaks: is_permanent,
        });
        status::publish(&settings, is_malloc);
        settings.options
    })
}

fn apply_surroundings(settings: &mut Settings) {
    match File::for_reading(FILE) {
        Err(Errno(libc::ENOENT | libc::ENOTDIR)) => {}
        opened => apply_file(settings, opened),
    }
    if let Some(text) = environment::variable(b"GUARDER_OPTIONS=")
        && !environment::is_privileged()
    {
        apply_variable(settings, text);
    }
}

/// Makes a path absolute, since a daemon changes its working directory.
#[cold]
fn anchor(path: &mut LogPath) {
    let mut buffer = [0; 256];
    let whole = logging::working_folder(&mut buffer).and_then(|it| path.within(it));
    *path = whole.unwrap_or(*path);
}

/// Whether the program's calls of `malloc` come to this copy of guarder.
fn is_malloc() -> bool {
    cfg!(feature = "serves-libc")
        && exports::up_to_libc()
            .find(|module| module.defines(b"malloc"))
            // A static program has no list of modules, and only one `malloc`.
            .is_none_or(|module| module.is_own)
}

/// Only `libguarder.so` has these, and they are of no use behind libc's. A program's own `memcpy`
/// may precede them, and pass its calls on.
fn replaces_copies() -> bool {
    exports::up_to_libc().any(|module| module.is_own && module.defines(b"__memcpy_chk"))
}

/// A mistake is skipped: it would otherwise stop every program, the editor included.
#[cold]
#[inline(never)]
fn apply_file(settings: &mut Settings, opened: Result<File, Errno>) {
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
    let (before, mut mistakes) = (settings.options, 0);
    settings.add_file(text.bytes(), &paths, |line, reason| {
        mistakes += 1;
        if mistakes <= MOST_COMPLAINTS {
            complain(format_args!(":{line}: {reason}"));
        }
    });
    if let unsaid @ 1.. = mistakes.saturating_sub(MOST_COMPLAINTS) {
        complain(format_args!(": {unsaid} more skipped"));
    }
    if settings.options.metadata == Metadata::Pkey && !has_protection_keys() {
        complain(format_args!(
            ": this machine has no protection key to give; metadata=pkey skipped"
        ));
        settings.options.metadata = before.metadata;
    }
    if settings.options.tagging != Tagging::Off
        && let Some(obstacle) = tags::obstacle()
    {
        complain(format_args!(": {obstacle}; tagging skipped"));
        settings.options.tagging = before.tagging;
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
fn apply_variable(settings: &mut Settings, text: &[u8]) {
    if let Err(mistake) = settings.add_variable(text) {
        _ = writeln!(Output::stderr(), "guarder: GUARDER_OPTIONS: {mistake}");
        sys::exit(2)
    }
    if settings.options.help {
        _ = write!(Output::stderr(), "{Help}");
        sys::exit(0)
    }
}
