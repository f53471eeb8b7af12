//! Makes plain Rust and C++ names readable. The rest are printed as they are, for `c++filt`.

use core::fmt::{self, Write};

/// A symbol's name. Displays as `path::to::function`, without parameters or hash.
#[derive(Clone, Copy)]
pub(super) struct Name<'a>(pub &'a str);

impl<'a> Name<'a> {
    /// Whether it is a function of the Rust crate `name`, or a method of one of its types.
    pub fn is_in_crate(self, name: &str) -> bool {
        let root = match self.0.strip_prefix("_R") {
            // Tags, and then the crate.
            Some(rust) => rust
                .split_once('C')
                .map(|(_, rest)| Path::new(rest, 1).of_rust_v0()),
            None => self.0.strip_prefix("_ZN").map(|rest| Path::new(rest, 1)),
        };
        let root = root.and_then(|mut root| root.next()).unwrap_or_default();
        root.strip_prefix("_$LT$").unwrap_or(root).split('.').next() == Some(name)
    }

    /// The identifiers that make up its path, if nothing else does.
    fn path(self) -> Option<Path<'a>> {
        if let Some(rust) = self.0.strip_prefix("_R") {
            // One two-letter tag for each level of nesting, then the crate.
            let (mut rest, mut count) = (rust.trim_start_matches('I'), 1);
            while let Some(inner) = rest.strip_prefix('N') {
                (rest, count) = (inner.get(1..)?, count + 1);
            }
            let path = Path::new(rest.strip_prefix('C')?, count).of_rust_v0();
            return (path.count() == count).then_some(path);
        }
        let itanium = self.0.strip_prefix("_Z")?;
        let Some(nested) = itanium.strip_prefix('N') else {
            let path = Path::new(itanium, 1);
            return (path.count() == 1).then_some(path);
        };
        let path = Path::new(nested.trim_start_matches('K'), usize::MAX);
        let mut end = path;
        while end.next().is_some() {}
        end.rest.starts_with('E').then_some(path)
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Some(path) = self.path() else {
            return out.write_str(self.0);
        };
        let is_hash = |part: &str| {
            let digits = part.strip_prefix('h').filter(|digits| digits.len() == 16);
            digits.is_some_and(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
        };
        for (index, part) in path.filter(|part| !is_hash(part)).enumerate() {
            out.write_str(if index == 0 { "" } else { "::" })?;
            match part {
                "" => out.write_str("{{closure}}")?,
                "_GLOBAL__N_1" => out.write_str("(anonymous namespace)")?,
                _ => unescape(part, out)?,
            }
        }
        Ok(())
    }
}

/// Up to `left` identifiers, each after its length.
#[derive(Clone, Copy)]
struct Path<'a> {
    rest: &'a str,
    left: usize,
    is_rust_v0: bool,
}

impl<'a> Path<'a> {
    fn new(rest: &'a str, left: usize) -> Self {
        Self {
            rest,
            left,
            is_rust_v0: false,
        }
    }

    fn of_rust_v0(self) -> Self {
        let is_rust_v0 = true;
        Self { is_rust_v0, ..self }
    }
}

impl<'a> Iterator for Path<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        self.left = self.left.checked_sub(1)?;
        let mut text = self.rest;
        if self.is_rust_v0 && text.starts_with('s') {
            (_, text) = text.split_once('_')?;
        }
        // C++ marks a static function so.
        text = text.strip_prefix('L').unwrap_or(text);
        let digits = match text.starts_with('0') {
            true => 1,
            false => text.bytes().take_while(u8::is_ascii_digit).count(),
        };
        let (length, mut text) = text.split_at_checked(digits)?;
        if self.is_rust_v0 {
            text = text.strip_prefix('_').unwrap_or(text);
        }
        let identifier;
        (identifier, self.rest) = text.split_at_checked(length.parse().ok()?)?;
        Some(identifier)
    }
}

/// Undoes the escapes of Rust's legacy scheme, such as `$LT$` and `$u20$`.
fn unescape(identifier: &str, out: &mut fmt::Formatter) -> fmt::Result {
    let padding = usize::from(identifier.starts_with("_$"));
    for (index, piece) in identifier
        .get(padding..)
        .unwrap_or_default()
        .split('$')
        .enumerate()
    {
        if index % 2 == 0 {
            for character in piece.chars() {
                out.write_char(if character == '.' { ':' } else { character })?;
            }
            continue;
        }
        let code = |hex| u8::from_str_radix(hex, 16).ok();
        out.write_char(match piece {
            "LT" => '<',
            "GT" => '>',
            "LP" => '(',
            "RP" => ')',
            "RF" => '&',
            "BP" => '*',
            "C" => ',',
            _ => piece
                .strip_prefix('u')
                .and_then(code)
                .unwrap_or(b'?')
                .into(),
        })?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::string::ToString;

    use super::*;

    #[test]
    fn plain_names_become_readable() {
        for (mangled, readable) in [
            ("_Z5parsePK6Config", "parse"),
            ("_Z3maxIiET_S0_", "max"),
            ("_ZL5parse6Config.cold", "parse"),
            ("_ZNK4shop4Cart5totalEv", "shop::Cart::total"),
            ("_ZN12_GLOBAL__N_14sendEi", "(anonymous namespace)::send"),
            ("_ZN4shop3pay17h0123456789abcdefE.llvm.7", "shop::pay"),
            (
                "_ZN35_$LT$a..B$u20$as$u20$core..Drop$GT$4drop17h0123456789abcdefE",
                "<a::B as core::Drop>::drop",
            ),
            ("_RNvNtCs1a2B_4shop4cart4__pay", "shop::cart::_pay"),
            ("_RNCNvCs1a2B_4shop4mains_0B3_", "shop::main::{{closure}}"),
        ] {
            assert_eq!(Name(mangled).to_string(), readable);
        }
    }

    #[test]
    fn other_names_stay_whole() {
        for name in [
            "main",
            "_ZN3BoxIiE3getEv",
            "_ZN4CartD2Ev",
            "_ZdlPvm",
            "_Z99a",
        ] {
            assert_eq!(Name(name).to_string(), name);
        }
    }

    #[test]
    fn knows_its_own_functions_from_those_that_mention_it() {
        assert!(Name("_ZN7guarder4heap4free17h0123456789abcdefE").is_in_crate("guarder"));
        assert!(Name("_RNvMNtCs1a_7guarder4heapNtB2_4Heap4free").is_in_crate("guarder"));
        assert!(!Name("_RINvCs9z_4shop3runNtCs1a_7guarder7GuarderE").is_in_crate("guarder"));
        assert!(!Name("_ZN11guarder_app4mainE").is_in_crate("guarder"));
    }

    proptest::proptest! {
        #[test]
        fn no_name_panics_or_grows_without_bound(name in "_(Z|ZN|RNvC)[0-4a-cELNs_$.é]{0,24}") {
            proptest::prop_assert!(Name(&name).to_string().len() <= 13 * name.len());
        }
    }
}
