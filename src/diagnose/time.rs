//! The time of a report.

use core::fmt;
use core::time::Duration;

use crate::sys::task;

/// Displays in UTC, as `2025-03-01T14:05:09.042Z`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Time(pub Duration);

impl Time {
    pub fn now() -> Self {
        Self(task::now())
    }

    /// The year, the month and the day.
    fn date(self) -> (u64, u64, u64) {
        let leap_days = |year: u64| {
            let rule = if year.is_multiple_of(100) { 400 } else { 4 };
            u64::from(year.is_multiple_of(rule))
        };
        let (mut year, mut month, mut days) = (1970, 1, self.0.as_secs() / 86_400);
        loop {
            let length = match month {
                2 => 28 + leap_days(year),
                4 | 6 | 9 | 11 => 30,
                _ => 31,
            };
            if days < length {
                return (year, month, days + 1);
            }
            (year, month, days) = (year + month / 12, month % 12 + 1, days - length);
        }
    }
}

impl fmt::Display for Time {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (year, month, day) = self.date();
        let (seconds, millis) = (self.0.as_secs(), self.0.subsec_millis());
        let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        write!(out, "{year}-{month:02}-{day:02}T")?;
        write!(out, "{hour:02}:{minute:02}:{second:02}.{millis:03}Z")
    }
}

#[cfg(test)]
mod tests {
    use std::string::ToString;

    use super::*;

    #[test]
    fn agrees_with_the_calendar() {
        for (millis, text) in [
            (0, "1970-01-01T00:00:00.000Z"),
            (951_868_799_999, "2000-02-29T23:59:59.999Z"),
            (1_735_689_599_042, "2024-12-31T23:59:59.042Z"),
            (4_107_542_400_000, "2100-03-01T00:00:00.000Z"),
        ] {
            assert_eq!(Time(Duration::from_millis(millis)).to_string(), text);
        }
    }
}
