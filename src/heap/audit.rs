//! For the model: finding slots that were lost.

use super::{Cache, Heap};

impl Heap {
    /// Takes back all that is idle, and returns the bytes of the slots that are pooled even so, and of
    /// those that are busy. Every cache but `cache` is idle.
    pub fn audit(&self, cache: &mut Cache) -> (usize, usize) {
        self.reclaim(cache);
        let (mut pooled, mut busy) = (0, 0);
        for slot in self.bags().flat_map(|bag| bag.slots()) {
            let (state, span) = (slot.state().load(), slot.span());
            assert!(!state.is_pinned(), "{span:x?} was left as {state:x?}");
            pooled += usize::from(state.is_pooled()) * span.len;
            busy += usize::from(state.is_busy()) * span.len;
        }
        (pooled, busy)
    }
}
