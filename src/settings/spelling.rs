//! Guesses at an option whose name is misspelt.

use super::table::{Entry, TABLE};
use super::value::letters;

/// The option that `name` was most likely meant to be: a near miss or one that contains it,
/// else the fewest edits away.
pub(super) fn nearest(name: &[u8]) -> Option<&'static Entry> {
    TABLE.iter().min_by_key(|entry| {
        let edits = edit_distance(name, entry.name);
        let missing = letters(entry.name.as_bytes())
            .count()
            .abs_diff(letters(name).count());
        (edits > missing.max(2), edits)
    })
}

/// Levenshtein's distance, keeping one row of the matrix.
fn edit_distance(typed: &[u8], known: &str) -> usize {
    const LONGEST_NAME: usize = 32;
    let mut row: [usize; LONGEST_NAME] = core::array::from_fn(|column| column + 1);
    let mut left = letters(known.as_bytes()).count();
    for (line, typed) in letters(typed).enumerate() {
        let mut diagonal = line;
        left = line + 1;
        for (cell, known) in row.iter_mut().zip(letters(known.as_bytes())) {
            left = (diagonal + usize::from(typed != known))
                .min(left + 1)
                .min(*cell + 1);
            diagonal = core::mem::replace(cell, left);
        }
    }
    left
}
