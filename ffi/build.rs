//! Link settings of `libguarder.so`.

use std::env;

fn link_with(option: &str) {
    println!("cargo::rustc-link-arg-cdylib=-Wl,{option}");
}

fn wrap(names: &[&str]) {
    for name in names {
        link_with(&format!("--wrap={name}"));
    }
}

fn target_has(key: &str, value: &str) -> bool {
    env::var(format!("CARGO_CFG_TARGET_{key}")).is_ok_and(|actual| actual == value)
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The package in `archive/` builds the same source without this.
    println!("cargo::rustc-cfg=shared_library");
    // Blocks outlive a `dlclose`.
    link_with("-z,nodelete");
    // The bounds of the entry points' section are no part of the interface.
    link_with("-z,start-stop-visibility=hidden");
    // Our fork handlers are registered before any other library's.
    link_with("-z,initfirst");
    // One unmarked library turns off a process's shadow stack. Every return of ours, in assembly
    // too, goes back to its own call.
    if target_has("ARCH", "x86_64") {
        link_with("-z,shstk");
    }
    // See `src/calls/unhooked.rs`.
    wrap(&["memcpy", "memmove", "memset", "bcmp", "strlen"]);
    // GNU ld wraps every reference to the trampolines, and would then leave them out.
    link_with("--undefined=memcpy");
    // The `libc` crate leaves this to `std` on musl, and wherever the launcher is built too.
    link_with("-lc");
    if target_has("ENV", "musl") {
        return;
    }
    wrap(&["pthread_key_create", "pthread_key_delete"]);
    wrap(&["pthread_setspecific", "pthread_getcpuclockid"]);
    wrap(&["pthread_getattr_np", "pthread_attr_getstack", "getauxval"]);
}
