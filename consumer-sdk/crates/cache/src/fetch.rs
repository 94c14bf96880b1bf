//! Reads a batch of keys: plan under the lock, fetch and open without it, then check.
//!
//! While the lock is free, a value can be replaced and its place reused. Its tag then fails, as
//! it does when a producer lies. The index tells the two apart: if it still has the version that
//! was planned, nobody else has written there. Without tags, that check is made for every value.

use std::sync::Arc;
use std::time::Instant;

use memtrade_lease::FailureReason;
use memtrade_transport::{Link, Read, read_all};
use memtrade_wire::frame::Extent;

use crate::cache::Core;
use crate::store::Store;

/// A key that is replaced this often within one read is a miss.
const ATTEMPTS: usize = 4;
/// Few enough that what is warmed is still in the CPU's cache when it is used.
const WARM_KEYS: usize = 64;

/// The values of a batch, in one buffer.
#[derive(Default)]
pub struct Values {
    buffer: Vec<u8>,
    slots: Vec<Slot>,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    state: SlotState,
    version: u64,
    start: usize,
    length: usize,
    missing_pieces: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum SlotState {
    #[default]
    Wanted,
    Planned,
    Doubtful {
        is_open: bool,
    },
    Hit,
    Miss,
}

struct Piece {
    link: Arc<Link>,
    extent: Extent,
    slot: usize,
    start: usize,
}

impl Values {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Option<&[u8]>> {
        self.versioned().map(|found| found.map(|(_, value)| value))
    }

    pub(crate) fn versioned(&self) -> impl ExactSizeIterator<Item = Option<(u64, &[u8])>> {
        self.slots.iter().map(|slot| {
            let is_hit = slot.state == SlotState::Hit;
            is_hit.then(|| (slot.version, &self.buffer[slot.start..][..slot.length]))
        })
    }

    fn slots_in(&mut self, state: SlotState) -> impl Iterator<Item = (usize, &mut Slot)> {
        self.slots.iter_mut().enumerate().filter(move |(_, slot)| slot.state == state)
    }

    /// Says what to fetch. Values that are still queued for writing are copied from there.
    fn plan(&mut self, store: &mut Store, keys: &[&[u8]], is_use: bool) -> Plan {
        let mut plan = Plan { buffer_bytes: self.buffer.len(), ..Plan::default() };
        plan.pieces.reserve(keys.len());
        for (number, slot) in self.slots_in(SlotState::Wanted) {
            if number % WARM_KEYS == 0 && keys.len() > 1 {
                store.index.warm(&keys[number..keys.len().min(number + WARM_KEYS)]);
            }
            let Some(position) = store.find_live(keys[number]) else {
                slot.state = SlotState::Miss;
                continue;
            };
            if is_use {
                store.touch(position);
            }
            let (entry, first_piece) = (store.index.entry(position), plan.pieces.len());
            let (version, start) = (entry.version, plan.buffer_bytes);
            store.space.for_each_piece(entry, |link, extent, within| {
                plan.pieces.push(Piece {
                    link: link.clone(),
                    extent,
                    slot: number,
                    start: start + within,
                });
            });
            let mut by_link =
                plan.pieces[first_piece..].chunk_by(|a, b| Arc::ptr_eq(&a.link, &b.link));
            if let Some(sealed) = by_link.find_map(|on| on[0].link.unacknowledged(version)) {
                plan.pieces.truncate(first_piece);
                plan.queued.push((start, sealed));
            }
            let (length, missing_pieces) =
                (entry.sealed_bytes as usize, plan.pieces.len() - first_piece);
            *slot = Slot { state: SlotState::Planned, version, start, length, missing_pieces };
            plan.buffer_bytes += length;
        }
        plan
    }

    fn fetch(&mut self, plan: &Plan, deadline: Instant) {
        self.buffer.resize(plan.buffer_bytes, 0);
        for (start, sealed) in &plan.queued {
            self.buffer[*start..][..sealed.len()].copy_from_slice(sealed);
        }
        let pieces = plan.pieces.iter().enumerate();
        let mut reads: Vec<Read<'_>> = pieces
            .map(|(destination, piece)| Read {
                link: &piece.link,
                extent: piece.extent,
                destination,
            })
            .collect();
        read_all(&mut reads, deadline, |read, bytes| {
            let piece = &plan.pieces[read.destination];
            self.buffer[piece.start..][..bytes.len()].copy_from_slice(bytes);
            self.slots[piece.slot].missing_pieces -= 1;
        });
    }
}

#[derive(Default)]
struct Plan {
    pieces: Vec<Piece>,
    queued: Vec<(usize, Arc<Vec<u8>>)>,
    buffer_bytes: usize,
}

impl Core {
    /// `deadline` is told how many bytes are wanted. `is_use` is false for the cache's own reads,
    /// which are neither counted nor make an entry recent.
    pub(crate) fn fetch(
        &self,
        keys: &[&[u8]],
        deadline: impl Fn(usize) -> Instant,
        is_use: bool,
    ) -> Values {
        let mut values = Values { buffer: Vec::new(), slots: vec![Slot::default(); keys.len()] };
        let mut store = self.lock();
        for _ in 0..ATTEMPTS {
            let plan = values.plan(&mut store, keys, is_use);
            drop(store);
            let deadline = deadline(plan.buffer_bytes);
            values.fetch(&plan, deadline);
            self.open_all(&mut values);
            store = self.lock();
            if !settle(&mut values, &mut store, keys, &plan) || Instant::now() >= deadline {
                break;
            }
        }
        if is_use {
            let hits = values.slots_in(SlotState::Hit).count() as u64;
            store.counts.hits += hits;
            store.counts.misses += keys.len() as u64 - hits;
            for (key, slot) in keys.iter().zip(&values.slots) {
                store.estimate_read(key, slot.state == SlotState::Hit);
            }
        }
        values
    }

    fn open_all(&self, Values { buffer, slots }: &mut Values) {
        for slot in slots.iter_mut().filter(|slot| slot.state == SlotState::Planned) {
            let sealed = &mut buffer[slot.start..][..slot.length];
            let is_whole = slot.missing_pieces == 0;
            let opened = is_whole.then(|| self.sealer.open(slot.version, sealed)).flatten();
            slot.length = opened.map_or(0, <[u8]>::len);
            slot.state = match opened {
                Some(_) if self.sealer.authenticates() => SlotState::Hit,
                _ => SlotState::Doubtful { is_open: opened.is_some() },
            };
        }
    }
}

/// Decides the doubtful slots, and returns whether any must be read again.
fn settle(values: &mut Values, store: &mut Store, keys: &[&[u8]], plan: &Plan) -> bool {
    for (number, slot) in values.slots.iter_mut().enumerate() {
        let SlotState::Doubtful { is_open } = slot.state else { continue };
        slot.state = match store.find_version(keys[number], slot.version) {
            None => SlotState::Wanted,
            Some(_) if is_open => SlotState::Hit,
            Some(_) if slot.missing_pieces > 0 => SlotState::Miss,
            Some(position) => {
                store.remove(position);
                store.counts.integrity_failures += 1;
                blame(plan.pieces.iter().filter(|piece| piece.slot == number));
                SlotState::Miss
            }
        };
    }
    values.slots_in(SlotState::Wanted).next().is_some()
}

/// A value that spans producers does not show which of them lied, so none is blamed for it.
fn blame<'a>(mut pieces: impl Iterator<Item = &'a Piece>) {
    if let Some(first) = pieces.next()
        && pieces.all(|piece| Arc::ptr_eq(&piece.link, &first.link))
    {
        first.link.fail(FailureReason::Corrupt);
    }
}
