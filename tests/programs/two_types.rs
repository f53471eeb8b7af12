//! Frees a value of one type, then prints how many values of another overlap it.

use std::hint::black_box;

#[global_allocator]
static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();

type Callbacks = [fn(); 9];
type Input = [u64; 9];

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("boxed") => spray(boxed_callbacks, boxed_input),
        Some("pushed") => spray(pushed_callbacks, pushed_input),
        Some("reserved") => spray(reserved_callbacks, reserved_input),
        Some("zeroed") => spray(zeroed_secret, zeroed_input),
        Some("same_type") => spray(boxed_input, boxed_input),
        Some("named_and_not") => spray(|| named(1, boxed_input), boxed_input),
        Some("two_names") => spray(|| named(1, boxed_input), || named(2, boxed_input)),
        Some("one_name") => spray(
            || named(1, boxed_callbacks),
            || named(1, after_nested_scope),
        ),
        Some("grown_outside") => spray(grown_outside, boxed_input),
        case => panic!("no case {case:?}"),
    }
}

/// Both functions return the address of a block that they have freed.
fn spray(victim: fn() -> usize, other: fn() -> usize) {
    // A pool that is still settling may give the victim's slot back, and never borrow it again.
    const WARM_UP: usize = 2000;
    let rounds: usize = std::env::args().nth(2).unwrap().parse().unwrap();
    let mut addresses = Vec::with_capacity(WARM_UP + rounds + 1);
    // One call for all, so that only the functions themselves can tell the sites apart.
    while black_box(addresses.len()) <= WARM_UP + rounds {
        addresses.push([victim, other][black_box(addresses.len().abs_diff(WARM_UP)).min(1)]());
    }
    let overlaps = |other: &&usize| other.abs_diff(addresses[WARM_UP]) < size_of::<Input>();
    println!("{}", addresses[WARM_UP + 1..].iter().filter(overlaps).count());
}

fn address<T>(values: &[T]) -> usize {
    black_box(values).as_ptr().addr()
}

fn named(partition: u16, work: fn() -> usize) -> usize {
    ALLOCATOR.in_partition(partition, work)
}

fn after_nested_scope() -> usize {
    named(2, boxed_input);
    boxed_input()
}

fn grown_outside() -> usize {
    let mut list = black_box(ALLOCATOR.in_partition(1, || vec![0_u64]));
    list.reserve_exact(8);
    address(&list)
}

fn boxed_callbacks() -> usize {
    address(&*Box::<Callbacks>::new([main; 9]))
}

fn boxed_input() -> usize {
    address(&*Box::<Input>::new([0x41; 9]))
}

fn pushed_callbacks() -> usize {
    let mut list = black_box(Vec::<Callbacks>::new());
    list.push([main; 9]);
    address(&list)
}

fn pushed_input() -> usize {
    let mut list = black_box(Vec::<Input>::new());
    list.push([0x41; 9]);
    address(&list)
}

fn reserved_callbacks() -> usize {
    let mut list = black_box(Vec::<fn()>::new());
    list.extend_from_slice(&[main as fn(); 9]);
    address(&list)
}

fn reserved_input() -> usize {
    let mut list = black_box(Vec::<u64>::new());
    list.extend_from_slice(&[0x41; 9]);
    address(&list)
}

fn zeroed_secret() -> usize {
    let mut secret = vec![0i64; black_box(9)];
    secret[0] = 1;
    address(&secret)
}

fn zeroed_input() -> usize {
    address(&vec![0u64; black_box(9)])
}
