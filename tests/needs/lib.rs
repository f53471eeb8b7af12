//! `#[needs::test(keys, gdb)]` is a `#[test]` that is ignored on a machine that lacks one of those.
//!
//! Rust's harness cannot skip a test once it runs, so the machine is asked as the test is compiled.
//! If it has gained something since, `cargo test -- --include-ignored` runs the test anyway.

use std::process::Command;

use proc_macro::TokenStream;

/// Each need, what the harness says when it is missing, and a command that succeeds where it is met.
/// Any other word names a program.
const NEEDS: &[(&str, &str, &str)] = &[
    (
        "unfiltered",
        "no seccomp filter",
        "grep -q '^Seccomp:.0' /proc/self/status",
    ),
    (
        "page_scans",
        "Linux 6.7",
        "printf '6.7\\n%s' $(uname -r) | sort -VC",
    ),
    ("native", "no emulator", "[ -z \"$GUARDER_TEST_QEMU\" ]"),
    ("keys", "protection keys", "grep -qw ospke /proc/cpuinfo"),
    (
        "tags",
        "memory tags",
        "{ echo $GUARDER_TEST_QEMU; cat /proc/cpuinfo; } | grep -qwE -e '-cpu max|mte'",
    ),
    (
        "no_tags",
        "a processor without memory tags",
        "! { echo $GUARDER_TEST_QEMU; cat /proc/cpuinfo; } | grep -qwE -e '-cpu max|mte'",
    ),
    ("root", "root", "[ $(id -u) = 0 ]"),
    ("namespaces", "root and namespaces", "unshare -mpf true"),
    (
        "mounts",
        "a mount namespace",
        "unshare -m true || unshare -rm true",
    ),
    (
        "locking",
        "1 GiB of lockable memory",
        "ulimit -l 1048576 || [ $((0x$(sed -n 's/^CapEff:.//p' /proc/self/status) >> 14 & 1)) = 1 ]",
    ),
    (
        "overcommit",
        "a kernel that overcommits",
        "grep -qv 2 /proc/sys/vm/overcommit_memory",
    ),
    (
        "pprof",
        "protoc and pprof's profile.proto",
        "protoc -o/dev/null -I/usr/share/gocode/src/github.com/google/pprof/proto profile.proto",
    ),
    (
        "i386",
        "a kernel that runs 32-bit programs",
        "f=$(mktemp) && echo 'void _start() { asm(\"int $0x80\" :: \"a\"(1), \"b\"(0)); }' |
        cc -m32 -nostdlib -static -xc - -o $f && $f; status=$?; rm $f; exit $status",
    ),
];

/// Why a test with this need cannot run here.
fn lack(need: &str) -> Option<&str> {
    let is_installed = format!("command -v {need}");
    let known = NEEDS.iter().copied().find(|&(name, ..)| name == need);
    let (what, trial) = known.map_or((need, &*is_installed), |(_, what, trial)| (what, trial));
    let outcome = Command::new("sh").args(["-c", trial]).output();
    (!outcome.is_ok_and(|outcome| outcome.status.success())).then_some(what)
}

/// Makes a test, which is ignored unless the machine meets every need.
#[proc_macro_attribute]
pub fn test(needs: TokenStream, function: TokenStream) -> TokenStream {
    let needs = needs.to_string().replace(char::is_whitespace, "");
    let mut needs = needs.split(',').filter(|need| !need.is_empty());
    let ignore = needs.find_map(lack);
    let ignore = ignore.map_or(String::new(), |it| format!("#[ignore = \"needs {it}\"]"));
    // Naming the variable makes Cargo compile the test again when it changes.
    let head =
        format!("const _: Option<&str> = option_env!(\"GUARDER_TEST_QEMU\"); #[test] {ignore}");
    let head: TokenStream = head.parse().unwrap();
    head.into_iter().chain(function).collect()
}
