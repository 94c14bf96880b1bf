//! Which entry to drop: the least valuable of a random sample.
//!
//! The adaptive policy is Ditto's (Shen et al., SOSP 2023). Two experts each name a victim, one is
//! followed by weight, and a later miss on its victim lowers its weight. docs/eviction.md has the
//! rule in full, and where it departs from Ditto.

use ahash::RandomState;

use crate::history::{Blame, Expert, History};
use crate::policy::Policy;
use crate::stats::Weights;

/// Redis samples 5. More comes closer to the exact policy, and here each costs one memory access.
const SAMPLES: usize = 16;
const LEARNING_RATE: f64 = 0.1;
/// What is left of a regret that comes a whole history after its eviction.
const LAST_DISCOUNT: f64 = 0.005;
/// In log odds, so that no single miss decides.
const MAX_PENALTY: f64 = 1.0;
/// An expert that is never followed could never show that it has become the better one.
const MAX_ODDS: f64 = 255.0;
/// LFU leads at first: its mistakes show soon, while LRU's show late and lose the counts.
const FIRST_LRU_ODDS: f64 = 1.0 / 9.0;

/// How an entry has been used.
#[derive(Debug, Default, Clone, Copy)]
#[repr(C, packed)]
pub(crate) struct Usage {
    /// The count of all accesses at its last use; under FIFO, at its first.
    used_at: u32,
    uses: u8,
}

pub(crate) struct Victim {
    pub position: usize,
    uses: u8,
    blame: Option<Blame>,
}

pub(crate) struct Eviction {
    policy: Policy,
    random: fastrand::Rng,
    hasher: RandomState,
    accesses: u32,
    history: History,
    /// LRU's weight divided by LFU's.
    lru_odds: f64,
}

impl Eviction {
    pub fn new(policy: Policy, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let [a, b, c, d] = std::array::from_fn(|_| random.u64(..));
        let (hasher, history) = (RandomState::with_seeds(a, b, c, d), History::default());
        Self { policy, random, hasher, accesses: 0, history, lru_odds: FIRST_LRU_ODDS }
    }

    pub fn policy(&self) -> Policy {
        self.policy
    }

    pub fn weights(&self) -> Option<Weights> {
        let lru = self.lru_weight();
        (self.policy == Policy::Adaptive).then_some(Weights { lru, lfu: 1.0 - lru })
    }

    fn lru_weight(&self) -> f64 {
        self.lru_odds / (1.0 + self.lru_odds)
    }

    pub fn history_bytes(&self) -> usize {
        self.history.bytes()
    }

    /// The weights stay: they describe the workload, not the entries.
    pub fn forget_keys(&mut self) {
        self.history = History::default();
    }

    /// What the other methods know a key by.
    pub fn hash(&self, key: &[u8]) -> u64 {
        self.hasher.hash_one(key)
    }

    /// The usage of a key that is being written. `earlier` is that of the value it replaces.
    pub fn after_write(&mut self, key_hash: u64, earlier: Option<Usage>) -> Usage {
        let Some(mut usage) = earlier else { return self.admit(key_hash) };
        self.touch(&mut usage);
        usage
    }

    /// A key that was evicted lately resumes its count.
    fn admit(&mut self, key_hash: u64) -> Usage {
        self.accesses = self.accesses.wrapping_add(1);
        Usage { used_at: self.accesses, uses: self.history.take_uses(key_hash) + 1 }
    }

    pub fn touch(&mut self, usage: &mut Usage) {
        if self.policy != Policy::Fifo {
            self.accesses = self.accesses.wrapping_add(1);
            *usage = Usage { used_at: self.accesses, uses: usage.uses.saturating_add(1) };
        }
    }

    /// A read found nothing. If one expert had the key evicted, that expert loses weight.
    pub fn note_miss(&mut self, key_hash: u64) {
        let Some((Blame { expert, rarity }, age)) = self.history.take_blame(key_hash) else {
            return;
        };
        // Scaled by rarity, or the expert that is followed more would be blamed more just for that.
        let penalty = LEARNING_RATE * LAST_DISCOUNT.powf(age) * f64::from(1u32 << rarity);
        let factor = penalty.min(MAX_PENALTY).exp();
        let odds = match expert {
            Expert::Lru => self.lru_odds / factor,
            Expert::Lfu => self.lru_odds * factor,
        };
        self.lru_odds = odds.clamp(1.0 / MAX_ODDS, MAX_ODDS);
    }

    /// Chooses among positions below `entries`. One with no usage has expired, and goes first.
    pub fn choose(
        &mut self,
        entries: usize,
        usage_at: impl Fn(usize) -> Option<Usage>,
    ) -> Option<Victim> {
        let last = entries.checked_sub(1)?;
        // All are loaded before any is compared, so that the memory accesses overlap.
        let positions: [usize; SAMPLES] = std::array::from_fn(|_| self.random.usize(..=last));
        let sample = positions.map(|position| (position, usage_at(position)));
        let age = |usage: Usage| self.accesses.wrapping_sub(usage.used_at);
        let oldest = sample.iter().max_by_key(|(_, usage)| usage.map_or(u32::MAX, age))?;
        let rarest = sample.iter().min_by_key(|(_, usage)| usage.map(|it| (it.uses, !age(it))))?;
        let (&(position, usage), blame) = match self.policy {
            Policy::Lru | Policy::Fifo => (oldest, None),
            Policy::Lfu => (rarest, None),
            Policy::Adaptive if oldest.0 == rarest.0 => (oldest, None),
            Policy::Adaptive => {
                let blame = self.draw_expert();
                (if blame.expert == Expert::Lru { oldest } else { rarest }, Some(blame))
            }
        };
        Some(Victim { position, uses: usage.unwrap_or_default().uses, blame })
    }

    fn draw_expert(&mut self) -> Blame {
        let (expert, chance) = match self.lru_weight() {
            lru if self.random.f64() < lru => (Expert::Lru, lru),
            lru => (Expert::Lfu, 1.0 - lru),
        };
        Blame { expert, rarity: (-chance.log2()).round() as u8 }
    }

    /// The victim, one of `entries`, was alive and is being evicted.
    pub fn note_eviction(&mut self, victim: &Victim, key_hash: u64, entries: usize) {
        if self.policy == Policy::Adaptive {
            self.history.record(key_hash, victim.uses, victim.blame, entries);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two entries, so that a sample all but surely has both: one old and often used, one not.
    fn victim_of(policy: Policy, is_second_expired: bool) -> usize {
        let mut eviction = Eviction::new(policy, 1);
        let mut usages = [eviction.admit(0), eviction.admit(1)];
        [0, 0, 0, 1].into_iter().for_each(|position| eviction.touch(&mut usages[position]));
        let usage_at = |position| (position == 0 || !is_second_expired).then(|| usages[position]);
        eviction.choose(2, usage_at).unwrap().position
    }

    #[test]
    fn an_expired_entry_goes_first_under_every_policy() {
        assert_eq!((victim_of(Policy::Lru, false), victim_of(Policy::Lfu, false)), (0, 1));
        for policy in [Policy::Adaptive, Policy::Lru, Policy::Lfu, Policy::Fifo] {
            assert_eq!(victim_of(policy, true), 1);
        }
    }

    #[test]
    fn a_miss_costs_the_expert_that_caused_it_and_only_once() {
        let mut eviction = Eviction::new(Policy::Adaptive, 1);
        let blame = Some(Blame { expert: Expert::Lfu, rarity: 1 });
        eviction.note_eviction(&Victim { position: 0, uses: 5, blame }, 7, 100);
        [7, 7, 8].into_iter().for_each(|key_hash| eviction.note_miss(key_hash));
        assert!((eviction.lru_odds / FIRST_LRU_ODDS - 0.2f64.exp()).abs() < 1e-9);
        assert_eq!(eviction.admit(7).uses, 6);
    }
}
