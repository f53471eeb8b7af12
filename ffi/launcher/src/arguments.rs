//! The command line. `guarder PROGRAM` takes any word for a program, so other commands are flags.

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

pub const USAGE: &str = "\
Usage: guarder [FLAG]... [--] PROGRAM [ARGUMENT]...
Runs PROGRAM, and the programs it starts, on the guarder hardened allocator.

  --preset NAME     start from the fast, default, strict or debug preset
  -o NAME=VALUE     set an option; `guarder -o help true` lists them
  --stats           print heap statistics at exit
  --checked-copies  stop a copy that reads even one byte too many
  -h, --help        print this text
  -V, --version     print the version

Other commands:
  guarder --status [--format text|json|prometheus] PID... | --all
      say whether processes are protected, with their options and faults
  guarder --profile [--format pprof|text|svg] [--allocated] PID|FILE...
      write a heap profile; on a terminal, show the stacks that hold the most
  guarder --summarize [--format text|json] FILE...
      group JSON reports by bug; a FILE of - is standard input
  guarder --symbolize [FILE]
      give the frames of text or JSON reports their files and lines
  guarder --check-config [--for PROGRAM] [FILE]
      name the mistakes in /etc/guarder.conf, or show a program's options
  guarder --compare [--runs N] [FLAG]... PROGRAM [ARGUMENT]...
      measure PROGRAM's time and memory on glibc and on each preset";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Command {
    #[default]
    Launch,
    Help,
    Version,
    Status,
    Profile,
    Summarize,
    Symbolize,
    CheckConfig,
    Compare,
}

const COMMANDS: &[(&str, Command)] = &[
    ("--status", Command::Status),
    ("--profile", Command::Profile),
    ("--summarize", Command::Summarize),
    ("--symbolize", Command::Symbolize),
    ("--check-config", Command::CheckConfig),
    ("--compare", Command::Compare),
];

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Text,
    Json,
    Prometheus,
    Pprof,
    Svg,
}

#[derive(Default)]
pub struct Request {
    pub command: Command,
    /// What is not a flag: a program and its arguments, files, or process IDs.
    pub operands: Vec<OsString>,
    /// Pieces of `GUARDER_OPTIONS`. The library judges them.
    pub settings: Vec<OsString>,
    pub all: bool,
    pub format: Format,
    /// Whether a profile shows all that was ever allocated, rather than what is live.
    pub allocated: bool,
    pub for_program: Option<OsString>,
    pub runs: Option<usize>,
}

impl Command {
    /// Whether the operands are a program and its arguments, at which our flags end.
    fn runs_a_program(self) -> bool {
        matches!(self, Self::Launch | Self::Compare)
    }

    fn takes(self, flag: &str) -> bool {
        match flag {
            "--format" => matches!(self, Self::Status | Self::Summarize | Self::Profile),
            "--allocated" => self == Self::Profile,
            "--all" => self == Self::Status,
            "--for" => self == Self::CheckConfig,
            "--runs" => self == Self::Compare,
            "--stats" => self == Self::Launch,
            "--preset" | "-o" | "--checked-copies" => self.runs_a_program(),
            _ => COMMANDS.contains(&(flag, self)),
        }
    }
}

pub fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Request, String> {
    let (mut request, mut flags) = (Request::default(), Vec::new());
    while let Some(word) = words.next() {
        if word == "--" {
            break;
        }
        if word == "-" || !word.as_bytes().starts_with(b"-") {
            request.operands.push(word);
            if request.command.runs_a_program() {
                break;
            }
            continue;
        }
        let (flag, attached) = split(&word);
        let value = || {
            let value = attached.map(OsString::from).or_else(|| words.next());
            (value.filter(|it| !it.is_empty())).ok_or_else(|| misuse(&flag, "needs a value"))
        };
        request.add(&flag, attached.is_some(), value)?;
        if matches!(request.command, Command::Help | Command::Version) {
            return Ok(request);
        }
        flags.push(flag);
    }
    request.operands.extend(words);
    if let Some(flag) = flags.iter().find(|flag| !request.command.takes(flag)) {
        return Err(misuse(flag, "does not go with this command"));
    }
    match (request.command == Command::Profile, request.format) {
        (true, Format::Json | Format::Prometheus) | (false, Format::Pprof | Format::Svg) => {
            return Err(misuse(
                "--format",
                "names one that this command does not write",
            ));
        }
        (true, _) if !flags.contains(&"--format".into()) && !io::stdout().is_terminal() => {
            request.format = Format::Pprof;
        }
        _ => {}
    }
    if request.command.runs_a_program() && request.operands.is_empty() {
        return Err(format!("no program to run\n{USAGE}"));
    }
    Ok(request)
}

impl Request {
    fn add(
        &mut self,
        flag: &str,
        has_attached_value: bool,
        value: impl FnOnce() -> Result<OsString, String>,
    ) -> Result<(), String> {
        match flag {
            "-o" => self.settings.push(value()?),
            "--preset" => {
                let setting = [b"preset=", value()?.as_bytes()].concat();
                self.settings.push(OsString::from_vec(setting));
            }
            "--for" => self.for_program = Some(value()?),
            "--runs" => match value()?.to_str().and_then(|it| it.parse().ok()) {
                runs @ Some(1..=10_000) => self.runs = runs,
                _ => return Err(misuse(flag, "needs a number from 1 to 10000")),
            },
            "--format" => {
                self.format = match value()?.as_bytes() {
                    b"text" => Format::Text,
                    b"json" => Format::Json,
                    b"prometheus" => Format::Prometheus,
                    b"pprof" => Format::Pprof,
                    b"svg" => Format::Svg,
                    _ => return Err(misuse(flag, "needs text, json, prometheus, pprof or svg")),
                }
            }
            _ if has_attached_value => return Err(misuse(flag, "is not a flag with a value")),
            "-h" | "--help" => self.command = Command::Help,
            "-V" | "--version" => self.command = Command::Version,
            "--all" => self.all = true,
            "--allocated" => self.allocated = true,
            "--stats" => self.settings.push("stats=on".into()),
            "--checked-copies" => self.settings.push("check_copies=exact".into()),
            _ => match COMMANDS.iter().find(|(name, _)| *name == flag) {
                Some(&(_, command)) => self.command = command,
                None => return Err(misuse(flag, "is not a flag")),
            },
        }
        Ok(())
    }
}

/// Splits `--flag=VALUE`, `-oVALUE` and `-o=VALUE`.
fn split(word: &OsStr) -> (String, Option<&OsStr>) {
    let bytes = word.as_bytes();
    let (flag, value) = match (bytes, bytes.iter().position(|&byte| byte == b'=')) {
        ([b'-', b'o', b'=', value @ ..], _) => (&bytes[..2], Some(value)),
        ([b'-', b'o', _, ..], _) => (&bytes[..2], Some(&bytes[2..])),
        (_, Some(at)) => (&bytes[..at], Some(&bytes[at + 1..])),
        (_, None) => (bytes, None),
    };
    (
        String::from_utf8_lossy(flag).into(),
        value.map(OsStr::from_bytes),
    )
}

fn misuse(flag: &str, what: &str) -> String {
    format!("{flag} {what}; see guarder --help")
}
