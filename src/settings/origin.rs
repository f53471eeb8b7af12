//! Options, together with where each came from.

use core::fmt;

use super::parse::{self, Setting};
use super::shown::Shown;
use super::table::TABLE;
use super::{Allocator, Copies, Leaks, OnError, Options, Tagging};

/// The last place that named an option, or that changed it by naming a preset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Default,
    Code,
    File,
    Environment,
    /// It is off, whatever was asked, because this process cannot have it.
    Unavailable,
}

impl Origin {
    pub fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::Code => "code",
            Self::File => "file",
            Self::Environment => "environment",
            Self::Unavailable => "unavailable",
        }
    }
}

/// The options that the way guarder is linked may rule out.
pub(crate) struct Abilities {
    pub check_copies: bool,
    pub redirect_libc: bool,
    pub leaks: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub options: Options,
    /// In the order of the table.
    origins: [Origin; TABLE.len()],
}

impl Settings {
    pub fn new(in_code: &Options) -> Self {
        let mut settings = Self {
            options: *in_code,
            origins: [Origin::Default; _],
        };
        settings.note_changes(&Options::new(), Origin::Code);
        settings
    }

    /// Adds the value of `GUARDER_OPTIONS`, unless it has a mistake.
    pub fn add_variable<'a>(
        &mut self,
        text: &'a [u8],
    ) -> Result<(), impl fmt::Display + fmt::Debug + use<'a>> {
        parse::check(text)
            .map(|_| self.apply(|| parse::settings(text).flatten(), Origin::Environment))
    }

    /// Turns off what cannot be in force.
    pub fn keep_to(&mut self, abilities: &Abilities) {
        let (before, is_serving) = (self.options, self.options.allocator != Allocator::System);
        if !(is_serving && abilities.check_copies) {
            self.options.check_copies = Copies::Off;
        }
        if !(is_serving && abilities.leaks) {
            self.options.leaks = Leaks::Off;
        }
        self.options.redirect_libc &= is_serving && abilities.redirect_libc;
        self.note_changes(&before, Origin::Unavailable);
    }

    /// Turns `report_segv=auto` on where something shows that reports are wanted. A handler must not
    /// outlive its code, so a library that can be unloaded takes only sampling and tags for one.
    pub fn settle_handler(&mut self, is_launched: bool, is_permanent: bool) {
        let origin = |name| self.each().find(|it| it.0 == name).map(|it| it.2);
        let cause = match self.options.report_segv {
            Some(_) => None,
            None if self.options.sample != 0 => origin("sample"),
            None if self.options.tagging != Tagging::Off => origin("tagging"),
            None if self.is_default() && !is_launched || !is_permanent => None,
            None if self.options.on_error == OnError::Log => origin("on_error"),
            None => (["log_path", "log_format"].into_iter().filter_map(origin))
                .find(|&it| it != Origin::Default)
                .or(is_launched.then_some(Origin::Environment)),
        };
        if let Some(cause) = cause {
            let before = self.options;
            self.options.report_segv = Some(true);
            self.note_changes(&before, cause);
        }
    }

    pub fn is_default(&self) -> bool {
        self.origins.iter().all(|&it| it == Origin::Default)
    }

    /// Each option's name, value and origin.
    pub fn each(&self) -> impl Iterator<Item = (&'static str, Shown<'_>, Origin)> {
        let entries = TABLE.iter().zip(self.origins);
        entries.map(|(entry, origin)| (entry.name, (entry.get)(&self.options), origin))
    }

    /// Applies checked settings, presets first so that none undoes a setting beside it.
    pub(super) fn apply<'a, I>(&mut self, settings: impl Fn() -> I, origin: Origin)
    where
        I: Iterator<Item = Setting<'a>>,
    {
        let before = self.options;
        for presets in [true, false] {
            for Setting { entry, value } in settings() {
                if (entry.name == "preset") == presets {
                    (entry.set)(&mut self.options, value);
                    let places = TABLE.iter().zip(&mut self.origins);
                    (places.filter(|(it, _)| it.name == entry.name))
                        .for_each(|(_, it)| *it = origin);
                }
            }
        }
        self.note_changes(&before, origin);
    }

    fn note_changes(&mut self, before: &Options, origin: Origin) {
        if self.options == *before {
            return;
        }
        for (entry, place) in TABLE.iter().zip(&mut self.origins) {
            if (entry.get)(&self.options) != (entry.get)(before) {
                *place = origin;
            }
        }
    }
}
