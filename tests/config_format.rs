//! How the text of `/etc/guarder.conf` is read.

use guarder::{Metadata, OnError, Options, Quarantine, Sites};
use proptest::prelude::*;

const STORED: &str = include_str!("formats/guarder-0.1.conf");
const BASE: Options = Options::new();

/// The options that `text` gives the program at `path`, and the complaints about it.
fn read(text: impl AsRef<[u8]>, path: &str) -> (Options, Vec<String>) {
    let mut complaints = Vec::new();
    let options = BASE.parse_config(text.as_ref(), &[path.as_bytes()], |line, reason| {
        complaints.push(format!("{line}: {reason}"));
    });
    (options, complaints)
}

#[track_caller]
fn assert_reads_as_stored(text: &str, log: &str) {
    let everyone = BASE.entropy(10).log_to(log);
    let nginx = Options::strict()
        .guard_ratio(3, 10)
        .metadata(Metadata::Pkey)
        .log_to(log);
    let python = Options::fast()
        .pool_bytes(16 << 10)
        .quarantine(Quarantine::Frees(64))
        .on_error(OnError::Log)
        .log_to(log);
    let app = BASE
        .entropy(10)
        .overprovision(1, 4)
        .offset_reserve(1, 4)
        .canary(false)
        .wipe(false)
        .neighbour_interval(4)
        .patrol_interval(0)
        .strict_delete(true)
        .sites(Sites::Exact)
        .sample(5000)
        .check_at_exit(true)
        .stats(true)
        .guard_markers(false)
        .huge_pages(false);
    for (path, expected) in [
        ("/bin/ls", everyone),
        ("/usr/sbin/nginx", nginx),
        ("/usr/sbin/nginx2", everyone),
        ("/nginx/sbin/other", everyone),
        ("/usr/sbin/php-fpm8.2", nginx),
        (
            "/opt/legacy/bin/tool",
            everyone.parse(b"allocator=system").unwrap(),
        ),
        ("/home/opt/legacy/tool", everyone),
        ("/usr/bin/python3.11", python),
        ("/usr/bin/python3.9", everyone),
        ("/srv/My App/bin/app", app),
    ] {
        assert_eq!(read(text, path), (expected, vec![]), "{path} in\n{text}");
    }
}

#[test]
fn the_stored_file_keeps_its_meaning_however_it_is_saved() {
    let log = "/var/log/guarder #1.log";
    for text in [
        STORED.into(),
        STORED.replace('\n', "\r\n"),
        STORED.replace('\n', "\r"),
        STORED.replace('\n', " \t\n\n\t"),
        STORED.replace('\n', " # it's a [comment]\n"),
        STORED.replace(" = ", "\t=\t"),
        STORED.replace(" = ", "="),
        STORED.replace('"', "'"),
        STORED.replace("[/opt/legacy/*]", "[ \"/opt/legacy/*\" ]"),
        STORED.replace("\nentropy", "\n[default]\nentropy"),
        STORED.trim_end().into(),
        format!("\u{feff}{STORED}"),
    ] {
        assert_reads_as_stored(&text, log);
    }
    assert_reads_as_stored(&STORED.to_uppercase(), &log.to_uppercase());
}

#[test]
fn a_mistake_costs_its_whole_line_and_no_other() {
    for (mistake, reason) in [
        ("canary=off, entrpy=3", "the nearest is entropy"),
        ("guard_ratio = 0,2", "unknown option \"2\""),
        (
            "preset=fast entropy=99",
            "bad value \"99\" for entropy (0 to 16)",
        ),
        ("log_path = \"/a", "no closing quote"),
        ("profile_path = heap", "needs an absolute path"),
        ("log_path = heap.log", "needs an absolute path"),
        ("log_path = /a\u{a0}", "no-break space"),
        ("preset = \u{201c}fast\u{201d}", "curly quote"),
        ("help", "only in GUARDER_OPTIONS"),
        ("\0\u{1b}", "\\x00\\x1b"),
    ] {
        let (options, complaints) = read(format!("entropy=12\r\n\r\n{mistake}\r\nstats"), "/a");
        assert_eq!(options, BASE.entropy(12).stats(true), "{mistake}");
        assert!(
            matches!(&complaints[..], [only] if only.starts_with("3: ") && only.contains(reason)),
            "{complaints:?}"
        );
    }
}

#[test]
fn settings_under_a_broken_heading_reach_nobody() {
    for heading in [
        "[a",
        "a]",
        "[]",
        "[a] wipe=off",
        "[[a]]",
        "[a]]",
        "[a b]",
        "[/a /b]",
        "['a' 'b']",
        "[\"a, b\"]",
        "[b,\u{a0}a]",
    ] {
        let (options, complaints) = read(format!("{heading}\ncanary=off\n[a]\nstats"), "/a");
        assert_eq!(
            (options, complaints.len()),
            (BASE.stats(true), 1),
            "{heading}"
        );
    }
}

#[test]
fn later_sections_win() {
    let text = "entropy=1\n[a]\nentropy=2\nstats\n[*]\nentropy=3\n[b]\nentropy=4";
    assert_eq!(read(text, "/a").0, BASE.entropy(3).stats(true));
}

#[test]
fn many_stars_take_no_exponential_time() {
    let text = format!("[{}b]\nstats", "*a".repeat(100));
    assert_eq!(read(text, &"a".repeat(255)).0, BASE);
}

fn fits_by_definition(pattern: &[u8], name: &[u8]) -> bool {
    match (pattern, name) {
        ([b'*', rest @ ..], _) => (0..=name.len()).any(|n| fits_by_definition(rest, &name[n..])),
        ([wanted, rest @ ..], [found, unread @ ..]) => {
            (wanted == found || *wanted == b'?') && fits_by_definition(rest, unread)
        }
        _ => pattern.is_empty() && name.is_empty(),
    }
}

proptest! {
    #[test]
    fn patterns_match_as_defined(pattern in "[ab*?]{1,6}", name in "[ab]{1,6}") {
        let fits = fits_by_definition(pattern.as_bytes(), name.as_bytes());
        prop_assert_eq!(read(format!("[{pattern}]\nstats"), &name).0, BASE.stats(fits));
    }

    #[test]
    fn junk_does_not_spoil_the_next_section(junk: Vec<u8>) {
        let text = [b"\n", &junk[..], b"\n[a]\npreset=strict"].concat();
        prop_assert_eq!(read(text, "/a").0, Options::strict());
    }
}
