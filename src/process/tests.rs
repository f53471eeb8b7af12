//! What start-up leaves behind. No other test of this binary starts the process's own heap.

use std::thread;
use std::vec::Vec;

use super::{raw, start};
use crate::sys::memory;

/// The kernel refuses to fill a buffer that cannot be written.
fn is_writable(address: *const u8) -> bool {
    // SAFETY: the byte is a test's own, or else the test has failed.
    unsafe { libc::getrandom(address.cast_mut().cast(), 1, 0) == 1 }
}

/// What earlier calls have left below the caller's frame.
#[inline(never)]
fn copy_dead_stack(into: &mut [usize]) {
    let here = &raw const into as usize & !7;
    assert_eq!(memory::read(here - size_of_val(into), into), Ok(into.len()));
}

#[inline(never)]
fn leave_on_the_stack(word: usize) {
    core::hint::black_box([word; 1024]);
}

#[test]
fn start_up_leaves_the_keys_read_only_and_off_the_stack() {
    const WITNESS: usize = 0x5eed_5eed_5eed_5eed;
    let [control, stack] = thread::spawn(|| {
        let mut copies = [(); 2].map(|()| std::vec![0; 64 << 10]);
        leave_on_the_stack(WITNESS);
        copy_dead_stack(&mut copies[0]);
        assert!(start::started().is_none() && !raw::hands_back());
        copy_dead_stack(&mut copies[1]);
        copies
    })
    .join()
    .unwrap();
    let heap = &start::started().unwrap().heap;
    let key: Vec<usize> = heap.spy_on_key().collect();
    assert!(control.contains(&WITNESS));
    assert!(!stack.iter().any(|word| key.contains(word)));

    let root = start::root_pages();
    assert!(root.contains(&raw const heap.options as usize));
    assert!(
        root.pages(heap.page)
            .all(|page| !is_writable(page.start as *const u8))
    );
    assert!(is_writable(heap.arena.allocate(1).unwrap().as_ptr()));
}
