//! Options, together with where each came from.

use core::fmt;

use super::Options;
use super::parse::{self, Setting};
use super::shown::Shown;
use super::table::TABLE;

/// The last place that named an option, or that changed it by naming a preset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Default,
    Code,
    File,
    Environment,
}

impl Origin {
    pub fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::Code => "code",
            Self::File => "file",
            Self::Environment => "environment",
        }
    }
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
