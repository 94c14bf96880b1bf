//! A read that needs no waiting, because the value is in memory that this process maps.
//!
//! It holds the lock throughout, so the value cannot be replaced meanwhile. Whatever is unusual,
//! a miss included, is left to [`crate::fetch`].

use std::cell::RefCell;

use crate::cache::Cache;

/// Opening more would hold the lock, and a caller's interpreter, for too long.
const MOST_BYTES: usize = 16 << 10;

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

impl Cache {
    /// Never blocks. None means nothing: ask [`Cache::get_many`].
    pub fn get_at_once<T>(&self, key: &[u8], take: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let core = self.core().ok().filter(|it| it.local_bytes == 0 && it.pool.may_be_mapped())?;
        BUFFER.with(|buffer| {
            let mut buffer = buffer.try_borrow_mut().ok()?;
            let mut store = core.try_lock()?;
            let position = store.find_live(key)?;
            let entry = store.index.entry(position);
            let (version, length) = (entry.version, entry.sealed_bytes as usize);
            if length > MOST_BYTES {
                return None;
            }
            buffer.clear();
            store.space.for_each_piece(entry, |link, extent, within| {
                if buffer.len() == within {
                    link.read_mapped(extent, version, &mut buffer);
                }
            });
            if buffer.len() != length || length == 0 {
                return None;
            }
            let value = core.sealer.open(version, &mut buffer)?;
            store.touch(position);
            store.counts.hits += 1;
            store.estimate_read(key, true);
            drop(store);
            Some(take(value))
        })
    }
}
