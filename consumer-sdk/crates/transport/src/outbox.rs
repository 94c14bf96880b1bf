//! Writes that their producer has not yet acknowledged, in the order that they must land.

use std::collections::VecDeque;
use std::sync::Arc;

use memtrade_wire::frame::{Extent, MAX_COUNT};

/// The longest extent of one read or write, and the size at which a batch leaves without waiting.
pub const PIECE_BYTES: usize = 256 << 10;
/// Above this much, writers wait.
const FULL_BYTES: usize = 2 << 20;
/// What a queued write costs beside its data, so that tiny values fill the outbox too.
const OVERHEAD_BYTES: usize = 128;

/// One piece of a sealed value, on its way to `extent`.
#[derive(Clone)]
pub struct Write {
    pub version: u64,
    pub sealed: Arc<Vec<u8>>,
    /// Where the piece starts in `sealed`.
    pub start: usize,
    pub extent: Extent,
}

impl Write {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.sealed[self.start..][..self.extent.length as usize]
    }

    fn cost_bytes(&self) -> usize {
        self.extent.length as usize + OVERHEAD_BYTES
    }
}

#[derive(Default)]
pub(crate) struct Outbox {
    writes: VecDeque<Write>,
    pub cost_bytes: usize,
    /// No queued write is older, which spares most reads the search.
    oldest_version: u64,
    pub acknowledged: u64,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    pub fn has_full_batch(&self) -> bool {
        self.cost_bytes >= PIECE_BYTES
    }

    pub fn is_full(&self) -> bool {
        self.cost_bytes >= FULL_BYTES
    }

    /// What `acknowledged` will be once all that is queued now has landed.
    pub fn queued_so_far(&self) -> u64 {
        self.acknowledged + self.writes.len() as u64
    }

    pub fn push(&mut self, write: Write) {
        if self.is_empty() || write.version < self.oldest_version {
            self.oldest_version = write.version;
        }
        self.cost_bytes += write.cost_bytes();
        self.writes.push_back(write);
    }

    /// The whole sealed value, if any piece of it is still queued.
    pub fn find(&self, version: u64) -> Option<Arc<Vec<u8>>> {
        if version < self.oldest_version {
            return None;
        }
        let write = self.writes.iter().rev().find(|write| write.version == version)?;
        Some(write.sealed.clone())
    }

    /// The oldest writes, as many as fit in one frame. They stay queued until acknowledged.
    pub fn next_batch(&self) -> Vec<Write> {
        let mut batch_bytes = 0;
        let fits = |write: &&Write| {
            let has_room = batch_bytes < PIECE_BYTES;
            batch_bytes += write.extent.length as usize;
            has_room
        };
        self.writes.iter().take(MAX_COUNT).take_while(fits).cloned().collect()
    }

    pub fn acknowledge(&mut self, count: usize) {
        self.cost_bytes -=
            self.writes.drain(..count).map(|write| write.cost_bytes()).sum::<usize>();
        self.acknowledged += count as u64;
        self.oldest_version = self.writes.iter().map(|write| write.version).min().unwrap_or(0);
    }

    pub fn discard(&mut self) {
        self.writes = VecDeque::new();
        self.cost_bytes = 0;
    }
}

#[cfg(test)]
mod tests {
    use memtrade_wire::frame::MAX_DATA_BYTES;

    use super::*;

    fn write(version: u64, length: usize) -> Write {
        let extent = Extent { slab_id: 0, offset: 0, length: length as u32 };
        Write { version, sealed: Arc::new(vec![version as u8; length]), start: 0, extent }
    }

    #[test]
    fn a_write_is_found_until_it_is_acknowledged_whatever_the_order_of_versions() {
        let mut outbox = Outbox::default();
        [7, 9, 3].into_iter().for_each(|version| outbox.push(write(version, 1)));
        outbox.acknowledge(1);
        let found = [7, 9, 3].map(|version| outbox.find(version).map(|sealed| sealed[0]));
        assert_eq!(found, [None, Some(9), Some(3)]);
    }

    #[test]
    fn batches_keep_to_the_frame_limits_and_tiny_writes_fill_the_outbox() {
        for length in [0, 1040, PIECE_BYTES - 1, PIECE_BYTES] {
            let mut outbox = Outbox::default();
            while !outbox.is_full() {
                outbox.push(write(1, length));
            }
            let batch = outbox.next_batch();
            assert!((1..=MAX_COUNT).contains(&batch.len()));
            assert!(batch.len() * length <= MAX_DATA_BYTES);
        }
    }
}
