//! The near cache: opened copies of some values, in this process.
//!
//! A copy is found by its version, which only the index can name and no two writes share. So a
//! value that was replaced, deleted or has expired cannot be reached here; removing it only frees
//! room.

use std::sync::Arc;

use ahash::AHashMap;

use crate::eviction::{Eviction, Usage};
use crate::policy::Policy;

/// About what a copy costs beside its bytes: its row, its place in the table and its allocation.
const OVERHEAD_BYTES: u64 = 128;
/// One value may fill one part in this many, so that it cannot push out all the others.
const LARGEST_PARTS: u64 = 4;

struct Row {
    version: u64,
    key_hash: u64,
    usage: Usage,
    value: Arc<[u8]>,
}

pub(crate) struct Near {
    capacity_bytes: u64,
    used_bytes: u64,
    rows: Vec<Row>,
    positions: AHashMap<u64, usize>,
    eviction: Eviction,
}

/// Needs no lock, so that values can be copied without one.
pub(crate) fn copy_if_it_fits(value: &[u8], capacity_bytes: u64) -> Option<Arc<[u8]>> {
    (cost_bytes(value) <= capacity_bytes / LARGEST_PARTS).then(|| value.into())
}

fn cost_bytes(value: &[u8]) -> u64 {
    value.len() as u64 + OVERHEAD_BYTES
}

impl Near {
    pub fn new(capacity_bytes: u64, policy: Policy) -> Self {
        let eviction = Eviction::new(policy, fastrand::u64(..));
        let (rows, positions) = Default::default();
        Self { capacity_bytes, used_bytes: 0, rows, positions, eviction }
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn used_bytes(&self) -> u64 {
        self.used_bytes
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.capacity_bytes, self.eviction.policy());
    }

    pub fn get(&mut self, version: u64, is_use: bool) -> Option<Arc<[u8]>> {
        let row = &mut self.rows[*self.positions.get(&version)?];
        if is_use {
            self.eviction.touch(&mut row.usage);
        }
        Some(row.value.clone())
    }

    /// Keeps a value that a read had to fetch.
    pub fn keep_fetched(&mut self, key: &[u8], version: u64, value: Arc<[u8]>) {
        if !self.positions.contains_key(&version) {
            self.eviction.note_miss(self.eviction.hash(key));
            self.keep(key, version, value, None);
        }
    }

    /// `earlier` is the usage of the copy that this one replaces.
    pub fn keep(&mut self, key: &[u8], version: u64, value: Arc<[u8]>, earlier: Option<Usage>) {
        let key_hash = self.eviction.hash(key);
        let usage = self.eviction.after_write(key_hash, earlier);
        self.used_bytes += cost_bytes(&value);
        while self.used_bytes > self.capacity_bytes && self.evict_one() {}
        self.positions.insert(version, self.rows.len());
        self.rows.push(Row { version, key_hash, usage, value });
    }

    /// The same value has been sealed anew.
    pub fn follow(&mut self, old_version: u64, version: u64) {
        if let Some(position) = self.positions.remove(&old_version) {
            self.rows[position].version = version;
            self.positions.insert(version, position);
        }
    }

    pub fn remove(&mut self, version: u64) -> Option<Usage> {
        if self.rows.is_empty() {
            return None;
        }
        let position = self.positions.remove(&version)?;
        let row = self.rows.swap_remove(position);
        if let Some(moved) = self.rows.get(position) {
            self.positions.insert(moved.version, position);
        }
        self.used_bytes -= cost_bytes(&row.value);
        Some(row.usage)
    }

    fn evict_one(&mut self) -> bool {
        let Self { eviction, rows, .. } = self;
        let victim = eviction.choose(rows.len(), |position| Some(rows[position].usage));
        let Some(victim) = victim else { return false };
        let Row { version, key_hash, .. } = rows[victim.position];
        eviction.note_eviction(&victim, key_hash, rows.len());
        self.remove(version).is_some()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const CAPACITY_BYTES: u64 = 2000;

    proptest! {
        #[test]
        fn it_keeps_to_its_size_and_gives_each_version_its_own_value(
            steps in prop::collection::vec((0..3u8, 0..500usize), 0..200),
        ) {
            let mut near = Near::new(CAPACITY_BYTES, Policy::Adaptive);
            let mut model: Vec<(u64, Vec<u8>)> = Vec::new();
            for (version, (action, number)) in (0u64..).zip(steps) {
                match (action, number.checked_rem(model.len())) {
                    (0, Some(at)) => _ = near.remove(model.swap_remove(at).0),
                    (1, Some(at)) => near.follow(std::mem::replace(&mut model[at].0, version), version),
                    _ => {
                        let value = vec![version as u8; number];
                        if let Some(copy) = copy_if_it_fits(&value, CAPACITY_BYTES) {
                            near.keep_fetched(&version.to_le_bytes(), version, copy);
                            prop_assert!(near.get(version, false).is_some());
                        }
                        model.push((version, value));
                    }
                }
                let mut held_bytes = 0;
                for (version, value) in &model {
                    let Some(copy) = near.get(*version, true) else { continue };
                    prop_assert_eq!(&*copy, &value[..]);
                    held_bytes += cost_bytes(value);
                }
                prop_assert_eq!(near.used_bytes(), held_bytes);
                prop_assert!(held_bytes <= CAPACITY_BYTES);
            }
        }
    }
}
