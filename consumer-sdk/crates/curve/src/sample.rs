//! The sampled keys in order of use, and the rule that keeps their number bounded.
//!
//! Plain SHARDS can only lower its threshold, so one burst of keys would leave it short of samples
//! for good. Here each key remembers the lowest threshold that it has passed since its last use,
//! which is its chance of being in the sample. Weighing keys by that lets the threshold rise again.

use ahash::AHashMap;

use crate::stack::{Item, Stack};

pub const MAX_SAMPLED_KEYS: usize = 16_384;

/// A full sample gives up one part in this many, so that it is seldom rebuilt.
const THINNING_PARTS: u64 = 8;
/// The threshold rises when fewer keys than this were used in a whole period.
const FEW_KEYS: usize = MAX_SAMPLED_KEYS / 8;
/// Keeps the weighed bytes of a whole sample far from overflow.
const MAX_WEIGHED_BYTES: f64 = (1u64 << 44) as f64;

#[derive(Debug, Clone, Copy)]
pub struct Value {
    /// The room that it takes in the cache.
    pub bytes: u32,
    /// `u64::MAX` for never.
    pub expires_at_ms: u64,
}

/// What is known of a sampled key.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub value: Value,
    /// When it would expire in a cache large enough to have needed no refill.
    pub first_expiry_ms: u64,
    /// If it missed and has not been written since, the size that would have held it; else zero.
    pub missed_bytes: u64,
}

struct Member {
    record: Record,
    threshold: u64,
    slot: u32,
    used_in_period: u32,
}

impl Member {
    fn weighed_bytes(&self) -> u64 {
        let bytes = f64::from(self.record.value.bytes.max(1));
        (bytes * weight(self.threshold)).min(MAX_WEIGHED_BYTES) as u64
    }
}

pub(crate) struct Found {
    pub record: Record,
    /// The smallest LRU cache that would still hold the key.
    pub depth_bytes: u64,
    /// How many keys this one stands for.
    pub weight: f64,
}

pub(crate) struct Sample {
    pub threshold: u64,
    /// Keys deeper than this are forgotten.
    pub reach_bytes: u64,
    members: AHashMap<u64, Member>,
    stack: Stack,
    period: u32,
    next_expiry_ms: u64,
}

/// How many keys there are for each one that passes `threshold`.
pub(crate) fn weight(threshold: u64) -> f64 {
    u64::MAX as f64 / threshold.max(1) as f64
}

impl Sample {
    pub fn new(reach_bytes: u64) -> Self {
        Self {
            threshold: u64::MAX,
            reach_bytes,
            members: AHashMap::default(),
            stack: Stack::default(),
            period: 0,
            next_expiry_ms: u64::MAX,
        }
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// Removes the key, which leaves a hole.
    pub fn take(&mut self, hash: u64) -> Option<Found> {
        let Member { record, threshold, slot, .. } = self.members.remove(&hash)?;
        let depth_bytes = self.stack.bytes_above(slot) + u64::from(record.value.bytes);
        self.stack.vacate(slot);
        Some(Found { record, depth_bytes, weight: weight(threshold) })
    }

    /// Puts a key that is not in the sample on top of it.
    pub fn put(&mut self, hash: u64, record: Record) {
        if self.stack.is_out_of_slots() {
            self.rebuild();
        }
        let (threshold, used_in_period) = (self.threshold, self.period);
        let mut member = Member { record, threshold, slot: 0, used_in_period };
        member.slot = self.stack.push(Item { hash, bytes: member.weighed_bytes() });
        self.members.insert(hash, member);
        self.next_expiry_ms = self.next_expiry_ms.min(record.value.expires_at_ms);
        while self.members.len() > MAX_SAMPLED_KEYS {
            self.thin();
        }
    }

    /// Idle keys go first, but keep half of the sample: they show what a larger cache would gain.
    fn thin(&mut self) {
        let period = self.period;
        let is_idle = |member: &Member| period.wrapping_sub(member.used_in_period) > 1;
        let only_idle = self.members.values().filter(|it| is_idle(it)).count() > self.len() / 2;
        let is_chosen = |member: &Member| !only_idle || is_idle(member);
        let chosen = self.members.values().filter(|it| is_chosen(it));
        let highest = chosen.map(|member| member.threshold).max().unwrap_or(0);
        let lowered = highest - highest.div_ceil(THINNING_PARTS);
        for member in self.members.values_mut().filter(|it| is_chosen(it)) {
            member.threshold = member.threshold.min(lowered);
        }
        if !only_idle {
            self.threshold = self.threshold.min(lowered);
        }
        self.rebuild();
    }

    fn rebuild(&mut self) {
        let Self { members, stack, reach_bytes, .. } = self;
        stack.rebuild(|hash, depth_bytes, slot| {
            let member = members.get_mut(&hash).expect("each item is a member");
            if hash > member.threshold || depth_bytes > *reach_bytes {
                members.remove(&hash);
                return None;
            }
            member.slot = slot;
            Some(member.weighed_bytes())
        });
    }

    pub fn expire(&mut self, now_ms: u64) {
        if self.next_expiry_ms > now_ms {
            return;
        }
        let Self { members, stack, next_expiry_ms, .. } = self;
        *next_expiry_ms = u64::MAX;
        members.retain(|_, member| {
            let expires_at_ms = member.record.value.expires_at_ms;
            if expires_at_ms <= now_ms {
                stack.vacate(member.slot);
            } else {
                *next_expiry_ms = expires_at_ms.min(*next_expiry_ms);
            }
            expires_at_ms > now_ms
        });
    }

    /// Samples more keys from now on, if few were in use.
    pub fn start_period(&mut self) {
        let used = self.members.values().filter(|it| it.used_in_period == self.period).count();
        if used < FEW_KEYS {
            let factor = (2 * FEW_KEYS / used.max(1)).min(16);
            self.threshold = self.threshold.max(1).saturating_mul(factor as u64);
        }
        self.period = self.period.wrapping_add(1);
    }
}
