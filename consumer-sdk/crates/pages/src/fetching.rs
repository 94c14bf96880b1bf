//! Gathers one page's splits from whichever producers answer first.
//!
//! A split that fails its check is an erasure, and its producer is no longer trusted. Answers that
//! come after a fetch has ended carry an old serial number and touch nothing.

use std::ops::Range;
use std::time::Instant;

use memtrade_transport::{Answer, Task};

use crate::durability::Columns;
use crate::engine::Engine;
use crate::frames::Place;
use crate::{PAGE_BYTES, Page};

pub(crate) const FOR_READERS: Range<usize> = 0..64;
pub(crate) const FOR_PREFETCH: Range<usize> = 64..128;
pub(crate) const FOR_MOVER: Range<usize> = 128..192;
pub(crate) const FETCHES: usize = FOR_MOVER.end;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// Somebody waits, so a coded page is asked of one producer more than it needs.
    Demand,
    Background,
    /// Checks every split.
    Patrol,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    Idle,
    Waiting,
    Ready,
    Failed,
}

pub(crate) struct Fetch {
    pub page: u32,
    pub version: u64,
    pub urgency: Urgency,
    pub progress: Progress,
    /// Once ready, these start with the sealed bytes.
    pub splits: Box<[u8]>,
    pub plain: Box<Page>,
    place: Option<Place>,
    serial: u32,
    asked: Columns,
    awaited: Columns,
    arrived: Columns,
}

impl Fetch {
    pub fn new(splits: Box<[u8]>) -> Self {
        Self {
            page: 0,
            version: 0,
            urgency: Urgency::Background,
            progress: Progress::Idle,
            splits,
            plain: Box::new([0; PAGE_BYTES]),
            place: None,
            serial: 0,
            asked: 0,
            awaited: 0,
            arrived: 0,
        }
    }
}

impl Engine {
    pub fn start_fetch(&mut self, slot: usize, page: u32, urgency: Urgency, now: Instant) {
        let (entry, fetch) = (&self.table[page], &mut self.fetches[slot]);
        (fetch.page, fetch.version, fetch.place) = (page, entry.version, entry.remote);
        (fetch.urgency, fetch.progress) = (urgency, Progress::Waiting);
        (fetch.asked, fetch.awaited, fetch.arrived) = (0, 0, 0);
        fetch.serial = fetch.serial.wrapping_add(1);
        self.pursue(slot, now);
    }

    /// The place that is being fetched from, unless the page has been written or moved since.
    fn standing_place(&self, slot: usize) -> Option<Place> {
        let fetch = &self.fetches[slot];
        let entry = &self.table[fetch.page];
        fetch.place.filter(|_| (entry.version, entry.remote) == (fetch.version, fetch.place))
    }

    /// Asks further producers in place of those that have failed or are late.
    pub fn pursue(&mut self, slot: usize, now: Instant) {
        if self.fetches[slot].progress != Progress::Waiting {
            return;
        }
        let Some(place) = self.standing_place(slot) else {
            return self.fetches[slot].progress = Progress::Failed;
        };
        let (layout, lateness) = (self.remote.layout, self.remote.lateness);
        let fetch = &mut self.fetches[slot];
        let (entry, stripe) = (&self.table[fetch.page], self.remote.stripe_of(place));
        let (order, number) = (stripe.order, self.remote.number_of(place));
        let current = entry.held & stripe.condition.reachable;
        let unasked = self.remote.readable(entry) & !fetch.asked;
        let wanted = match fetch.urgency {
            Urgency::Patrol => layout.width,
            Urgency::Demand if layout.is_coded() => layout.needed + 1,
            _ => layout.needed,
        };
        let mut prompt = fetch.arrived.count_ones() as usize;
        // First count those that may still answer in time, then ask the prompt, then the late.
        for (columns, may_be_late) in [(fetch.awaited, false), (unasked, false), (unasked, true)] {
            for column in order[..layout.width].iter().map(|&column| usize::from(column)) {
                let bit = 1 << column;
                if columns & bit == 0 || prompt >= if may_be_late { layout.needed } else { wanted }
                {
                    continue;
                }
                let seats = self.remote.stripes[number].columns[column];
                let Some(seat) = (if current & bit != 0 { seats.current } else { seats.former })
                else {
                    continue;
                };
                let extent = self.remote.extent(seat, place, entry.sealed_bytes());
                let Some(channel) = self.remote.channel(seat) else { continue };
                let is_late = channel.is_late(now, lateness);
                if fetch.asked & bit == 0 && is_late == may_be_late && channel.has_room(now) {
                    channel.read(extent, mark(slot, column, fetch.serial));
                    fetch.asked |= bit;
                    fetch.awaited |= bit;
                }
                prompt += usize::from(fetch.awaited & bit != 0 && !is_late && !may_be_late);
            }
        }
        let is_over = fetch.urgency == Urgency::Patrol && fetch.awaited == 0;
        if is_over || !layout.suffice(fetch.arrived | fetch.awaited | unasked) {
            fetch.progress = Progress::Failed;
        }
    }

    pub fn take_split(&mut self, peer: usize, task: Task, answer: Answer<'_>) {
        let (slot, column, serial) = unmark(task.mark);
        let place = self.standing_place(slot);
        let (fetch, bit) = (&mut self.fetches[slot], 1 << column);
        if let Answer::Done(split) = answer {
            self.counts.received_bytes += split.len() as u64;
        }
        if fetch.serial != serial || fetch.progress != Progress::Waiting {
            return;
        }
        fetch.awaited &= !bit;
        let (split, place) = match (answer, place) {
            (Answer::Done(split), Some(place)) => (split, place),
            (Answer::Throttled, _) => return fetch.asked &= !bit,
            _ => return,
        };
        let (layout, seal) = (self.remote.layout, self.table[fetch.page].seal());
        let is_sound = if layout.is_coded() {
            self.codec.split_tag(seal.version, column, split)
                == *self.table.split_tag(fetch.page, column)
        } else {
            self.codec.open(seal, split, &mut fetch.plain)
        };
        self.remote.peers[peer].iter_mut().for_each(|peer| peer.is_spoiling = !is_sound);
        if !is_sound {
            let page = fetch.page;
            return self.note_corruption(page, place, peer);
        }
        fetch.arrived |= bit;
        fetch.splits[self.erasure.span(column, seal.length.into())].copy_from_slice(split);
        if fetch.urgency != Urgency::Patrol && layout.suffice(fetch.arrived) {
            let is_open = !layout.is_coded()
                || self.erasure.join(&mut fetch.splits, fetch.arrived, seal.length.into())
                    && self.codec.open(seal, &fetch.splits, &mut fetch.plain);
            fetch.progress = if is_open { Progress::Ready } else { Progress::Failed };
        }
    }

    fn note_corruption(&mut self, page: u32, place: Place, peer: usize) {
        self.counts.corrupt_splits += 1;
        let (current, former) = self.remote.stripe_of(place).select(|seat| seat.peer == peer);
        self.remote.strike(&mut self.table[page], current, former);
        self.remote.peers[peer].iter_mut().for_each(|peer| peer.is_corrupt = true);
    }
}

fn mark(slot: usize, column: usize, serial: u32) -> u64 {
    u64::from(serial) << 32 | (slot << 8 | column) as u64
}

fn unmark(mark: u64) -> (usize, usize, u32) {
    (mark as u32 as usize >> 8, usize::from(mark as u8), (mark >> 32) as u32)
}
