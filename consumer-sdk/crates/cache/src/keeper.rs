//! The cache's own thread: follows the pool's slabs, moves values off those that are about to go,
//! and sweeps out dead entries. It holds the lock only for short steps.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ahash::AHashMap;
use memtrade_transport::Slab;

use crate::cache::Core;
use crate::fetch::Reader;
use crate::store::Store;

const TICK: Duration = Duration::from_millis(250);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const SCAN_STEP_ENTRIES: usize = 2048;
const MOVE_STEP_BYTES: u64 = 1 << 20;

impl Core {
    pub(crate) fn keep(&self) {
        let mut swept_at = Instant::now();
        while !self.is_closed() {
            self.follow_pool();
            self.move_values();
            self.lock().advance_estimator();
            // A sweep visits every entry, so a large cache gets fewer of them.
            let entries = self.lock().index.len() as u32;
            if swept_at.elapsed() >= SWEEP_INTERVAL * (1 + entries / 1_000_000) {
                drop(self.swept());
                swept_at = Instant::now();
            }
            self.pool.changed.wait(TICK);
        }
    }

    /// The store, with no dead entry in it.
    pub(crate) fn swept(&self) -> std::sync::MutexGuard<'_, Store> {
        // One sweep at a time, so that none returns while another still has dead entries ahead.
        let _sweeping = self.sweeping.lock().unwrap();
        let mut store = self.lock();
        let mut cursor = store.start_sweep();
        while cursor > 0 {
            drop(store);
            std::thread::yield_now();
            store = self.lock();
            cursor = store.sweep(cursor, SCAN_STEP_ENTRIES);
        }
        store
    }

    pub(crate) fn follow_pool(&self) {
        // Held throughout, so that an older list is never applied after a newer one.
        let _following = self.following.lock().unwrap();
        if self.is_closed() {
            return;
        }
        let identity = |slab: &Slab| (Arc::as_ptr(&slab.link), slab.id);
        let slabs = self.pool.refresh();
        let mut unmatched: AHashMap<_, _> = slabs.iter().map(|it| (identity(it), it)).collect();
        let mut store = self.lock();
        let held = store.space.slabs().map(|(number, held)| (number, identity(&held.slab)));
        for (number, identity) in held.collect::<Vec<_>>() {
            match unmatched.remove(&identity).map(|slab| slab.revoked_at) {
                None => store.drop_slab(number),
                Some(Some(revoked_at)) => store.space.close_slab(number, halfway_to(revoked_at)),
                Some(None) => {}
            }
        }
        let is_new = |slab: &&Slab| unmatched.contains_key(&identity(slab));
        for slab in slabs.iter().filter(is_new).filter(|slab| slab.revoked_at.is_none()) {
            store.space.add_slab(slab.clone());
        }
        drop(store);
        self.kept.notify_all();
    }

    /// One pass over the index. Until half of a notice has run out it only fills free room, since
    /// replacement slabs are likely on their way; after that it evicts colder values.
    fn move_values(&self) {
        let mut cursor = usize::MAX;
        let mut followed_at = Instant::now();
        while cursor > 0 && !self.is_closed() {
            let store = self.lock();
            let Some(hurry_at) = store.next_hurry_at() else { break };
            let may_evict = hurry_at <= Instant::now();
            let room = store.space.room();
            if room.capacity_bytes == 0 || !(may_evict || room.free_bytes >= MOVE_STEP_BYTES) {
                break;
            }
            let keys = store.keys_on_closed_slabs(&mut cursor);
            drop(store);
            self.move_keys(&keys.iter().map(Vec::as_slice).collect::<Vec<_>>(), may_evict);
            if followed_at.elapsed() >= TICK {
                self.follow_pool();
                followed_at = Instant::now();
            }
        }
        self.kept.notify_all();
    }

    fn move_keys(&self, keys: &[&[u8]], may_evict: bool) {
        let started_at = Instant::now();
        let values =
            self.fetch(keys, |bytes| self.deadline(started_at, None, bytes), Reader::Keeper);
        for (key, found) in keys.iter().zip(values.versioned()) {
            let Some((old_version, value)) = found else { continue };
            let sealed = self.seal(value);
            let full_links = self.lock().relocate(key, old_version, &sealed, may_evict);
            for link in full_links.iter().flatten() {
                link.wait_for_room(self.deadline(Instant::now(), None, value.len()));
            }
        }
    }
}

impl Store {
    /// The earliest `hurry_at` of the closed slabs that still hold values.
    pub(crate) fn next_hurry_at(&self) -> Option<Instant> {
        let occupied = self.space.slabs().filter(|(_, held)| held.used_bytes > 0);
        occupied.filter_map(|(_, held)| held.hurry_at).min()
    }

    /// Walks one step down from `cursor`.
    fn keys_on_closed_slabs(&self, cursor: &mut usize) -> Vec<Vec<u8>> {
        let (mut keys, mut found_bytes) = (Vec::new(), 0);
        *cursor = self.index.len().min(*cursor);
        let end = cursor.saturating_sub(SCAN_STEP_ENTRIES);
        while *cursor > end && found_bytes < MOVE_STEP_BYTES {
            *cursor -= 1;
            let entry = self.index.entry(*cursor);
            if self.space.slabs_under(entry).flatten().any(|held| held.hurry_at.is_some()) {
                found_bytes += u64::from(entry.sealed_bytes);
                keys.push(self.index.key(*cursor).to_vec());
            }
        }
        keys
    }
}

fn halfway_to(deadline: Instant) -> Instant {
    let now = Instant::now();
    now + deadline.saturating_duration_since(now) / 2
}
