//! Finds the file that holds a module's debug information, and makes sure that it is the right build.

use std::error::Error;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use addr2line::Loader;
use object::{Object, ReadCache};

const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// The error completes a sentence that begins with the module's path.
pub fn load(module: &Path, crashed: Option<&str>) -> Result<Loader, String> {
    let own = Binary::read(module);
    let own_id = own.as_ref().ok().and_then(|it| it.build_id.as_deref());
    let wanted = crashed.or(own_id);
    let link = own.as_ref().ok().and_then(|it| it.debug_link.as_deref());
    for path in candidates(module, wanted, link) {
        if let Ok(binary) = Binary::read(&path)
            && binary.has_lines
            && binary.build_id.as_deref() == wanted
        {
            let shared = binary
                .shared
                .and_then(|(link, id)| find_shared(&path, &link, &id));
            return Loader::new_with_sup(&path, shared)
                .map_err(|error| format!("has damaged debug information: {error}"));
        }
    }
    Err(match (&own, crashed) {
        (Err(error), _) => format!("cannot be read: {error}"),
        (_, Some(crashed)) if own_id != Some(crashed) => {
            let own_id = own_id.unwrap_or("missing");
            format!("is not the build that crashed: its build ID is {own_id}, not {crashed}")
        }
        _ => "has no debug information".into(),
    })
}

/// The module, the places where gdb looks, and copies in the user's folders.
fn candidates(module: &Path, build_id: Option<&str>, link: Option<&Path>) -> Vec<PathBuf> {
    let mut paths = vec![module.to_owned()];
    paths.extend(build_id.into_iter().flat_map(by_build_id));
    if let (Some(folder), Some(link)) = (module.parent(), link) {
        let mirror = Path::new(SYSTEM_FOLDER).join(folder.strip_prefix("/").unwrap_or(folder));
        paths.extend([folder.into(), folder.join(".debug"), mirror].map(|it| it.join(link)));
    }
    if let Some(name) = module.file_name() {
        let names = [name, &[name, ".debug".as_ref()].join(OsStr::new(""))];
        for folder in user_folders() {
            paths.extend(names.map(|name| folder.join(name)));
        }
    }
    paths
}

fn user_folders() -> Vec<PathBuf> {
    let list = env::var_os("GUARDER_DEBUG_PATH");
    list.iter().flat_map(env::split_paths).collect()
}

fn by_build_id(build_id: &str) -> Vec<PathBuf> {
    let Some((first, rest)) = build_id.split_at_checked(2) else {
        return Vec::new();
    };
    let folders = user_folders().into_iter().chain([SYSTEM_FOLDER.into()]);
    let file = format!(".build-id/{first}/{rest}.debug");
    folders.map(|folder| folder.join(&file)).collect()
}

/// Distributions move what a package's debug files have in common into one more file, with `dwz`.
fn find_shared(debug_file: &Path, link: &Path, build_id: &str) -> Option<PathBuf> {
    let linked = fs::canonicalize(debug_file).ok()?.with_file_name(link);
    let mut paths = by_build_id(build_id).into_iter().chain([linked]);
    paths.find(|path| Binary::read(path).is_ok_and(|it| it.build_id.as_deref() == Some(build_id)))
}

/// What an ELF file says about its debug information.
struct Binary {
    build_id: Option<String>,
    has_lines: bool,
    debug_link: Option<PathBuf>,
    /// The path and build ID of the file that `dwz` made.
    shared: Option<(PathBuf, String)>,
}

impl Binary {
    fn read(path: &Path) -> Result<Self, Box<dyn Error>> {
        // A log can name anything, and opening a pipe would wait for ever.
        if !fs::metadata(path)?.is_file() {
            return Err("it is not a regular file".into());
        }
        let contents = ReadCache::new(File::open(path)?);
        let elf = object::File::parse(&contents)?;
        let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
        Ok(Self {
            build_id: elf.build_id()?.map(hex),
            has_lines: elf.section_by_name(".debug_line").is_some(),
            debug_link: elf.gnu_debuglink()?.map(|(name, _)| path(name)),
            shared: elf
                .gnu_debugaltlink()?
                .map(|(name, id)| (path(name), hex(id))),
        })
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
