//! Makes Rust names and plain C++ names readable. The rest are printed as they are, for `c++filt`.

use core::fmt::{self, Write};

/// A symbol's name. Displays as `path::to::function`, without parameters or hash.
#[derive(Clone, Copy)]
pub(super) struct Name<'a>(pub &'a str);

impl<'a> Name<'a> {
    /// Whether it is a function of the Rust crate `name`, or a method of one of its types.
    pub fn is_in_crate(self, name: &str) -> bool {
        let mut start = Start([0; _], 0);
        let _ = write!(start, "{self}");
        let path = &start.0[start.0.iter().take_while(|&&byte| byte == b'<').count()..];
        path.strip_prefix(name.as_bytes())
            .is_some_and(|rest| rest.starts_with(b"::"))
    }

    /// The identifiers that make up a C++ name, if nothing else does.
    fn cpp_path(self) -> Option<impl Iterator<Item = &'a str>> {
        let encoding = self.0.strip_prefix("_Z")?;
        let (first, most) = match encoding.strip_prefix('N') {
            Some(nested) => (nested.trim_start_matches('K'), usize::MAX),
            None => (encoding, 1),
        };
        let parts =
            core::iter::successors(identifier(first), |(_, rest)| identifier(rest)).take(most);
        let (_, rest) = parts.clone().last()?;
        (most == 1 || rest.starts_with('E')).then(|| parts.map(|(part, _)| part))
    }
}

/// Splits off an identifier, which follows its length.
fn identifier(text: &str) -> Option<(&str, &str)> {
    // This marks a static function.
    let text = text.strip_prefix('L').unwrap_or(text);
    let (length, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    rest.split_at_checked(length.parse().ok()?)
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if let Ok(rust) = rustc_demangle::try_demangle(self.0) {
            return write!(out, "{rust:#}");
        }
        let Some(path) = self.cpp_path() else {
            return out.write_str(self.0);
        };
        for (index, part) in path.enumerate() {
            out.write_str(if index == 0 { "" } else { "::" })?;
            out.write_str(if part == "_GLOBAL__N_1" {
                "(anonymous namespace)"
            } else {
                part
            })?;
        }
        Ok(())
    }
}

/// Keeps the start of what is written to it.
struct Start([u8; 32], usize);

impl Write for Start {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            *self.0.get_mut(self.1).ok_or(fmt::Error)? = byte;
            self.1 += 1;
        }
        Ok(())
    }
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
            ("_RNCNvCs1a2B_4shop4mains_0B3_", "shop::main::{closure#1}"),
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
