//! Turns a cache's reads, writes and deletes into its curve.

use std::time::Duration;

use ahash::RandomState;

use crate::sample::{Record, Sample, Value, weight};
use crate::tally::{Curve, Tally};

/// The curve reaches this far beyond the lease, so that no sample is spent on sizes out of reach.
const REACH_TIMES_LEASE: u64 = 16;
const MIN_REACH_BYTES: u64 = 16 << 30;

/// How a read went in the real cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Hit,
    Miss,
    /// A trace has no real cache.
    Unknown,
}

/// The closures that its methods take are called only for a sampled key. Any other key costs a hash
/// and a comparison.
pub struct Estimator {
    hasher: RandomState,
    sample: Sample,
    tally: Tally,
    half_life: Duration,
    aged_at_ms: u64,
    period_started_at_ms: u64,
}

impl Estimator {
    /// `seed` picks the sample. Times count from zero.
    pub fn new(seed: u64, half_life: Duration) -> Self {
        Self {
            hasher: RandomState::with_seeds(seed, 1, 2, 3),
            sample: Sample::new(MIN_REACH_BYTES),
            tally: Tally::default(),
            half_life,
            aged_at_ms: 0,
            period_started_at_ms: 0,
        }
    }

    pub fn follow_lease(&mut self, leased_bytes: u64) {
        let reach_bytes = leased_bytes.saturating_mul(REACH_TIMES_LEASE);
        self.sample.reach_bytes = reach_bytes.max(MIN_REACH_BYTES);
    }

    #[inline]
    fn sampled(&self, key: &[u8]) -> Option<u64> {
        // Hashed twice, since similar keys must not be sampled together and once is a weak mix.
        let hash = self.hasher.hash_one(self.hasher.hash_one(key));
        (hash <= self.sample.threshold).then_some(hash)
    }

    /// `look` gives the time, and the key's value if the real cache holds one.
    #[inline]
    pub fn read(
        &mut self,
        key: &[u8],
        outcome: Outcome,
        look: impl FnOnce() -> (u64, Option<Value>),
    ) {
        self.tally.reads += 1.0;
        self.tally.real_misses += f64::from(outcome == Outcome::Miss);
        if let Some(hash) = self.sampled(key) {
            let (now_ms, held) = look();
            self.read_sampled(hash, outcome, now_ms, held);
        }
    }

    fn read_sampled(&mut self, hash: u64, outcome: Outcome, now_ms: u64, held: Option<Value>) {
        self.tally.sampled_reads += 1.0;
        let is_miss = outcome == Outcome::Miss;
        // A larger cache would not have been refilled, so there the first TTL would still run.
        let found = self.sample.take(hash).filter(|found| {
            let Record { value, first_expiry_ms, .. } = found.record;
            now_ms < if is_miss { first_expiry_ms } else { value.expires_at_ms }
        });
        let Some(found) = found else {
            // Real misses are counted exactly, and a real hit is of a key new to the sample.
            if outcome == Outcome::Unknown {
                self.tally.incurable_misses += weight(self.sample.threshold);
            }
            return held.into_iter().for_each(|value| self.sample.put(hash, fresh(value)));
        };
        // Reading an evicted key does not bring it back; only a write does.
        let needed_bytes = found.depth_bytes.max(found.record.missed_bytes);
        self.tally.count_reuse(needed_bytes, found.weight);
        self.tally.sampled_real_misses += if is_miss { found.weight } else { 0.0 };
        let missed_bytes = if is_miss && held.is_none() { needed_bytes } else { 0 };
        self.sample.put(hash, Record { missed_bytes, ..found.record });
    }

    #[inline]
    pub fn write(&mut self, key: &[u8], value: impl FnOnce() -> Value) {
        let Some(hash) = self.sampled(key) else { return };
        let mut record = fresh(value());
        if let Some(old) = self.sample.take(hash).filter(|old| old.record.missed_bytes > 0) {
            record.first_expiry_ms = record.first_expiry_ms.min(old.record.first_expiry_ms);
        }
        self.sample.put(hash, record);
    }

    /// Call it even if the real cache lacks the key: a larger one might not.
    pub fn delete(&mut self, key: &[u8]) {
        if let Some(hash) = self.sampled(key) {
            self.sample.take(hash);
        }
    }

    pub fn clear(&mut self) {
        self.sample = Sample::new(self.sample.reach_bytes);
    }

    /// Ages the counts and frees the room of expired keys. Call it a few times a second.
    pub fn advance(&mut self, now_ms: u64) {
        let since = |then_ms: u64| Duration::from_millis(now_ms.saturating_sub(then_ms));
        self.tally.age(since(self.aged_at_ms).as_secs_f64(), self.half_life.as_secs_f64());
        self.aged_at_ms = self.aged_at_ms.max(now_ms);
        self.sample.expire(now_ms);
        if since(self.period_started_at_ms) >= self.half_life {
            self.sample.start_period();
            self.period_started_at_ms = now_ms;
        }
    }

    pub fn curve(&self) -> Curve {
        let (sizes_bytes, miss_ratios) = self.tally.steps();
        let Tally { reads, seconds, sampled_reads, .. } = self.tally;
        Curve {
            sizes_bytes,
            miss_ratios,
            requests_per_second: if seconds > 0.0 { reads / seconds } else { 0.0 },
            sample_rate: 1.0 / weight(self.sample.threshold),
            sampled_keys: self.sample.len(),
            sampled_reads,
        }
    }
}

fn fresh(value: Value) -> Record {
    Record { value, first_expiry_ms: value.expires_at_ms, missed_bytes: 0 }
}
