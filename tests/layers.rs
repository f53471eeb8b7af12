//! The shape of the source: imports point one way, and no file is long.

use std::fs;
use std::path::{Path, PathBuf};

/// From the top. `raw` is the part of `process` that the front ends use.
const LAYERS: &str =
    "fallback model malloc raw process modes scan diagnose heap findings settings sys";
const MOST_LINES: usize = 450;

fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| match path.extension() {
            Some(extension) if extension == "rs" => vec![path],
            _ if path.is_dir() && !path.ends_with("target") => rust_files(&path),
            _ => vec![],
        })
        .collect()
}

/// What `source` names at the crate's root, to which `depth` times `super` also leads.
fn imports(source: &str, depth: usize) -> Vec<String> {
    let lines = source.lines().map(|line| line.split("//").next().unwrap());
    let code = lines
        .collect::<Vec<_>>()
        .join("\n")
        .replace(&"super::".repeat(depth), "crate::");
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        let name = |text: &str| -> String {
            let letters = text.trim_start().chars();
            letters
                .take_while(|&letter| letter.is_alphanumeric() || "_*".contains(letter))
                .collect()
        };
        let mut nesting = 0;
        for (at, letter) in path.char_indices() {
            nesting += i32::from(letter == '{') - i32::from(letter == '}');
            match (nesting, letter) {
                (0, _) if at == 0 => names.push(name(path)),
                (1, '{' | ',') => names.push(name(&path[at + 1..])),
                _ => {}
            }
            if nesting == 0 {
                break;
            }
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

#[test]
fn imports_are_found_however_they_are_written() {
    let source = "use crate::{heap::{a, b}, sys,}; // crate::no\nfn f() { super::super::slot::g(crate::Up) }";
    assert_eq!(imports(source, 2), ["heap", "sys", "slot", "Up"]);
}

#[test]
fn imports_point_only_downward() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let rank = |name: &str| LAYERS.split(' ').position(|layer| layer == name);
    let mut checked = 0;
    for file in rust_files(&src) {
        let module = file.strip_prefix(&src).unwrap().with_extension("");
        let layer = module.iter().next().unwrap().to_str().unwrap();
        if layer == "lib" {
            continue;
        }
        let own = rank(layer).unwrap_or_else(|| panic!("{layer} has no place among the layers"));
        let depth = module.iter().filter(|&part| part != "mod").count();
        let source = fs::read_to_string(&file).unwrap();
        let (product, tests) = source.split_at(source.find("mod tests {").unwrap_or(source.len()));
        for name in imports(product, depth)
            .into_iter()
            .chain(imports(tests, depth + 1))
        {
            assert!(
                rank(&name) >= Some(own),
                "{} imports crate::{name}",
                file.display()
            );
            checked += 1;
        }
    }
    assert!(checked > 100);
}

/// The code of each file in `src/` + `folder`, without its comments.
fn code_in(folder: &str) -> impl Iterator<Item = (PathBuf, String)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("src")
        .join(folder);
    let files = rust_files(&folder);
    assert!(!files.is_empty(), "{} is gone", folder.display());
    files.into_iter().map(|file| {
        let source = fs::read_to_string(&file).unwrap();
        let lines = source.lines().map(|line| line.split("//").next().unwrap());
        (file, lines.collect::<Vec<_>>().join("\n"))
    })
}

fn modes() -> Vec<String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/modes");
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap());
    let folders = entries.filter(|entry| entry.path().is_dir());
    let modes: Vec<_> = folders
        .map(|it| it.file_name().into_string().unwrap())
        .collect();
    assert!(modes.len() >= 5);
    modes
}

/// A mode reaches its own files through `super`, so any path through `modes` leads to another.
#[test]
fn no_mode_imports_another() {
    for mode in modes() {
        for (file, code) in code_in(&format!("modes/{mode}")) {
            let below = file.iter().rev().take_while(|&part| part != "modes");
            let depth = below.filter(|&part| part != "mod.rs").count();
            let (product, tests) = code.split_at(code.find("mod tests {").unwrap_or(code.len()));
            let leaves = |code: &str, depth| code.contains(&"super::".repeat(depth));
            let names_modes = imports(&code, depth + 2).contains(&"modes".into());
            assert!(
                !names_modes && !leaves(product, depth) && !leaves(tests, depth + 1),
                "{} reaches outside its mode",
                file.display()
            );
        }
    }
}

/// The first name in `code` that belongs to one of `modes`: a word that begins as the mode's name
/// does, such as `Sweeper` or `is_sampled`, or the option that picks among several.
fn name_of_a_mode(code: &str, modes: &[String]) -> Option<String> {
    let spaced = code.chars().zip(code.chars().skip(1).chain([' ']));
    let spaced: String = spaced
        .flat_map(|(letter, next)| {
            let ends_word = letter.is_lowercase() && next.is_uppercase();
            [Some(letter.to_ascii_lowercase()), ends_word.then_some(' ')]
        })
        .flatten()
        .collect();
    let stem = |mode: &'_ String| match mode.strip_suffix(['e', 's']) {
        Some(stem) => stem.to_owned(),
        None => mode.clone(),
    };
    let stems: Vec<_> = modes.iter().map(stem).collect();
    let mut words = spaced.split(|letter: char| !letter.is_alphanumeric());
    let found = words.find(|word| stems.iter().any(|stem| word.starts_with(stem)));
    let option = Some("options.metadata").filter(|option| code.contains(option));
    found.or(option).map(str::to_owned)
}

#[test]
fn a_mode_is_found_under_any_of_its_names() {
    let find = |code| name_of_a_mode(code, &modes());
    for code in [
        "gate: Option<&Sweeper>",
        "if self.is_sampled {",
        "options.metadata != Local",
        "struct CallSite;",
        "const SERVER_BITS: u8",
    ] {
        assert!(find(code).is_some(), "{code}");
    }
    assert_eq!(find("let opposite = observer.reserve();"), None);
}

/// Not even by reading a mode's option.
#[test]
fn the_heap_names_no_mode() {
    let modes = modes();
    for (file, code) in code_in("heap").filter(|(file, _)| !file.ends_with("tests.rs")) {
        let product = code.split("mod tests {").next().unwrap();
        let name = name_of_a_mode(product, &modes);
        assert_eq!(name, None, "in {}", file.display());
    }
}

#[test]
fn no_file_is_long() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    for file in rust_files(root) {
        let lines = fs::read_to_string(&file).unwrap().lines().count();
        assert!(lines < MOST_LINES, "{} has {lines} lines", file.display());
    }
}
