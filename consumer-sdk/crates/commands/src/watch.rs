//! Notices changes to watched keys.
//!
//! Commands report their writes here. Expiry, eviction, a flush and a lost producer need no report:
//! they can only make a key vanish, which `EXEC` checks for itself.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::Keyspace;
use crate::error::{Error, Result};

const MAX_WATCHED_BYTES: usize = 16 << 20;
/// What a watch is charged beyond its key, for its places in two tables.
const OVERHEAD_BYTES: usize = 64;

#[derive(Default)]
struct Watched {
    watchers: usize,
    writes: u64,
}

/// The stored keys that any session watches.
#[derive(Default)]
pub struct WatchedKeys(RefCell<HashMap<Vec<u8>, Watched>>);

impl WatchedKeys {
    pub fn note_write(&self, key: &[u8]) {
        if let Some(watched) = self.0.borrow_mut().get_mut(key) {
            watched.writes += 1;
        }
    }
}

struct Seen {
    writes: u64,
    existed: bool,
}

/// One session's watches.
#[derive(Default)]
pub struct Watches {
    keys: HashMap<Vec<u8>, Seen>,
    size_bytes: usize,
    /// A key could not be watched, so the next transaction must not run.
    overflowed: bool,
}

impl Watches {
    pub fn add(&mut self, all: &WatchedKeys, keyspace: &mut dyn Keyspace, key: &[u8]) -> Result {
        if self.keys.contains_key(key) {
            return Ok(());
        }
        self.size_bytes += key.len() + OVERHEAD_BYTES;
        if self.size_bytes > MAX_WATCHED_BYTES {
            self.overflowed = true;
            return Err(Error::new("a connection may watch at most 16 MiB of keys"));
        }
        let mut all = all.0.borrow_mut();
        let watched = all.entry(key.to_vec()).or_default();
        watched.watchers += 1;
        let seen = Seen { writes: watched.writes, existed: keyspace.entry(key).is_some() };
        self.keys.insert(key.to_vec(), seen);
        Ok(())
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes.min(MAX_WATCHED_BYTES)
    }

    pub fn any_changed(&self, all: &WatchedKeys, keyspace: &mut dyn Keyspace) -> bool {
        let all = all.0.borrow();
        self.overflowed
            || self.keys.iter().any(|(key, seen)| {
                all[key].writes != seen.writes || (seen.existed && keyspace.entry(key).is_none())
            })
    }

    pub fn clear(&mut self, all: &WatchedKeys) {
        let mut all = all.0.borrow_mut();
        for key in std::mem::take(self).keys.into_keys() {
            let watched = all.get_mut(&key).expect("a watched key stays listed");
            watched.watchers -= 1;
            if watched.watchers == 0 {
                all.remove(&key);
            }
        }
    }
}
