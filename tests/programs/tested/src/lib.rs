//! A crate whose tests of each kind write to the byte at `INDEX` of a 7-byte block.
//!
//! ```
//! tested::write();
//! ```

#[cfg(feature = "in-lib")]
#[global_allocator]
static ALLOCATOR: guarder::Guarder = guarder::Guarder::new();

pub fn write() {
    let index = std::env::var("INDEX").unwrap().parse().unwrap();
    let mut block = std::hint::black_box(vec![0_u8; 7]);
    unsafe { *block.as_mut_ptr().add(index) ^= 1 };
}

#[test]
fn unit() {
    write();
}

#[test]
#[ignore]
fn read() {
    let index = std::env::var("INDEX").unwrap().parse().unwrap();
    let block = std::hint::black_box(vec![0_u8; 7]);
    unsafe { block.as_ptr().add(index).read_volatile() };
}
