//! Reads one value, however it is spelled. `None` always means "not a valid value".

use super::types::MAX_ENTROPY;
use super::{LogPath, Quarantine, Ratio, Sites, USUAL_PROFILE};

/// The letters that tell words apart: case, `-` and `_` do not.
pub(super) fn letters(word: &[u8]) -> impl Iterator<Item = u8> {
    let significant = word.iter().filter(|byte| !matches!(byte, b'-' | b'_'));
    significant.map(u8::to_ascii_lowercase)
}

pub(super) fn is(text: &[u8], word: &str) -> bool {
    letters(text).eq(letters(word.as_bytes()))
}

/// Splits `text` before the first byte that `ends` accepts.
pub(super) fn split_before(text: &[u8], ends: impl Fn(&u8) -> bool) -> (&[u8], &[u8]) {
    text.split_at(text.iter().position(ends).unwrap_or(text.len()))
}

pub(super) fn choice<T: Copy>(text: &[u8], choices: &[(&str, T)]) -> Option<T> {
    let (_, chosen) = choices.iter().find(|(word, _)| is(text, word))?;
    Some(*chosen)
}

pub(super) fn switch_or_auto(text: &[u8]) -> Option<Option<bool>> {
    switch(text).map(Some).or(is(text, "auto").then_some(None))
}

pub(super) fn switch(text: &[u8]) -> Option<bool> {
    let among = |words: &str| {
        let mut words = words.as_bytes().split(|byte| *byte == b' ');
        words.any(|word| text.eq_ignore_ascii_case(word))
    };
    if among("on true yes enabled 1") {
        Some(true)
    } else {
        among("off false no disabled none 0").then_some(false)
    }
}

/// Reads a leading decimal such as `12.5`: its numerator, its denominator, and what follows.
fn decimal(text: &[u8]) -> Option<(u64, u64, &[u8])> {
    let not_digit = |byte: &u8| !byte.is_ascii_digit();
    let (whole, rest) = split_before(text, not_digit);
    let (fraction, rest) = match rest {
        [b'.', rest @ ..] => split_before(rest, not_digit),
        _ => (&[][..], rest),
    };
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    let mut digits = whole.iter().chain(fraction);
    let numerator = digits.try_fold(0_u64, |number, digit| {
        number.checked_mul(10)?.checked_add(u64::from(digit - b'0'))
    })?;
    let denominator = 10_u64.checked_pow(fraction.len().try_into().ok()?)?;
    Some((numerator, denominator, rest.trim_ascii_start()))
}

/// The bytes in a unit such as `K`, `KB` or `KiB`, all of them binary.
pub(super) fn unit(text: &[u8]) -> Option<u64> {
    let Some((prefix, rest)) = text.split_first() else {
        return Some(1);
    };
    let shift = match prefix.to_ascii_lowercase() {
        b'b' if rest.is_empty() => 0,
        b'k' => 10,
        b'm' => 20,
        b'g' => 30,
        _ => return None,
    };
    (is(rest, "") || is(rest, "b") || is(rest, "ib")).then_some(1 << shift)
}

/// A whole number that fits `T`, perhaps with a unit: `2048`, `2K`, `1.5 MiB`.
fn number<T: TryFrom<u64>>(text: &[u8]) -> Option<T> {
    let (numerator, denominator, rest) = decimal(text)?;
    // Much of the world writes 5000 as "5.000", so a point needs a unit.
    if denominator > 1 && rest.is_empty() {
        return None;
    }
    let scaled = numerator.checked_mul(unit(rest)?)?;
    let whole = scaled.is_multiple_of(denominator);
    whole.then(|| T::try_from(scaled / denominator).ok())?
}

pub(super) fn entropy(text: &[u8]) -> Option<u8> {
    number(text).filter(|bits| *bits <= MAX_ENTROPY)
}

pub(super) fn alignment(text: &[u8]) -> Option<u8> {
    number(text).filter(|bytes| matches!(bytes, 1 | 2 | 4 | 8 | 16))
}

pub(super) fn size(text: &[u8]) -> Option<usize> {
    choice(text, &[("unlimited", usize::MAX)]).or_else(|| number(text))
}

/// One time in so many, where `on` is every time and `off` is zero.
pub(super) fn interval(text: &[u8]) -> Option<u32> {
    switch(text).map(u32::from).or_else(|| number(text))
}

/// `10%`, `0.1`, `1/10` or `off`.
pub(super) fn ratio(text: &[u8]) -> Option<Ratio> {
    if switch(text) == Some(false) {
        return Some(Ratio::ZERO);
    }
    let (numerator, denominator, rest) = decimal(text)?;
    let divisor = match rest {
        [] => 1,
        [b'%'] => 100,
        [b'/', divisor @ ..] => number(divisor.trim_ascii_start())?,
        _ => return None,
    };
    Ratio::checked(numerator, denominator.checked_mul(divisor)?)
}

pub(super) fn quarantine(text: &[u8]) -> Option<Quarantine> {
    let wait = match switch(text) {
        Some(false) => Quarantine::Off,
        Some(true) => Quarantine::Auto,
        None if is(text, "auto") => Quarantine::Auto,
        None => Quarantine::Frees(number(text)?),
    };
    wait.is_valid().then_some(wait)
}

pub(super) fn sites(text: &[u8]) -> Option<Sites> {
    let sites = match switch(text) {
        Some(false) => Sites::Off,
        Some(true) => Sites::USUAL,
        None if is(text, "exact") => Sites::Exact,
        None => Sites::Buckets(number(text)?),
    };
    sites.is_valid().then_some(sites)
}

pub(super) fn log_path(text: &[u8]) -> Option<LogPath> {
    let words = [("stderr", LogPath::STDERR), ("syslog", LogPath::SYSLOG)];
    choice(text, &words).or_else(|| LogPath::new(text))
}

pub(super) fn file(text: &[u8]) -> Option<LogPath> {
    choice(text, &[("none", LogPath::NONE)]).or_else(|| LogPath::new(text))
}

pub(super) fn profile(text: &[u8]) -> Option<u32> {
    interval(text).map(|bytes| if bytes == 1 { USUAL_PROFILE } else { bytes })
}
