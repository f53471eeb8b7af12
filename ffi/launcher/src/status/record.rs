//! The library's status record, as `src/diagnose/status.rs` lays it out. The process can write
//! anything there, so no part of it is believed to be well formed.

use super::Setting;
use super::process::Unreadable;
use crate::settings::{Options, Settings};

pub const MAGIC: &[u8] = b"\xf0guarder status\x9d";
pub const ALIGNMENT: usize = 64;
pub const SIZE: usize = 2048;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Service {
    NotStarted,
    Malloc,
    Callers,
    HandedBack,
}

pub struct Record {
    pub is_in_executable: bool,
    pub service: Service,
    pub live_bytes: Option<u64>,
    pub lost_reports: u64,
    pub release: String,
    pub faults: Vec<(String, u64)>,
    /// The address of the heap profile.
    pub profile: Option<u64>,
    /// Those that are not the default.
    settings: Vec<Setting>,
}

impl Record {
    pub fn parse(bytes: &[u8; SIZE], is_in_executable: bool) -> Result<Self, Unreadable> {
        let version = number(&bytes[16..20]);
        if version != 1 {
            return Err(Unreadable::Version(version));
        }
        let service = match number(&bytes[20..24]) {
            0 => Service::NotStarted,
            1 => Service::Malloc,
            2 => Service::Callers,
            3 => Service::HandedBack,
            _ => return Err(Unreadable::Damaged),
        };
        let tallies = bytes[64..576].chunks(32);
        let faults = tallies.map(|tally| (text(&tally[8..]), number(&tally[..8])));
        // Until the library has started, it may be half way through writing them.
        let settings = bytes[576..2040].split(|&byte| byte == 0);
        let settings = settings.take_while(|it| !it.is_empty() && service != Service::NotStarted);
        Ok(Self {
            is_in_executable,
            service,
            live_bytes: Some(number(&bytes[24..32])).filter(|&bytes| bytes != u64::MAX),
            lost_reports: number(&bytes[32..40]),
            release: text(&bytes[40..64]),
            faults: faults.filter(|&(_, count)| count > 0).collect(),
            profile: Some(number(&bytes[2040..])).filter(|&address| address != 0),
            settings: settings
                .map(setting)
                .collect::<Option<_>>()
                .ok_or(Unreadable::Damaged)?,
        })
    }

    /// All options, or only those that were set if the library may have other defaults than ours.
    pub fn options(&self) -> Vec<Setting> {
        if self.release != env!("CARGO_PKG_VERSION") {
            return self.settings.clone();
        }
        let mut options = Setting::all(&Settings::new(&Options::new()));
        for setting in &self.settings {
            match options.iter_mut().find(|it| it.name == setting.name) {
                Some(place) => place.clone_from(setting),
                None => options.push(setting.clone()),
            }
        }
        options
    }
}

fn setting(bytes: &[u8]) -> Option<Setting> {
    let text = text(bytes);
    let (origin, setting) = text.split_once(' ')?;
    let (name, value) = setting.split_once('=')?;
    Some(Setting {
        name: name.into(),
        value: value.into(),
        origin: origin.into(),
    })
}

pub fn number(little_endian: &[u8]) -> u64 {
    (little_endian.iter().rev()).fold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn text(padded: &[u8]) -> String {
    let text = padded.split(|&byte| byte == 0).next();
    String::from_utf8_lossy(text.unwrap_or_default()).into()
}
