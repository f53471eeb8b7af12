//! The heap profile. Every file is read by `protoc`, with pprof's own `profile.proto`.

mod support;

use std::collections::HashMap;
use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use support::fleet::{LAUNCHER, folder, guarder};
use support::{Scenario, command, library, program, scenario};

/// Where Debian's `golang-github-google-pprof-dev` puts it.
const SCHEMA: &str = "/usr/share/gocode/src/github.com/google/pprof/proto";
const MIB: u64 = 1 << 20;

/// Allocated blocks and bytes, then live blocks and bytes.
type Counters = [u64; 4];

/// A message as `protoc` prints it: each field's name and value, those of inner messages included.
struct Message(Vec<(String, String)>);

impl Message {
    fn all(&self, name: &str) -> impl Iterator<Item = u64> {
        let fields = self.0.iter().filter(move |field| field.0 == name);
        fields.map(|field| field.1.parse().unwrap())
    }

    fn get(&self, name: &str) -> u64 {
        self.all(name).next().unwrap_or(0)
    }
}

/// The messages of each kind, and the strings.
#[derive(Default)]
struct Profile(HashMap<String, Vec<Message>>, Vec<String>);

impl Profile {
    /// `command` prints the file, given `path` as `$0` and the launcher as `$1`.
    fn from(command: &str, path: &Path) -> Self {
        let decode = "protoc --decode=perftools.profiles.Profile profile.proto";
        let mut shell = Command::new("bash");
        shell.args([
            "-o",
            "pipefail",
            "-c",
            &format!("{command} | {decode} -I{SCHEMA}"),
        ]);
        let output = shell.arg(path).arg(&*LAUNCHER).output().unwrap();
        assert!(output.status.success(), "{}", output.stderr.escape_ascii());
        let (mut profile, mut kind) = (Self::default(), "");
        let text = String::from_utf8(output.stdout).unwrap();
        for line in text.lines() {
            match line.trim_start().split_once(": ") {
                Some(("string_table", text)) => profile.1.push(text.trim_matches('"').into()),
                Some((name, value)) if line.starts_with(' ') => {
                    let message = profile.0.get_mut(kind).unwrap().last_mut().unwrap();
                    message.0.push((name.into(), value.into()));
                }
                None if !line.starts_with([' ', '}']) => {
                    kind = line.trim_end_matches(" {");
                    profile
                        .0
                        .entry(kind.into())
                        .or_default()
                        .push(Message(Vec::new()));
                }
                _ => {}
            }
        }
        profile
    }

    /// As the library wrote it.
    fn raw(file: &Path) -> Self {
        Self::from(r#"cat "$0""#, file)
    }

    /// As the launcher writes it, from a file or a process.
    fn named(source: impl AsRef<Path>) -> Self {
        Self::from(r#""$1" --profile "$0" | gzip -d"#, source.as_ref())
    }

    fn find(&self, kind: &str, id: u64) -> Option<&Message> {
        self.0[kind].iter().find(|it| it.get("id") == id)
    }

    /// The sum of the stacks whose innermost location has that text in a field of its `kind`.
    fn sum(&self, (kind, field): (&str, &str), text: &str) -> Counters {
        let mut sum = [0; 4];
        for sample in &self.0["sample"] {
            let location = self.find("location", sample.get("location_id")).unwrap();
            let message = self.find(kind, location.get(&format!("{kind}_id")));
            if message.is_some_and(|it| self.1[it.get(field) as usize] == text) {
                (sum.iter_mut().zip(sample.all("value"))).for_each(|(sum, value)| *sum += value);
            }
        }
        sum
    }

    fn of(&self, function: &str) -> Counters {
        self.sum(("function", "name"), function)
    }
}

fn case(name: &str) -> Scenario {
    scenario("profile.c", name)
}

/// Runs a program with `profile_path` in a folder of that name. Returns its files, and its output.
fn run(name: &str, scenario: Scenario, options: &str) -> (Vec<PathBuf>, String) {
    let folder = folder(&format!("profile-{name}"));
    let options = format!("profile_path='{}/heap',{options}", folder.display());
    let outcome = scenario.options(&options).succeeds();
    assert_eq!(outcome.stderr, "");
    let files = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    (files.collect(), outcome.stdout)
}

fn file_of(name: &str, scenario: Scenario, options: &str) -> String {
    let [file] = &run(name, scenario, options).0[..] else {
        panic!("not one file")
    };
    file.display().to_string()
}

/// The sampler's gaps have a third of the variance of Poisson's.
#[track_caller]
fn assert_near(estimate: &[u64], (size, bytes): (u64, u64), interval: u64, deviations: f64) {
    let samples = (bytes / interval) as f64;
    let error = deviations * (samples / 3.0 + 1.0).sqrt() / samples;
    for (estimate, truth) in estimate
        .iter()
        .zip([bytes / size, bytes].into_iter().cycle())
    {
        let ratio = *estimate as f64 / truth as f64;
        assert!((ratio - 1.0).abs() < error, "{estimate} for {truth}");
    }
}

#[needs::test(pprof, native, strace)]
fn three_sites_are_named_within_the_sampling_error() {
    let seeded = || {
        // `getrandom` claims success and does nothing, so the seed is zero.
        let strace = command("strace").without_preload().arg("-o/dev/null");
        let strace = strace
            .arg("--inject=getrandom:retval=32")
            .arg(format!("-ELD_PRELOAD={}", library().display()));
        let case = strace
            .arg(program("profile.c").build().display())
            .arg("three_sites");
        let profile = Profile::named(file_of("three", case, "profile=on"));
        ["small_blocks", "pages", "large_blocks", "short_lived"].map(|site| profile.of(site))
    };
    let (sites, interval) = (seeded(), 512 << 10);
    assert_eq!(sites, seeded());
    let [small_blocks, pages, large_blocks, short_lived] = sites;
    assert_near(&small_blocks, (64, 100 * MIB), interval, 3.0);
    assert_near(&pages, (4096, 50 * MIB), interval, 3.0);
    assert_eq!(large_blocks, [25, 25 * MIB, 25, 25 * MIB]);
    assert_near(&short_lived[..2], (1000, 100 * MIB), interval, 3.0);
    assert_eq!(short_lived[2..], [0, 0]);
}

const MODES: [&str; 6] = [
    "",
    "preset=fast",
    "preset=strict",
    "sample=7",
    "sweep=on",
    "metadata=server",
];

#[needs::test(pprof)]
fn every_call_is_counted_once_in_every_mode() {
    for mode in MODES {
        let options = format!("profile=2,{mode}");
        let profile = Profile::named(file_of("exact", case("every_call"), &options));
        assert_eq!(
            profile.of("first"),
            [3000, 500_000, 1000, 100_000],
            "{mode}"
        );
        assert_eq!(profile.of("resized"), [3000, 6_501_000, 1000, 300_000]);
        assert_eq!(profile.of("aligned"), [2000, 256_000, 1000, 128_000]);
        assert_eq!(profile.of("zeroed"), [2000, 800_000, 1000, 400_000]);
        assert_eq!(profile.of("refused"), [0; 4]);
    }
}

/// Here most calls pass the countdown, and some are then declined by the fast path.
#[needs::test(pprof)]
fn every_call_is_estimated_fairly_in_every_mode() {
    for mode in MODES {
        let options = format!("profile=256,{mode}");
        let profile = Profile::named(file_of("fair", case("every_call"), &options));
        // Blocks that do not follow one another vary as Poisson's would.
        let interval = 3 * 256;
        assert_near(&profile.of("first")[2..], (100, 100_000), interval, 6.0);
        assert_near(&profile.of("resized")[2..], (300, 300_000), interval, 6.0);
        assert_near(&profile.of("aligned")[..2], (128, 256_000), interval, 6.0);
        assert_near(&profile.of("zeroed")[..2], (400, 800_000), interval, 6.0);
    }
}

#[needs::test(pprof)]
fn a_forked_child_has_a_profile_of_its_own() {
    let (files, pids) = run("forks", case("forks"), "");
    let live = |pid| {
        let profile = Profile::named(files[0].with_file_name(format!("heap.{pid}.0.pb")));
        ["in_parent", "in_child", "after_the_fork"].map(|it| profile.of(it)[3] / MIB)
    };
    assert_eq!(
        pids.split(' ').map(live).collect::<Vec<_>>(),
        [[8, 0, 2], [4, 8, 0]]
    );
    case("forks_among_threads").options("profile=64").succeeds();
}

#[needs::test(pprof)]
fn a_closed_library_is_not_taken_for_the_one_that_follows_it() {
    let builds = [("aa11", 2 * MIB), ("bb22", 3 * MIB)];
    let mut reloads = case("reloads").arg(folder("profile-plugin").join("plugin.so").display());
    for (id, size) in builds {
        let (id, size) = (format!("-Wl,--build-id=0x{id}"), format!("-DSIZE={size}"));
        let plugin = program("profiled_plugin.c").flags(&["-shared", "-fPIC", &id, &size]);
        reloads = reloads.arg(plugin.build().display());
    }
    let file = file_of("reloads", reloads, "");
    for (id, size) in builds {
        let sum = Profile::raw(file.as_ref()).sum(("mapping", "build_id"), id);
        assert_eq!(sum, [1, size, 1, size]);
    }
    // The path now leads to the second build, whose names must not be given to the first.
    assert_eq!(Profile::named(&file).of("entry")[3], 3 * MIB);
    let outcome = guarder(&["--profile", &file]).succeeds();
    assert!(
        outcome
            .stderr
            .contains("plugin.so is missing or is another build"),
        "{outcome}"
    );
}

#[test]
fn a_profile_that_is_full_says_so_and_keeps_its_total() {
    let text = |count: usize| {
        let file = file_of("full", case("many_blocks").arg(count), "profile=2");
        guarder(&["--profile", "--format=text", "--allocated", &file]).succeeds()
    };
    assert!(!text(16).to_string().contains("dropped"));
    let full = text(270_000);
    assert!(full.stderr.contains("ran out of room"), "{full}");
    let total = "Allocated so far: 4.1 MiB in 270000 blocks";
    assert!(full.stdout.starts_with(total), "{full}");
    assert!(full.stdout.contains("#0 [dropped samples]"), "{full}");
}

#[test]
fn a_sample_needs_at_most_4_kib_of_stack() {
    let habits = program("habits.c").flags(&["-Wl,-z,now"]);
    let coroutine = habits.case("a_coroutine_needs_little_stack");
    coroutine.arg(4).options("profile=4K").succeeds();
}

#[test]
fn odd_stacks_and_busy_runtimes_do_no_harm() {
    for case in [
        "coroutine",
        "wrong_tables",
        "generated_code",
        "signal_stack",
        "busy_loader",
        "busy_unwinder",
    ] {
        scenario("odd_stacks.c", case)
            .options("profile=64")
            .succeeds();
    }
}

#[needs::test(pprof, native)]
fn a_busy_process_is_read_without_its_help() {
    let mut server = Command::new(&*LAUNCHER);
    server
        .args(["-o", "profile=1K"])
        .arg(program("profile.c").build());
    server.arg("serves");
    let mut server = server
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    server
        .stdout
        .as_mut()
        .unwrap()
        .read_exact(&mut [0])
        .unwrap();
    for _ in 0..5 {
        let profile = Profile::named(server.id().to_string());
        assert_eq!(profile.of("large_blocks"), [25, 25 * MIB, 25, 25 * MIB]);
    }
    server.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert!(server.wait().unwrap().success());
}

#[needs::test(pprof)]
fn a_program_writes_its_own_profile_or_learns_why_not() {
    let file = folder("profile-own").join("heap.pb");
    let answer = |path: &Path, options| {
        let outcome = case("writes")
            .arg(path.display())
            .options(options)
            .succeeds();
        outcome.stdout.parse::<i32>().unwrap()
    };
    assert_eq!(answer(&file, ""), libc::ENODATA);
    assert_eq!(answer("/dev/full".as_ref(), "profile=on"), libc::ENOSPC);
    assert_eq!(answer(&file, "profile=on"), 0);
    assert_eq!(Profile::named(&file).of("large_blocks")[3], 25 * MIB);

    let nowhere = format!("profile_path='{}/heap'", file.display());
    let outcome = case("odd_name").options(&nowhere).succeeds();
    assert!(
        outcome.stderr.contains("cannot write a heap profile"),
        "{outcome}"
    );
}

#[test]
fn a_name_stays_text_and_files_add_up() {
    let file = file_of("odd", case("odd_name"), "");
    let svg = guarder(&["--profile", "--format=svg", &file])
        .succeeds()
        .stdout;
    let title = "&lt;/text&gt;&lt;script&gt;a,b &amp; 12";
    assert!(svg.contains(title) && !svg.contains("<script>a"), "{svg}");
    let text = guarder(&["--profile", "--format=text", &file, &file]).succeeds();
    assert!(text.stdout.contains("\n4.0 MiB in 2 blocks ("), "{text}");
    assert!(text.stdout.contains("</text><script>a;b & 12"), "{text}");
}

#[test]
fn what_is_no_profile_is_refused_with_the_reason() {
    let file = file_of("cut", case("odd_name"), "");
    let bytes = fs::read(&file).unwrap();
    fs::write(&file, &bytes[..bytes.len() - 1]).unwrap();
    for (words, reason) in [
        (&[][..], "needs a process ID or a file"),
        (&[&*file], "it is damaged"),
        (&["/dev/null"], "not a heap profile"),
        (&["/dev/zero"], "over 256 MiB"),
        (&["4294967295"], "no such process"),
        (&["--format=json", &file], "does not write"),
    ] {
        let outcome = guarder(&[&["--profile"], words].concat()).output();
        let is_refused = outcome.status.code() == Some(125) && outcome.stdout.is_empty();
        assert!(is_refused && outcome.stderr.contains(reason), "{outcome}");
    }
}
