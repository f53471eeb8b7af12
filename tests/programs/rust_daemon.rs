//! Says that it is ready, and waits for its input to end.

use guarder::{Guarder, Options};

#[global_allocator]
static ALLOCATOR: Guarder = Guarder::with_options(Options::new().entropy(11));

fn main() {
    println!("ready {}", std::process::id());
    std::io::stdin().lines().count();
}
