//! The manual's recipe for `unsafe` code, on a parser with a bug. `fuzz/check-recipe` runs it.

#![no_main]

#[global_allocator]
static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    // After a trapped access, libFuzzer saves its input only if the program aborts.
    ALLOCATOR.set_fault_hook(Some(|_| std::process::abort()));
    std::hint::black_box(parse(&data.to_vec()));
    ALLOCATOR.check_heap();
});

/// Reads one byte too far if the input is only `()`.
fn parse(input: &[u8]) -> Option<u8> {
    // SAFETY: none; this is the bug.
    (input.starts_with(b"()")).then(|| unsafe { input.as_ptr().add(2).read() })
}
