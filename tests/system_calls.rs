//! Every system call in the source, against the set that systemd allows an ordinary service.

mod support;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

fn calls_in(path: &Path) -> BTreeSet<String> {
    if let Ok(entries) = fs::read_dir(path) {
        return (entries.flat_map(|entry| calls_in(&entry.unwrap().path()))).collect();
    }
    let source = fs::read_to_string(path).unwrap();
    let is_in_name = |letter: &char| letter.is_alphanumeric() || *letter == '_';
    let names = source.split("libc::SYS_").skip(1);
    (names.map(|rest| rest.chars().take_while(is_in_name).collect())).collect()
}

fn calls_of(set: &str) -> BTreeSet<String> {
    let mut systemd = Command::new("systemd-analyze");
    let listing = systemd.args(["syscall-filter", set]).output().unwrap();
    let listing = String::from_utf8(listing.stdout).unwrap();
    let lines = listing.lines().skip(1).map(str::trim);
    let members = lines.filter(|line| !line.starts_with('#'));
    let expand = |member: &str| match member.starts_with('@') {
        true => calls_of(member),
        false => [member.to_owned()].into(),
    };
    members.flat_map(expand).collect()
}

/// `metadata=pkey` cannot do without its calls, so its users allow `@pkey` too.
#[needs::test(systemd-analyze)]
fn only_protection_keys_need_more_than_system_service() {
    let sources = ["src", "ffi/src"].map(|folder| calls_in(&support::root().join(folder)));
    let made = &sources[0] | &sources[1];
    assert_eq!(&made - &calls_of("@system-service"), calls_of("@pkey"));
}
