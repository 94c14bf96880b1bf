//! An LRU stack that says how many bytes lie above an item.
//!
//! An item that leaves becomes a hole, and new bytes fill the topmost holes before they push
//! anything down. A cache acts the same way: a delete makes room, but brings back nothing that was
//! already evicted.

use std::collections::BTreeSet;

const MIN_SLOTS: usize = 256;

#[derive(Clone, Copy)]
pub(crate) struct Item {
    pub hash: u64,
    pub bytes: u64,
}

/// Slots run from the bottom up. One with no bytes is spent.
#[derive(Default)]
pub(crate) struct Stack {
    slots: Vec<Item>,
    holes: BTreeSet<u32>,
    /// A Fenwick tree over the bytes of the slots.
    sums: Vec<u64>,
    total_bytes: u64,
}

impl Stack {
    pub fn is_out_of_slots(&self) -> bool {
        self.slots.len() == self.sums.len()
    }

    pub fn bytes_above(&self, slot: u32) -> u64 {
        let (mut end, mut bytes) = (slot as usize + 1, self.total_bytes);
        while end > 0 {
            bytes -= self.sums[end - 1];
            end &= end - 1;
        }
        bytes
    }

    pub fn vacate(&mut self, slot: u32) {
        self.holes.insert(slot);
    }

    /// There must be a slot left.
    pub fn push(&mut self, item: Item) -> u32 {
        let mut unplaced_bytes = item.bytes;
        while unplaced_bytes > 0
            && let Some(&hole) = self.holes.last()
        {
            let filled_bytes = unplaced_bytes.min(self.slots[hole as usize].bytes);
            self.change(hole as usize, -(filled_bytes as i64));
            unplaced_bytes -= filled_bytes;
            if self.slots[hole as usize].bytes == 0 {
                self.holes.pop_last();
            }
        }
        self.slots.push(Item { bytes: 0, ..item });
        self.change(self.slots.len() - 1, item.bytes as i64);
        self.slots.len() as u32 - 1
    }

    fn change(&mut self, slot: usize, bytes: i64) {
        self.slots[slot].bytes = self.slots[slot].bytes.wrapping_add_signed(bytes);
        self.total_bytes = self.total_bytes.wrapping_add_signed(bytes);
        let mut node = slot;
        while let Some(sum) = self.sums.get_mut(node) {
            *sum = sum.wrapping_add_signed(bytes);
            node |= node + 1;
        }
    }

    /// Drops spent slots and joins neighbouring holes. From the bottom up, `review` is told each
    /// item's hash, depth and new slot, and answers with its new bytes, or None to leave no trace.
    pub fn rebuild(&mut self, mut review: impl FnMut(u64, u64, u32) -> Option<u64>) {
        let Self { slots, holes, total_bytes: mut depth_bytes, .. } = std::mem::take(self);
        let mut holes = holes.into_iter().peekable();
        for (slot, item) in (0..).zip(slots) {
            let next = self.slots.len() as u32;
            depth_bytes -= item.bytes;
            if holes.next_if_eq(&slot).is_some() {
                match self.slots.last_mut() {
                    None => {} // With nothing below it, a hole holds nothing down.
                    Some(last) if self.holes.last() == Some(&(next - 1)) => {
                        last.bytes += item.bytes
                    }
                    Some(_) => {
                        self.holes.insert(next);
                        self.slots.push(item);
                    }
                }
            } else if item.bytes > 0
                && let Some(bytes) = review(item.hash, depth_bytes, next)
            {
                self.slots.push(Item { bytes, ..item });
            }
        }
        self.sum_slots();
    }

    fn sum_slots(&mut self) {
        let capacity = MIN_SLOTS.max(2 * self.slots.len());
        self.slots.reserve_exact(capacity - self.slots.len());
        self.sums = Vec::with_capacity(capacity);
        self.sums.extend(self.slots.iter().map(|item| item.bytes));
        self.total_bytes = self.sums.iter().sum();
        self.sums.resize(capacity, 0);
        for node in 0..capacity {
            let (bytes, parent) = (self.sums[node], node | (node + 1));
            if let Some(sum) = self.sums.get_mut(parent) {
                *sum += bytes;
            }
        }
    }
}
