//! A live cache's index and eviction, fed from a trace of equally large values.

use crate::eviction::Eviction;
use crate::index::{Entry, Index};
use crate::policy::Policy;
use crate::space::Place;
use crate::stats::Weights;

pub struct Replay {
    index: Index,
    eviction: Eviction,
    capacity_entries: usize,
}

impl Replay {
    pub fn new(policy: Policy, capacity_entries: usize, seed: u64) -> Self {
        Self { index: Index::default(), eviction: Eviction::new(policy, seed), capacity_entries }
    }

    /// Whether the key was there. If not, it is stored, as a caller would after a miss.
    pub fn read(&mut self, key: &[u8]) -> bool {
        let Self { index, eviction, capacity_entries } = self;
        if let Some(position) = index.find(key) {
            eviction.touch(&mut index.entry_mut(position).usage);
            return true;
        }
        eviction.note_miss(eviction.hash(key));
        let usage = eviction.after_write(eviction.hash(key), None);
        if index.len() >= *capacity_entries {
            let Some(position) = index.choose_victim(eviction, 0) else { return false };
            index.remove(position);
        }
        index.insert(key, Entry { usage, ..Entry::at(Place::NOWHERE, 0, 0) });
        false
    }

    pub fn weights(&self) -> Option<Weights> {
        self.eviction.weights()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENTRIES: u32 = 500;
    const READS: u32 = 40_000;

    /// Popular keys that would fit, among twice as many reads of keys that never come again.
    fn popular_among_scans() -> impl Iterator<Item = u32> {
        let mut random = fastrand::Rng::with_seed(1);
        (0..READS).map(move |at| if at % 3 == 0 { random.u32(..400) } else { 1_000_000 + at })
    }

    /// Keys from a window that keeps moving on.
    fn drifting() -> impl Iterator<Item = u32> {
        let mut random = fastrand::Rng::with_seed(2);
        (0..READS).map(move |at| 1000 + at / 8 + random.u32(..400))
    }

    fn hit_ratio(cache: &mut Replay, keys: impl Iterator<Item = u32>) -> f64 {
        keys.filter(|key| cache.read(&key.to_le_bytes())).count() as f64 / f64::from(READS)
    }

    #[test]
    fn the_adaptive_policy_follows_the_better_expert_there_and_back() {
        let new = |policy| Replay::new(policy, ENTRIES as usize, 1);
        let scans =
            [Policy::Lfu, Policy::Lru].map(|it| hit_ratio(&mut new(it), popular_among_scans()));
        let drift = [Policy::Lru, Policy::Lfu].map(|it| hit_ratio(&mut new(it), drifting()));
        assert!(scans[0] > scans[1] + 0.1 && drift[0] > drift[1] + 0.1, "{scans:?} {drift:?}");

        let mut cache = new(Policy::Adaptive);
        for _ in 0..2 {
            let ratio = hit_ratio(&mut cache, popular_among_scans());
            let weights = cache.weights().unwrap();
            assert!(ratio > scans[0] - 0.03 && weights.lfu > 0.5, "{ratio} {scans:?} {weights:?}");
            let ratio = hit_ratio(&mut cache, drifting());
            assert!(ratio > drift[0] - 0.03, "{ratio} {drift:?} {:?}", cache.weights());
        }
    }
}
