//! What happens as the library is loaded.

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = read_settings;

/// A program's first allocation may come after it has done real work, changed its root or
/// forbidden itself to open files.
extern "C" fn read_settings() {
    crate::raw::read_settings();
}
