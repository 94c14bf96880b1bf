//! Which entry to drop: the least recently used of a random sample.

use crate::index::{Entry, Index};

/// Redis samples 5. More comes closer to exact LRU, and here each costs one memory access.
const SAMPLES: usize = 16;

#[derive(Default)]
pub(crate) struct Eviction {
    random: fastrand::Rng,
    accesses: u32,
}

impl Eviction {
    pub fn touch(&mut self, entry: &mut Entry) {
        self.accesses = self.accesses.wrapping_add(1);
        entry.used_at = self.accesses;
    }

    /// An entry that has expired by `now_ms` goes before any other.
    pub fn choose(&mut self, index: &Index, now_ms: u64) -> Option<usize> {
        let last = index.len().checked_sub(1)?;
        let sample = (0..SAMPLES).map(|_| self.random.usize(..=last));
        sample.max_by_key(|&position| {
            let entry = index.entry(position);
            (entry.expires_at_ms <= now_ms, self.accesses.wrapping_sub(entry.used_at))
        })
    }
}
