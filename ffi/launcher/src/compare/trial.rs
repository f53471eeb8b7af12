//! One run of the user's command.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Instant;

use crate::output::printable;
use crate::status::Status;
use crate::sys::{self, Variable};

pub struct Trial<'a> {
    pub command: &'a [OsString],
    pub variables: Vec<Variable>,
}

pub struct Measure {
    pub seconds: f64,
    pub peak_bytes: f64,
}

/// A temporary file that takes one run's reports and its stderr.
pub struct Log {
    pub path: PathBuf,
}

impl Trial<'_> {
    pub fn measure(&self, log: &Log) -> Result<Measure, String> {
        let mut command = self.prepare(log)?;
        let start = Instant::now();
        let ended = command.spawn().and_then(|child| sys::wait(child.id()));
        let seconds = start.elapsed().as_secs_f64();
        let (status, peak_bytes) = ended.map_err(|error| self.cannot_run(error))?;
        judge(status, log)?;
        let peak_bytes = peak_bytes as f64;
        Ok(Measure {
            seconds,
            peak_bytes,
        })
    }

    /// Holds the process as it exits, since a short one would be gone before it could be asked.
    pub fn check_protection(&self, log: &Log) -> Result<(), String> {
        let mut verdict =
            Err("cannot tell whether the command is protected: it may not be traced here".into());
        let ended = sys::run_and_look_at_exit(self.prepare(log)?, |pid| {
            verdict = match Status::of(pid) {
                Ok(status) if status.protected => Ok(()),
                Ok(status) => Err(format!("the command is not protected: {}", status.detail)),
                Err(error) => Err(format!(
                    "cannot tell whether the command is protected: {error}"
                )),
            }
        });
        judge(ended.map_err(|error| self.cannot_run(error))?, log)?;
        verdict
    }

    fn prepare(&self, log: &Log) -> Result<Command, String> {
        let stderr = log
            .restart()
            .map_err(|error| format!("cannot write {}: {error}", log.path.display()))?;
        let mut command = Command::new(&self.command[0]);
        command
            .args(&self.command[1..])
            .envs(self.variables.clone());
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(stderr);
        Ok(command)
    }

    fn cannot_run(&self, error: io::Error) -> String {
        printable(format_args!(
            "cannot run {}: {error}",
            self.command[0].display()
        ))
    }
}

fn judge(status: ExitStatus, log: &Log) -> Result<(), String> {
    if status.success() {
        return Ok(());
    }
    Err(match log.last_words() {
        Some(words) => format!("the command failed with {status}, after printing \"{words}\""),
        None => format!("the command failed with {status}"),
    })
}

impl Log {
    pub fn new() -> io::Result<Self> {
        let folder = std::path::absolute(env::temp_dir())?;
        sys::create_unique(&folder.join("guarder-compare-XXXXXX")).map(|path| Self { path })
    }

    fn restart(&self) -> io::Result<File> {
        let file = File::options().append(true).open(&self.path)?;
        file.set_len(0).map(|()| file)
    }

    /// The last line that the command itself printed.
    fn last_words(&self) -> Option<String> {
        let lines = BufReader::new(File::open(&self.path).ok()?).split(b'\n');
        let is_own = |line: &Vec<u8>| !line.is_empty() && !line.starts_with(b"{\"version\":");
        let line = lines.map_while(Result::ok).filter(is_own).last()?;
        Some(printable(format_args!(
            "{:.200}",
            String::from_utf8_lossy(&line)
        )))
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}
