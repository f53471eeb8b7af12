//! Calls every method of `Guarder`, and prints which allocator served it.

use std::hint::black_box;

use guarder::{Guarder, Options};

#[global_allocator]
static ALLOCATOR: Guarder = Guarder::with_options(Options::strict().entropy(8));

#[derive(Clone, Copy)]
#[repr(align(256))]
struct Aligned(u8);

fn main() {
    ALLOCATOR.set_fault_hook(Some(|report| eprintln!("{report}{}", report.detected)));
    let mut grown = ALLOCATOR.in_partition(1, || vec![Aligned(7)]);
    grown.resize(100, Aligned(1));
    assert_eq!((black_box(grown.as_ptr()).addr() % 256, grown[0].0), (0, 7));
    let zeroed = black_box(vec![0_u8; 100]);
    assert_eq!(zeroed, [0; 100]);
    ALLOCATOR.trim();
    assert_eq!(ALLOCATOR.check_heap(), 0);

    let active = ALLOCATOR.is_active();
    assert_eq!(ALLOCATOR.object_size(&zeroed[30]), active.then_some(70));
    assert_eq!(ALLOCATOR.stats().live_blocks > 0, active);
    println!("{}", if active { "guarder" } else { "system" });
}
