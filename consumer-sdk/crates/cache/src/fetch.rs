//! Reads a batch of keys: plan under the lock, fetch and open without it, then check.
//!
//! While the lock is free, a value can be replaced and its place reused. Its tag then fails, as
//! it does when a producer lies. The index tells the two apart: if it still has the version that
//! was planned, nobody else has written there. Without tags, that check is made for every value.
//!
//! A value comes from the nearest place that has its version: the near cache, a write queue,
//! another read's fetch, or its producer.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use memtrade_lease::FailureReason;
use memtrade_transport::{Link, Read, read_all};
use memtrade_wire::frame::Extent;

use crate::cache::Core;
use crate::flights::Flight;
use crate::near::copy_if_it_fits;
use crate::store::Store;

/// A key that is replaced this often within one read is a miss.
const ATTEMPTS: usize = 4;
/// Few enough that what is warmed is still in the CPU's cache when it is used.
const WARM_KEYS: usize = 64;
/// A larger batch takes too long for the reader of one of its keys to wait for.
const FOLLOWED_BATCH_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reader {
    /// One of many threads, which share their fetches.
    Caller,
    /// A server's only thread, which has just looked its keys up and left out the repeats.
    Server,
    /// The cache itself. Its reads are neither counted nor make an entry recent.
    Keeper,
}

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
    /// Other reads can still join this one.
    is_leading: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum SlotState {
    #[default]
    Wanted,
    Planned,
    Following,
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
        self.slots.iter().map(|slot| Some((slot.version, self.value(slot)?)))
    }

    pub(crate) fn get(&self, number: usize) -> Option<&[u8]> {
        self.value(&self.slots[number])
    }

    fn value(&self, slot: &Slot) -> Option<&[u8]> {
        (slot.state == SlotState::Hit).then(|| &self.buffer[slot.start..][..slot.length])
    }

    fn slots_in(&mut self, state: SlotState) -> impl Iterator<Item = (usize, &mut Slot)> {
        self.slots.iter_mut().enumerate().filter(move |(_, slot)| slot.state == state)
    }

    /// Says what to fetch. A read that `may_share` can follow others, and be followed.
    fn plan(&mut self, store: &mut Store, keys: &[&[u8]], reader: Reader, may_share: bool) -> Plan {
        let is_use = reader != Reader::Keeper;
        let mut plan = Plan { buffer_bytes: self.buffer.len(), ..Plan::default() };
        plan.pieces.reserve(keys.len());
        for (number, slot) in self.slots_in(SlotState::Wanted) {
            if number % WARM_KEYS == 0 && keys.len() > 1 && reader != Reader::Server {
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
            *slot = Slot { state: SlotState::Planned, version, start, ..Slot::default() };
            if let Some(copy) = store.near.get(version, is_use) {
                (slot.state, slot.length) = (SlotState::Hit, copy.len());
                store.counts.local_hits += u64::from(is_use);
                plan.buffer_bytes += copy.len();
                plan.near.push((start, copy));
                continue;
            }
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
            } else if may_share {
                match store.flights.follow_or_lead(version) {
                    Some(flight) => {
                        plan.pieces.truncate(first_piece);
                        plan.following.push((number, flight));
                        slot.state = SlotState::Following;
                    }
                    None => slot.is_leading = true,
                }
            }
            slot.length = entry.sealed_bytes as usize;
            slot.missing_pieces = plan.pieces.len() - first_piece;
            plan.buffer_bytes += slot.length;
        }
        if keys.len() > 1 && !plan.is_brief() {
            // Keys that are repeated within this batch still make one fetch.
            self.close_flights(store, &mut plan);
        }
        plan
    }

    fn close_flights(&mut self, store: &mut Store, plan: &mut Plan) {
        for (number, slot) in self.slots.iter_mut().enumerate() {
            if std::mem::take(&mut slot.is_leading) {
                plan.followed.extend(store.flights.close(slot.version).map(|it| (number, it)));
            }
        }
    }

    /// Gives before it takes, so that two batches never wait for each other. Returns how many
    /// values came from other reads, and whether one of those was late.
    fn exchange(&mut self, plan: &Plan, deadline: Instant) -> (u64, bool) {
        for (number, flight) in &plan.followed {
            flight.land(self.value(&self.slots[*number]));
        }
        let (mut taken, mut is_late) = (0, false);
        for (number, flight) in &plan.following {
            let (slot, outcome) = (&mut self.slots[*number], flight.wait(deadline));
            is_late |= outcome.is_none();
            // A leader may have failed only because its own deadline was short.
            slot.state = SlotState::Wanted;
            if let Some(value) = outcome.flatten() {
                self.buffer[slot.start..][..value.len()].copy_from_slice(&value);
                (slot.state, slot.length) = (SlotState::Hit, value.len());
                taken += 1;
            }
        }
        (taken, is_late)
    }

    fn fetch(&mut self, plan: &Plan, deadline: Instant) {
        self.buffer.resize(plan.buffer_bytes, 0);
        for (start, copy) in &plan.near {
            self.buffer[*start..][..copy.len()].copy_from_slice(copy);
        }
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
    near: Vec<(usize, Arc<[u8]>)>,
    /// By slot: the flights that this read waits for, and those that wait for it.
    following: Vec<(usize, Arc<Flight>)>,
    followed: Vec<(usize, Arc<Flight>)>,
    buffer_bytes: usize,
}

impl Plan {
    /// A follower must not be held up by a stalled producer that it has no need of.
    fn is_brief(&self) -> bool {
        self.buffer_bytes <= FOLLOWED_BATCH_BYTES
            && self.pieces.iter().all(|piece| Arc::ptr_eq(&piece.link, &self.pieces[0].link))
    }
}

impl Core {
    /// `deadline` is told how many bytes are wanted.
    pub(crate) fn fetch(
        &self,
        keys: &[&[u8]],
        deadline: impl Fn(usize) -> Instant,
        reader: Reader,
    ) -> Values {
        let is_use = reader != Reader::Keeper;
        let mut values = Values { buffer: Vec::new(), slots: vec![Slot::default(); keys.len()] };
        let mut store = self.lock();
        for attempt in 0..ATTEMPTS {
            let may_share = attempt == 0 && reader != Reader::Server;
            let mut plan = values.plan(&mut store, keys, reader, may_share);
            drop(store);
            let deadline = deadline(plan.buffer_bytes);
            values.fetch(&plan, deadline);
            let copies = self.open_all(&mut values, if is_use { self.local_bytes } else { 0 });
            store = self.lock();
            settle(&mut values, &mut store, keys, &plan);
            for (number, copy) in copies {
                let (key, Slot { state, version, .. }) = (keys[number], values.slots[number]);
                if state == SlotState::Hit && store.find_version(key, version).is_some() {
                    store.near.keep_fetched(key, version, copy);
                }
            }
            values.close_flights(&mut store, &mut plan);
            if !(plan.following.is_empty() && plan.followed.is_empty()) {
                drop(store);
                let (taken, is_late) = values.exchange(&plan, deadline);
                self.pool.traffic.timeouts.fetch_add(u64::from(is_late), Relaxed);
                store = self.lock();
                store.counts.collapsed_reads += if is_use { taken } else { 0 };
            }
            if values.slots_in(SlotState::Wanted).next().is_none() || Instant::now() >= deadline {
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

    /// Returns, by slot, copies for a near cache of `local_bytes`.
    fn open_all(&self, values: &mut Values, local_bytes: u64) -> Vec<(usize, Arc<[u8]>)> {
        let (Values { buffer, slots }, mut copies) = (values, Vec::new());
        for (number, slot) in slots.iter_mut().enumerate() {
            if slot.state != SlotState::Planned {
                continue;
            }
            let sealed = &mut buffer[slot.start..][..slot.length];
            let is_whole = slot.missing_pieces == 0;
            let opened = is_whole.then(|| self.sealer.open(slot.version, sealed)).flatten();
            slot.length = opened.map_or(0, <[u8]>::len);
            slot.state = match opened {
                Some(_) if self.sealer.authenticates() => SlotState::Hit,
                _ => SlotState::Doubtful { is_open: opened.is_some() },
            };
            let copy = opened.and_then(|value| copy_if_it_fits(value, local_bytes));
            copies.extend(copy.map(|copy| (number, copy)));
        }
        copies
    }
}

/// Decides the doubtful slots. Those that must be read again become wanted.
fn settle(values: &mut Values, store: &mut Store, keys: &[&[u8]], plan: &Plan) {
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
}

/// A value that spans producers does not show which of them lied, so none is blamed for it.
fn blame<'a>(mut pieces: impl Iterator<Item = &'a Piece>) {
    if let Some(first) = pieces.next()
        && pieces.all(|piece| Arc::ptr_eq(&piece.link, &first.link))
    {
        first.link.fail(FailureReason::Corrupt);
    }
}
