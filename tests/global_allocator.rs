//! The defences on `#[global_allocator]`. Each test starts itself again to commit its bug.

#![allow(unsafe_code)]

mod support;

use std::alloc::{Layout, alloc, alloc_zeroed, dealloc, realloc};
use std::hint::black_box;
use std::{env, thread};

use guarder::Guarder;
use support::{SIGABRT, Scenario, command};

#[global_allocator]
static ALLOCATOR: Guarder = Guarder::new();

const PRESETS: [&str; 3] = ["fast", "default", "strict"];
const IN_SLOTS: [(usize, usize); 5] = [(1, 1), (24, 8), (1000, 64), (4096, 16), (100_000, 4096)];
const LARGE: (usize, usize) = (3 << 20, 16);

/// A live block, and 1 if the test is to commit its bug, or else 0.
#[derive(Clone, Copy)]
struct Victim {
    block: *mut u8,
    layout: Layout,
    guilty: usize,
}

impl Victim {
    /// `None` except in a process that a test has started.
    fn of_this_process() -> Option<Self> {
        let text = env::var("VICTIM").ok()?;
        let numbers: Vec<usize> = text.split(' ').map(|word| word.parse().unwrap()).collect();
        let (layout, guilty) = (
            Layout::from_size_align(numbers[0], numbers[1]).unwrap(),
            numbers[2],
        );
        // A thread's first calls may use another shard than its later ones.
        (0..100).for_each(|number| drop(black_box(Box::new(number))));
        // SAFETY: no size is zero.
        let mut blocks = std::iter::repeat_with(|| black_box(unsafe { alloc(layout) }));
        // One that starts a page may have a guard before it, and is not inspected.
        let block =
            blocks.find(|&block| layout.align() > 64 || !(block as usize).is_multiple_of(4096))?;
        Some(Self {
            block,
            layout,
            guilty,
        })
    }

    fn flip(self, offset: isize) {
        if self.guilty == 1 {
            let byte = self.block.wrapping_offset(offset);
            // SAFETY: none; this is the bug.
            unsafe { byte.write_volatile(!byte.read_volatile()) }
        }
    }

    fn claiming(self, size: usize) -> Self {
        let layout = Layout::from_size_align(size, self.layout.align()).unwrap();
        Self { layout, ..self }
    }

    fn free(self) {
        // SAFETY: holds unless the test is guilty.
        unsafe { dealloc(black_box(self.block), self.layout) }
    }

    fn grow(self) {
        // SAFETY: holds unless the test is guilty.
        black_box(unsafe { realloc(black_box(self.block), self.layout, self.layout.size() + 1) });
    }

    fn size(self) -> usize {
        self.layout.size()
    }
}

fn this_test(options: &str, (size, align): (usize, usize), guilty: u8) -> Scenario {
    let name = thread::current().name().unwrap().to_owned();
    let test = command(env::current_exe().unwrap())
        .without_preload()
        .arg("--exact")
        .arg(name);
    test.options(options)
        .env("VICTIM", format!("{size} {align} {guilty}"))
}

fn expect_in(presets: &[&str], layouts: &[(usize, usize)], kind: &str, bug: fn(Victim)) {
    if let Some(victim) = Victim::of_this_process() {
        return bug(victim);
    }
    for preset in presets {
        // So that the call under test is the first to see the damage.
        let options = format!("{preset},neighbour_interval=off,patrol_interval=off");
        for &layout in layouts {
            let control = this_test(&options, layout, 0).succeeds();
            assert!(
                control.stdout.contains("1 passed") && control.stderr.is_empty(),
                "{control}"
            );
            this_test(&options, layout, 1).dies(SIGABRT, &format!("guarder: {kind}"));
        }
    }
}

fn expect(kind: &str, bug: fn(Victim)) {
    expect_in(&PRESETS, &[&IN_SLOTS[..], &[LARGE]].concat(), kind, bug);
}

#[test]
fn double_free() {
    expect("double free", |victim| {
        (0..=victim.guilty).for_each(|_| victim.free())
    });
}

#[test]
fn realloc_after_free() {
    expect("double free", |victim| {
        (0..victim.guilty).for_each(|_| victim.free());
        victim.grow();
    });
}

#[test]
fn free_inside_a_block() {
    expect("invalid free", |mut victim| {
        victim.block = victim.block.wrapping_add(victim.guilty);
        victim.free();
    });
}

#[test]
fn dealloc_with_a_larger_layout() {
    expect("size mismatch", |victim| {
        victim.claiming(victim.size() + victim.guilty).free()
    });
}

#[test]
fn dealloc_with_a_smaller_layout() {
    expect("size mismatch", |victim| {
        victim.claiming(victim.size() - victim.guilty).free()
    });
}

#[test]
fn realloc_with_another_layout() {
    expect("size mismatch", |victim| {
        victim.claiming(victim.size() + victim.guilty).grow()
    });
}

#[test]
fn overflow() {
    expect("heap overflow", |victim| {
        victim.flip(victim.size() as isize);
        victim.free();
    });
}

#[test]
fn underflow() {
    expect("heap underflow", |victim| {
        victim.flip(-1);
        victim.grow();
    });
}

#[test]
fn overflow_is_found_on_demand() {
    let layouts = [&IN_SLOTS[..4], &[LARGE]].concat();
    expect_in(&PRESETS, &layouts, "heap overflow", |victim| {
        victim.flip(victim.size() as isize);
        assert_eq!(ALLOCATOR.check_heap(), 0);
    });
}

#[test]
fn write_after_free_is_found_on_demand() {
    expect_in(&PRESETS[1..], &IN_SLOTS, "write after free", |victim| {
        victim.free();
        victim.flip(0);
        assert_eq!(ALLOCATOR.check_heap(), 0);
    });
}

#[test]
fn write_after_free_is_found_on_reuse() {
    // Under `strict` a block from this call site would never be the victim's.
    expect_in(
        &["default", "strict,sites=off"],
        &IN_SLOTS[..4],
        "write after free",
        |victim| {
            victim.free();
            victim.flip(0);
            for _ in 0..50_000 {
                // SAFETY: no size is zero.
                let block = unsafe { alloc_zeroed(victim.layout) };
                Victim { block, ..victim }.free();
            }
        },
    );
}

#[test]
fn a_collection_in_a_partition_keeps_its_own_addresses() {
    use std::collections::HashSet;

    use allocator_api2::vec::Vec;

    // The pages of a vector that grows from nothing to a large block, and shrinks back, many times.
    let pages = |name| {
        let mut pages = HashSet::new();
        for _ in 0..20 {
            let mut secret = Vec::new_in(ALLOCATOR.partition(name));
            for len in (0..21).chain((0..20).rev()).map(|bits| 1 << bits) {
                secret.resize(len, 7_u8);
                secret.shrink_to_fit();
                assert_eq!((secret[0], secret.capacity()), (7, len));
                pages.insert(secret.as_ptr().addr() / 4096);
            }
            secret.clear();
            secret.shrink_to_fit();
        }
        pages
    };
    let secrets = pages(1);
    assert!(!secrets.is_disjoint(&pages(1)) && secrets.is_disjoint(&pages(2)));
    let mut ordinary = (0..20_000).map(|number| black_box(vec![0_u8; 1 << (number % 12)]));
    assert!(ordinary.all(|block| !secrets.contains(&(block.as_ptr().addr() / 4096))));
    let mut too_long = Vec::<u8, _>::new_in(ALLOCATOR.partition(1));
    assert!(too_long.try_reserve(1 << 60).is_err());
}
