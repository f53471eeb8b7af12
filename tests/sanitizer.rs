//! A Rust program that is built with AddressSanitizer, as `cargo fuzz` builds one, keeps its checks.

#![cfg(not(feature = "malloc"))]
#![allow(unsafe_code)]

#[global_allocator]
static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();

/// Stable Rust cannot link the sanitizer, so this stands in for its runtime.
#[unsafe(no_mangle)]
extern "C" fn __asan_init() {}

#[test]
fn its_blocks_come_from_the_sanitizers_malloc() {
    std::hint::black_box(__asan_init as extern "C" fn());
    let block = std::hint::black_box(vec![0_u8; 100]);
    assert!(!ALLOCATOR.is_active() && ALLOCATOR.object_size(&block[0]).is_none());
    // SAFETY: the block is `malloc`'s, as it was just found not to be guarder's.
    assert!(unsafe { libc::malloc_usable_size(block.as_ptr().cast_mut().cast()) } >= 100);
}
