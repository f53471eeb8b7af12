//! Finds the file that holds a module's debug information, and makes sure that it is the right build.

use std::error::Error;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use addr2line::Loader;
use object::{Object, ReadCache};

const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// The same for every path that leads to one file, and for copies of one build.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Identity {
    Build { id: String, length: u64 },
    File { device: u64, inode: u64 },
}

/// A file with the lines of the right build.
pub struct DebugFile {
    path: PathBuf,
    binary: Binary,
}

impl DebugFile {
    /// The error completes a sentence that begins with the module's path.
    pub fn find(module: &Path, crashed: Option<&str>) -> Result<Self, String> {
        let own = Binary::read(module);
        let own_id = own.as_ref().ok().and_then(|it| it.build_id.as_deref());
        let wanted = crashed.or(own_id);
        let link = own.as_ref().ok().and_then(|it| it.debug_link.as_ref());
        // The link of another build says nothing about the one that crashed.
        let checksum = link.filter(|_| own_id == wanted).map(|&(_, sum)| sum);
        let mut stale = None;
        for (path, is_linked) in candidates(module, wanted, link.map(|it| &*it.0)) {
            if let Ok(binary) = Binary::read(&path)
                && binary.has_lines
                && binary.build_id.as_deref() == wanted
            {
                // Without a build ID, only the checksum ties another file to the module.
                let needs_checksum = is_linked || (wanted.is_none() && path != module);
                match checksum.filter(|_| needs_checksum) {
                    Some(sum) if checksum_of(&path).ok() != Some(sum) => stale = Some(path),
                    _ => return Ok(Self { path, binary }),
                }
            }
        }
        Err(match (&own, crashed, stale) {
            (Err(error), ..) => format!("cannot be read: {error}"),
            (_, Some(crashed), _) if own_id != Some(crashed) => {
                let own_id = own_id.unwrap_or("missing");
                format!("is not the build that crashed: its build ID is {own_id}, not {crashed}")
            }
            (.., Some(stale)) => {
                format!(
                    "has a stale debug file: {} has the wrong checksum",
                    stale.display()
                )
            }
            _ => "has no debug information".into(),
        })
    }

    pub fn identity(&self) -> Identity {
        self.binary.identity.clone()
    }

    /// The error is as that of [`Self::find`].
    pub fn load(self) -> Result<Loader, String> {
        let shared =
            (self.binary.shared).and_then(|(link, id)| find_shared(&self.path, &link, &id));
        Loader::new_with_sup(&self.path, shared)
            .map_err(|error| format!("has damaged debug information: {error}"))
    }
}

/// The module, the places where gdb looks, and copies in the user's folders. With each, whether it
/// was the module's `.gnu_debuglink` that led there.
fn candidates(module: &Path, build_id: Option<&str>, link: Option<&Path>) -> Vec<(PathBuf, bool)> {
    let mut paths = vec![(module.to_owned(), false)];
    paths.extend(
        build_id
            .into_iter()
            .flat_map(by_build_id)
            .map(|it| (it, false)),
    );
    if let (Some(folder), Some(link)) = (module.parent(), link) {
        let mirror = Path::new(SYSTEM_FOLDER).join(folder.strip_prefix("/").unwrap_or(folder));
        let folders = [folder.into(), folder.join(".debug"), mirror];
        paths.extend(folders.map(|it| (it.join(link), true)));
    }
    if let Some(name) = module.file_name() {
        let names = [name, &[name, ".debug".as_ref()].join(OsStr::new(""))];
        for folder in user_folders() {
            paths.extend(names.map(|name| (folder.join(name), false)));
        }
    }
    paths
}

fn checksum_of(path: &Path) -> io::Result<u32> {
    let (mut file, mut sum) = (BufReader::new(File::open(path)?), crc32fast::Hasher::new());
    while let bytes @ [_, ..] = file.fill_buf()? {
        let length = bytes.len();
        sum.update(bytes);
        file.consume(length);
    }
    Ok(sum.finalize())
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
    identity: Identity,
    build_id: Option<String>,
    has_lines: bool,
    /// The name and checksum of the file that has its lines.
    debug_link: Option<(PathBuf, u32)>,
    /// The path and build ID of the file that `dwz` made.
    shared: Option<(PathBuf, String)>,
}

impl Binary {
    fn read(path: &Path) -> Result<Self, Box<dyn Error>> {
        // A log can name anything, and opening a pipe would wait for ever.
        let file = fs::metadata(path)?;
        if !file.is_file() {
            return Err("it is not a regular file".into());
        }
        let contents = ReadCache::new(File::open(path)?);
        let elf = object::File::parse(&contents)?;
        let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
        let build_id = elf.build_id()?.map(hex);
        Ok(Self {
            identity: match build_id.clone() {
                Some(id) => Identity::Build {
                    id,
                    length: file.len(),
                },
                None => Identity::File {
                    device: file.dev(),
                    inode: file.ino(),
                },
            },
            build_id,
            has_lines: elf.section_by_name(".debug_line").is_some(),
            debug_link: elf.gnu_debuglink()?.map(|(name, sum)| (path(name), sum)),
            shared: elf
                .gnu_debugaltlink()?
                .map(|(name, id)| (path(name), hex(id))),
        })
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
