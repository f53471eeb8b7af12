//! The `fallback` feature has the whole interface. `.ci/portability` builds it for other targets.

mod support;

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

/// Every public declaration, as rustdoc shows it with these flags.
fn interface(flags: &[&str], is_fallback: bool) -> BTreeSet<String> {
    let folder = support::scratch().join("interface");
    _ = fs::remove_dir_all(folder.join("doc"));
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "rustdoc",
        "-q",
        "-p=guarder",
        "--lib",
        "-F=fallback,allocator-api2",
    ]);
    cargo.arg("--target-dir").arg(&folder).arg("--").args(flags);
    assert!(cargo.status().unwrap().success());
    assert_eq!(
        folder.join("doc/src/guarder/fallback").exists(),
        is_fallback
    );

    let mut declarations = BTreeSet::new();
    for page in fs::read_dir(folder.join("doc/guarder")).unwrap() {
        let page = page.unwrap().path();
        let name = page.file_name().unwrap().display().to_string();
        if !name.ends_with(".html") {
            continue;
        }
        let html = fs::read_to_string(&page).unwrap();
        // Blanket implementations follow from the others, and from what dependencies bring.
        let html = html.split("id=\"blanket-implementations\"").next().unwrap();
        for (start, end) in [
            ("class=\"code-header\">", "</h"),
            ("class=\"structfield section-header\">", "</code>"),
        ] {
            for rest in html.split(start).skip(1) {
                let markup = rest.split(end).next().unwrap();
                declarations.insert(format!("{name}: {}", text_of(markup)));
            }
        }
        declarations.insert(name);
    }
    declarations
}

/// Leaves out the names of parameters, which are no part of an interface.
fn text_of(markup: &str) -> String {
    let between_tags = markup.split(['<', '>']).step_by(2).collect::<String>();
    let text = between_tags.replace("&lt;", "<").replace("&gt;", ">");
    let is_function = text.contains("fn ");
    let words = text.split([' ', '\n', '(', ')', ',']);
    let kept = words.filter(|word| !(word.is_empty() || is_function && word.ends_with(':')));
    kept.collect::<Vec<_>>().join(" ")
}

#[test]
fn both_interfaces_have_the_same_types_fields_methods_and_traits() {
    let real = interface(&[], false);
    let fallback = interface(&["--cfg=miri"], true);
    for sample in ["pub fn check_heap &amp;self -> usize", "size: usize"] {
        assert!(real.iter().any(|it| it.ends_with(sample)), "{real:#?}");
    }
    let missing: Vec<_> = real.difference(&fallback).collect();
    let extra: Vec<_> = fallback.difference(&real).collect();
    assert!(
        missing.is_empty() && extra.is_empty(),
        "src/fallback lacks {missing:#?} and should not have {extra:#?}"
    );
}
