//! Everything that is written to the log, in both formats.

use core::fmt::{self, Write};

use super::escape::Quoted;
use super::signature::Signature;
use super::{Fault, Leak, LeakTotal, Report, Stats, Time, json};
use crate::settings::LogFormat;
use crate::sys::sandbox;

#[derive(Clone, Copy)]
pub(crate) enum Entry<'a> {
    Report(&'a Report),
    /// The first line of a text report, which goes ahead of the rest.
    Headline(&'a Fault),
    /// The rest of that report.
    Details(&'a Report),
    /// The number of faults that were left out.
    Withheld(usize),
    Statistics(&'a Stats),
    Leak(&'a Leak),
    Leaked(LeakTotal),
    /// A trouble that the program can go on with.
    Warning(fmt::Arguments<'a>),
    /// Why the program cannot go on.
    Stop(fmt::Arguments<'a>),
}

impl Entry<'_> {
    pub(super) fn write(self, format: LogFormat, out: &mut dyn Write) -> fmt::Result {
        match format {
            LogFormat::Text => self.write_text(out),
            LogFormat::Json => self.write_json(out),
        }
    }

    fn write_text(self, out: &mut dyn Write) -> fmt::Result {
        match self {
            Self::Report(report) => write!(out, "{report}"),
            Self::Headline(fault) => writeln!(out, "guarder: {fault}"),
            Self::Details(report) => report.write_details(out),
            Self::Withheld(count) => writeln!(out, "guarder: {count} more faults were not shown"),
            Self::Statistics(stats) => {
                let process = sandbox::process();
                write!(out, "guarder: statistics of process {process}\n{stats}")
            }
            Self::Leak(leak) => write!(out, "{leak}"),
            Self::Leaked(total) => write!(out, "{total}"),
            Self::Warning(reason) | Self::Stop(reason) => writeln!(out, "guarder: {reason}"),
        }
    }

    fn write_json(self, out: &mut dyn Write) -> fmt::Result {
        match self {
            Self::Headline(_) => Ok(()),
            Self::Report(report) | Self::Details(report) => {
                json::write_line(out, Time(report.time), |out| {
                    json::write_report(out, report)
                })
            }
            Self::Withheld(count) => json::write_line(out, Time::now(), |out| {
                write!(out, r#""not_shown":{count}"#)
            }),
            Self::Statistics(stats) => json::write_line(out, Time::now(), |out| {
                out.write_str(r#""stats":"#)?;
                stats.write_json(out)
            }),
            Self::Leak(leak) => json::write_line(out, Time::now(), |out| leak.write_json(out)),
            Self::Leaked(total) => json::write_line(out, Time::now(), |out| total.write_json(out)),
            Self::Warning(text) => json::write_line(out, Time::now(), |out| {
                write!(out, r#""warning":{}"#, Quoted(text))
            }),
            Self::Stop(reason) => json::write_line(out, Time::now(), |out| {
                let signature = Signature::of_text(format_args!("stop"));
                write!(out, r#""kind":"stop","signature":"{signature}","#)?;
                write!(out, r#""message":{}"#, Quoted(reason))
            }),
        }
    }
}
