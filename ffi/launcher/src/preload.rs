//! Finds the library, and tells the loader about it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::settings::LAUNCHED;
use crate::sys::Variable;

const NAMES: &[&str] = &["libguarder.so.0", "libguarder.so"];

/// The variables that load guarder ahead of whatever is preloaded already.
pub fn variables() -> Result<Vec<Variable>, String> {
    let inherited = env::var_os("LD_PRELOAD").unwrap_or_default();
    // Two copies must not be loaded.
    let mut entries = others(&inherited);

    let (folder, name) = find()?;
    let path = folder.join(name);
    let mut variables = Vec::new();
    match folder.as_os_str().as_bytes() {
        // LD_PRELOAD splits at spaces and has no quoting; the search path does not split there.
        bytes if bytes.contains(&b' ') && !bytes.iter().any(|byte| b":;".contains(byte)) => {
            entries.insert(0, name.as_ref());
            variables.push(search_path_with(folder));
        }
        bytes if bytes.iter().any(|byte| b": ".contains(byte)) => {
            return Err(format!(
                "the loader cannot take the path {}",
                path.display()
            ));
        }
        _ => entries.insert(0, path.as_ref()),
    }
    variables.push((LAUNCHED.trim_end_matches('='), "1".into()));
    variables.push(("LD_PRELOAD", entries.join(":".as_ref())));
    Ok(variables)
}

/// The variable that loads whatever is preloaded already, except guarder.
pub fn without_guarder() -> Variable {
    let inherited = env::var_os("LD_PRELOAD").unwrap_or_default();
    ("LD_PRELOAD", others(&inherited).join(":".as_ref()))
}

fn entries(list: &OsStr) -> impl Iterator<Item = &OsStr> {
    let entries = list.as_bytes().split(|byte| b": ".contains(byte));
    entries.filter(|it| !it.is_empty()).map(OsStr::from_bytes)
}

fn others(list: &OsStr) -> Vec<&OsStr> {
    let is_guarder = |entry| NAMES.iter().any(|name| Path::new(entry).ends_with(name));
    entries(list).filter(|&entry| !is_guarder(entry)).collect()
}

fn search_path_with(folder: PathBuf) -> Variable {
    const NAME: &str = "LD_LIBRARY_PATH";
    // An empty entry would mean the current folder.
    let inherited = env::var_os(NAME).filter(|path| !path.is_empty());
    let folders: Vec<OsString> = inherited.into_iter().chain([folder.into()]).collect();
    (NAME, folders.join(":".as_ref()))
}

/// Looks beside the launcher, as in a build folder, and then in the same prefix.
fn find() -> Result<(PathBuf, &'static str), String> {
    let launcher = env::current_exe().map_err(|error| format!("cannot find myself: {error}"))?;
    let home = launcher.parent().unwrap_or(&launcher);
    let prefix = home.parent().unwrap_or(home);
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let folders = [
        home.into(),
        prefix.join(multiarch),
        prefix.join("lib64"),
        prefix.join("lib"),
    ];
    for folder in &folders {
        if let Some(name) = NAMES.iter().find(|name| folder.join(name).is_file()) {
            return Ok((folder.clone(), name));
        }
    }
    Err(format!("cannot find {} in any of {folders:?}", NAMES[0]))
}
