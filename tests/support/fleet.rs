//! What the tests of logs and of the `guarder` command share.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use super::{Scenario, cargo, command, root, scratch};

pub static LAUNCHER: LazyLock<PathBuf> = LazyLock::new(|| {
    cargo(&["--package=guarder-ffi", "--package=guarder-launcher"]).join("guarder")
});

/// The `guarder` command.
pub fn guarder(words: &[&str]) -> Scenario {
    (words.iter()).fold(command(&*LAUNCHER).without_preload(), Scenario::arg)
}

/// An empty folder for one test.
pub fn folder(name: &str) -> PathBuf {
    let folder = scratch().join("fleet").join(name);
    _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}

#[track_caller]
pub fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"))
}

pub fn stored_path(name: &str) -> String {
    format!("{}/tests/formats/{name}", root().display())
}

/// A file of `tests/formats`, which holds what a release wrote and is never edited.
pub fn stored(name: &str) -> String {
    fs::read_to_string(stored_path(name)).unwrap()
}

/// Whether `new` has every key of `old`, with a value of the same type. Either may hold a null.
pub fn has_shape_of(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            (old.iter()).all(|(key, old)| new.get(key).is_some_and(|new| has_shape_of(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            old.is_empty() || new.first().is_some_and(|new| has_shape_of(new, &old[0]))
        }
        (Value::Null, _) | (_, Value::Null) => true,
        _ => std::mem::discriminant(new) == std::mem::discriminant(old),
    }
}

/// A copy of a program, under a name that would break a careless log.
pub fn oddly_named(program: &Path, folder: &Path) -> PathBuf {
    use std::os::unix::ffi::OsStrExt;
    let copy = folder.join(std::ffi::OsStr::from_bytes(b"a \"b\\\nguarder: \xff\x1b[m"));
    fs::hard_link(program, &copy).unwrap();
    copy
}
