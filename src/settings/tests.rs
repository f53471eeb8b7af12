extern crate std;

use std::format;
use std::string::{String, ToString};
use std::vec::Vec;

use proptest::prelude::*;

use super::table::TABLE;
use super::*;

fn parsed(text: &str) -> Options {
    Options::new().parse(text.as_bytes()).expect(text)
}

fn refusal(text: &str) -> String {
    Options::new()
        .parse(text.as_bytes())
        .expect_err(text)
        .to_string()
}

/// A setting of each option that differs from its default, and the same in code.
fn one_of_each() -> Vec<(&'static str, Options)> {
    let base = Options::new();
    std::vec![
        ("preset=fast", Options::fast()),
        ("entropy=16", base.entropy(16)),
        ("pool_bytes=unlimited", base.pool_bytes(usize::MAX)),
        (
            "quarantine=65536",
            base.quarantine(Quarantine::Frees(65536))
        ),
        ("fresh_interval=32", base.fresh_interval(32)),
        ("guard_ratio=1/2", base.guard_ratio(1, 2)),
        ("overprovision=0", base.overprovision(0, 1)),
        ("offset_reserve=0.3", base.offset_reserve(3, 10)),
        ("canary=off", base.canary(false)),
        ("wipe=off", base.wipe(false)),
        ("poison=on", base.poison(true)),
        ("check_copies=off", base.check_copies(false)),
        ("neighbour_interval=off", base.neighbour_interval(0)),
        ("patrol_interval=4294967295", base.patrol_interval(u32::MAX)),
        ("strict_delete=on", base.strict_delete(true)),
        ("sites=4096", base.sites(Sites::Buckets(4096))),
        ("sample=5000", base.sample(5000)),
        ("guard_side=before", base.guard_side(GuardSide::Before)),
        ("guard_align=1", base.guard_align(1)),
        ("sweep=on", base.sweep(true)),
        ("sweep_share=1/2", base.sweep_share(1, 2)),
        ("metadata=server", base.metadata(Metadata::Server)),
        ("tagging=async", base.tagging(Tagging::Async)),
        ("check_at_free=on", base.check_at_free(true)),
        ("check_at_exit=on", base.check_at_exit(true)),
        ("leaks=fail", base.leaks(Leaks::Fail)),
        ("leak_suppressions=/a", base.leak_suppressions("/a")),
        ("on_error=log", base.on_error(OnError::Log)),
        ("log_path=/Log/a-b_c", base.log_to("/Log/a-b_c")),
        ("log_format=json", base.log_format(LogFormat::Json)),
        ("report_segv=off", base.report_segv(false)),
        ("stats=on", base.stats(true)),
        ("profile=on", base.profile(512 << 10)),
        ("profile_path=/tmp/heap", base.profile_to("/tmp/heap")),
        ("guard_markers=off", base.guard_markers(false)),
        ("huge_pages=off", base.huge_pages(false)),
        ("redirect_libc=off", base.redirect_libc(false)),
        (
            "allocator=system",
            Options {
                allocator: Allocator::System,
                ..base
            }
        ),
        ("help=1", Options { help: true, ..base }),
    ]
}

#[test]
fn text_builder_and_table_agree() {
    assert_eq!(one_of_each().len(), TABLE.len());
    for ((text, built), entry) in one_of_each().into_iter().zip(TABLE) {
        assert_eq!(parsed(text), built, "{text}");
        assert_ne!(built, Options::new(), "{text}");
        let default = format!("{}={}", entry.name, entry.default);
        assert_eq!(
            built.parse(default.as_bytes()).unwrap(),
            Options::new(),
            "{default}"
        );
        assert!(Help.to_string().contains(&default));
    }
}

#[test]
fn each_option_is_shown_as_it_is_set_and_with_its_origin() {
    for ((text, built), entry) in one_of_each().into_iter().zip(TABLE) {
        let shown = format!("{}={}", entry.name, (entry.get)(&built));
        assert_eq!(parsed(&shown), built, "{shown}");

        let mut settings = Settings::new(&built);
        let origin = |it: &Settings| it.each().find(|it| it.0 == entry.name).unwrap().2;
        assert_eq!(origin(&settings), Origin::Code, "{text}");
        settings.add_variable(text.as_bytes()).unwrap();
        assert_eq!(origin(&settings), Origin::Environment, "{text}");
    }
}

#[test]
fn spellings_of_one_setting_read_alike() {
    let base = Options::new();
    let cases: [(Options, &[&str]); _] = [
        (
            base,
            &[
                "",
                " ,:; ",
                "\"\"",
                "log_path=STDERR",
                "quarantine=1",
                "quarantine=On",
            ],
        ),
        (
            Options::strict(),
            &[
                "strict",
                "PRESET = Strict",
                "'preset=strict'",
                "preset=fast preset=strict",
            ],
        ),
        (
            base.guard_ratio(1, 8),
            &[
                "guard_ratio=12.5%",
                "Guard-Ratio=.125",
                "guardratio=1 / 8",
                "guard_ratio=12.5 %",
                "\"guard_ratio\" = '0.1250'",
            ],
        ),
        (
            base.pool_bytes(1536 << 10),
            &[
                "pool_bytes=1572864",
                "pool_bytes=1536k",
                "pool_bytes=1536 KiB",
                "pool_bytes=1.5MB",
                "--pool-bytes=1572864B",
            ],
        ),
        (
            base.stats(true),
            &["stats", "stats=TRUE", "stats=1", "stats=yes\r\n"],
        ),
        (
            base.neighbour_interval(1),
            &["neighbor_interval=1", "NEIGHBOR-INTERVAL=on"],
        ),
        (
            base.sites(Sites::Buckets(4)),
            &["sites=4", "sites=on", "sites=1"],
        ),
        (
            base.log_to("/a b:c,d"),
            &["log_path='/a b:c,d'", "log_path=\"/a b:c,d\""],
        ),
    ];
    for (expected, spellings) in cases {
        for text in spellings {
            assert_eq!(parsed(text), expected, "{text}");
        }
    }
}

#[test]
fn values_out_of_range_or_ambiguous_are_refused() {
    let texts = "entropy=17 entropy=-1 entropy=256 entropy=1e1 entropy=on entropy= entropy:12 =1 \
        quarantine=65537 quarantine=2,048 sites=4097 sample=4294967296 sample=5.000 sample \
        guard_ratio=10 guard_ratio=50.001% guard_ratio=1/0 guard_ratio=0,2 guard_ratio=. \
        guard_ratio=on pool_bytes=64X pool_bytes=K pool_bytes=0.3K pool_bytes=99999999999G \
        wipe=big guard_side=left guard_align=3 guard_align=32 sweep_share=0 \
        canary=-1 canary=of stats:0 preset=stict log_path='/a,wipe=on log_path=/a\0b";
    for text in texts.split(' ') {
        refusal(text);
    }
    refusal("log_path=/a canry");
    refusal("log_path= wipe=on");
    refusal(&format!("log_path={}", "x".repeat(256)));
    let longest = parsed(&format!("log_path={}", "x".repeat(255)));
    let destination = longest.log_path.destination();
    assert!(matches!(destination, Destination::File(path) if path.count_bytes() == 255));
}

#[test]
fn a_refusal_names_the_mistake_the_range_and_the_nearest_name() {
    assert_eq!(
        refusal("wipe=on,entorpy=12"),
        "unknown option \"entorpy\"; the nearest is entropy (0 to 16)"
    );
    assert_eq!(
        refusal("entropy=\x1b"),
        "bad value \"\\x1b\" for entropy (0 to 16)"
    );
    assert_eq!(
        refusal("entropy"),
        "entropy needs a value (0 to 16), as in entropy=9"
    );
    for (typed, meant) in [
        ("neighbor", "neighbour_interval"),
        ("ratio", "guard_ratio"),
        ("log", "log_path"),
        ("canaries", "canary"),
        ("site", "sites"),
        ("overprovisioning", "overprovision"),
    ] {
        assert!(
            refusal(typed).contains(&format!("is {meant} (")),
            "{}",
            refusal(typed)
        );
    }
}

#[test]
fn a_preset_replaces_earlier_defences_but_not_where_reports_go() {
    let earlier = Options::fast().log_to("/log").metadata(Metadata::Pkey);
    let expected = Options::strict().log_to("/log").metadata(Metadata::Pkey);
    assert_eq!(earlier.parse(b"preset=strict").unwrap(), expected);
}

#[test]
fn ratios_round_up_and_shares_round_down() {
    assert_eq!(Ratio::new(1, 8).per_65536(), 8192);
    assert_eq!(Ratio::new(1, u32::MAX).per_65536(), 1);
    assert_eq!(Ratio::new(1, 5).of(14), 2);
    assert_eq!(Ratio::new(1, 2).of(usize::MAX), usize::MAX / 2);
}

const MANUAL: &str = include_str!("../../docs/options.md");

/// The cells of the rows that name an option, in one section of the manual.
fn manual_table(heading: &str) -> Vec<Vec<&'static str>> {
    let mut sections = MANUAL.split("\n## ");
    let section = sections.find(|text| text.starts_with(heading)).unwrap();
    let rows = section.lines().filter(|line| line.starts_with("| `"));
    rows.map(|row| {
        row.trim_matches('|')
            .split('|')
            .map(|cell| cell.trim_matches([' ', '`']))
            .collect()
    })
    .collect()
}

#[test]
fn the_manual_lists_the_table() {
    let rows = TABLE
        .iter()
        .map(|entry| [entry.name, entry.range, entry.default, entry.help]);
    assert_eq!(manual_table("Every option"), rows.collect::<Vec<_>>());
}

/// `text_builder_and_table_agree` checks what each method does.
#[test]
fn every_option_has_the_method_that_the_manual_promises() {
    let builder = include_str!("builder.rs");
    let has_method = |name: &str| {
        let method = name.replace("_path", "_to");
        builder.contains(&format!("pub const fn {method}("))
    };
    let names = TABLE.iter().map(|entry| entry.name);
    let without: Vec<_> = names.filter(|name| !has_method(name)).collect();
    assert_eq!(without, ["preset", "allocator", "help"]);
}

#[test]
fn the_manual_says_all_that_each_preset_sets() {
    let changed: Vec<_> = one_of_each().into_iter().map(|(text, _)| text).collect();
    let changed = parsed(&changed.join(","));
    for (column, preset) in (1..).zip(["fast", "default", "strict", "debug"]) {
        let rows = manual_table("Presets");
        let settings: String = rows
            .iter()
            .map(|row| format!("{}={},", row[0], row[column]))
            .collect();
        assert_eq!(
            changed.parse(settings.as_bytes()).unwrap(),
            changed.parse(preset.as_bytes()).unwrap()
        );
    }
}

#[test]
fn the_manual_shows_a_real_message_and_a_sound_file() {
    assert!(MANUAL.contains(&refusal("entorpy=12")));
    let example = MANUAL
        .split("```")
        .find_map(|block| block.strip_prefix("ini"));
    let options =
        Options::new().parse_config(example.unwrap().as_bytes(), &[b"nginx"], |line, reason| {
            panic!("{line}: {reason}")
        });
    assert_eq!(
        options,
        Options::strict().log_to("/var/log/guarder-web.log")
    );
}

proptest! {
    #[test]
    fn order_and_separators_do_not_matter(
        shuffled in Just(one_of_each()).prop_shuffle(),
        separator in "[,:; \t\n]{1,3}",
    ) {
        let join = |list: Vec<(&str, _)>, with| list.iter().map(|(text, _)| *text).collect::<Vec<_>>().join(with);
        prop_assert_eq!(parsed(&join(shuffled, &*separator)), parsed(&join(one_of_each(), ",")));
    }

    #[test]
    fn a_wrong_letter_is_refused_and_corrected(
        entry in prop::sample::select(TABLE.iter().collect::<Vec<_>>()),
        place: prop::sample::Index,
    ) {
        let mut typed = String::from(entry.name);
        let place = place.index(typed.len());
        typed.replace_range(place..=place, "x");
        prop_assume!(typed != entry.name);
        let suggestion = format!("the nearest is {} (", entry.name);
        prop_assert!(refusal(&(typed + "=1")).contains(&suggestion));
    }

    #[test]
    fn any_text_gives_valid_options_or_one_printable_line(
        text in "((entropy|sites|pool_bytes|guard_ratio|log_path)?[ =]{0,2}[0-9]{0,21}([./%'\"kK ,]|\\PC){0,2}){0,4}",
    ) {
        match Options::new().parse(text.as_bytes()) {
            Ok(options) => prop_assert!(options.entropy <= 16 && options.sites.is_valid() && options.guard_ratio.of(100) <= 50),
            Err(mistake) => prop_assert!(mistake.to_string().bytes().all(|byte| matches!(byte, b' '..=b'~'))),
        }
    }
}
