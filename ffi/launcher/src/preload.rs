//! Finds the library, and tells the loader about it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::sys::Variable;

const PLAIN: &[&str] = &["libguarder.so.0", "libguarder.so"];
const CHECKED: &[&str] = &["libguarder-checked.so"];

/// The variables that load guarder ahead of whatever is preloaded already.
pub fn variables(checked_copies: bool) -> Result<Vec<Variable>, String> {
    let inherited = env::var_os("LD_PRELOAD").unwrap_or_default();
    // Two copies must not be loaded, and an inherited one must not lose its checks.
    let checked = checked_copies || entries(&inherited).any(|entry| is_named(entry, CHECKED));
    let mut entries = others(&inherited);

    let (folder, name) = find(if checked { CHECKED } else { PLAIN })?;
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
    let is_other = |entry: &&OsStr| !is_named(entry, PLAIN) && !is_named(entry, CHECKED);
    entries(list).filter(is_other).collect()
}

fn is_named(entry: &OsStr, names: &[&str]) -> bool {
    names.iter().any(|name| Path::new(entry).ends_with(name))
}

fn search_path_with(folder: PathBuf) -> Variable {
    const NAME: &str = "LD_LIBRARY_PATH";
    // An empty entry would mean the current folder.
    let inherited = env::var_os(NAME).filter(|path| !path.is_empty());
    let folders: Vec<OsString> = inherited.into_iter().chain([folder.into()]).collect();
    (NAME, folders.join(":".as_ref()))
}

/// Looks beside the launcher, as in a build folder, and then in the same prefix.
fn find(names: &[&'static str]) -> Result<(PathBuf, &'static str), String> {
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
        if let Some(name) = names.iter().find(|name| folder.join(name).is_file()) {
            return Ok((folder.clone(), name));
        }
    }
    Err(format!("cannot find {} in any of {folders:?}", names[0]))
}
