//! Serves a batch of reads from the fastest tier that has each page, and prefetches behind it.

use std::time::Instant;

use crate::engine::Engine;
use crate::fetching::{FOR_PREFETCH, FOR_READERS, Progress, Urgency};
use crate::{PAGE_BYTES, Page, PageError};

/// One bit for each page of a batch.
pub(crate) type Wanted = u64;
pub(crate) const BATCH_PAGES: usize = Wanted::BITS as usize;
/// The most that one batch prefetches, so that it cannot push out its own.
const PREFETCH_PAGES: usize = 32;

static ZEROS: Page = [0; PAGE_BYTES];

pub(crate) fn each_wanted(wanted: Wanted) -> impl Iterator<Item = usize> {
    let rests = std::iter::successors(Some(wanted), |rest| Some(rest & rest.wrapping_sub(1)));
    rests.take_while(|&rest| rest != 0).map(|rest| rest.trailing_zeros() as usize)
}

impl Engine {
    /// Delivers the `wanted` of `pages`, and returns those whose producers cannot be reached now.
    pub fn read(
        &mut self,
        pages: &[u32],
        wanted: Wanted,
        deliver: &mut impl FnMut(usize, Result<&Page, PageError>),
    ) -> Wanted {
        self.receive();
        let remote = each_wanted(wanted).filter(|&index| {
            let entry = &self.table[pages[index]];
            entry.local.is_none() && self.remote.can_read(entry)
        });
        let remote = remote.fold(0, |remote, index| remote | 1 << index);
        let fetched = if remote == 0 { 0 } else { self.read_remote(pages, remote, deliver) };
        let mut unreachable = 0;
        for index in each_wanted(wanted & !fetched) {
            match self.read_here(pages[index]) {
                Err(PageError::Unreachable) => unreachable |= 1 << index,
                outcome => deliver(index, outcome),
            }
        }
        unreachable
    }

    fn read_here(&mut self, page: u32) -> Result<&Page, PageError> {
        let entry = self.table[page];
        if entry.is_zeros() {
            return Ok(&ZEROS);
        }
        let pooled = entry.local.map(|place| self.local.get(place, entry.sealed_bytes()));
        if pooled.is_some_and(|sealed| self.codec.open(entry.seal(), sealed, &mut self.plain)) {
            self.counts.pool_reads += 1;
        } else if self.read_disk(page) {
            self.counts.disk_reads += 1;
        } else {
            return Err(if self.table[page].is_lost() {
                PageError::Lost
            } else {
                PageError::Unreachable
            });
        }
        Ok(&self.plain)
    }

    /// Leaves the page in `plain`, and its sealed bytes at the start of `splits`.
    pub fn read_disk(&mut self, page: u32) -> bool {
        let entry = &mut self.table[page];
        let Some(spill) = self.spill.as_mut().filter(|_| entry.is_on_disk) else { return false };
        let Ok(sealed) = spill.read(page) else {
            self.counts.disk_errors += 1;
            return false;
        };
        self.splits[..PAGE_BYTES].copy_from_slice(sealed);
        entry.is_on_disk = self.codec.open(entry.seal(), sealed, &mut self.plain);
        self.counts.disk_errors += u64::from(!entry.is_on_disk);
        entry.is_on_disk
    }

    /// Returns those that it has delivered.
    fn read_remote(
        &mut self,
        pages: &[u32],
        wanted: Wanted,
        deliver: &mut impl FnMut(usize, Result<&Page, PageError>),
    ) -> Wanted {
        let mut now = Instant::now();
        // A silent producer breaks its channel sooner. This is for one that only throttles.
        let deadline = now + 2 * self.timeout;
        let slots = self.start_reads(pages, wanted, now);
        let (mut awaited, mut delivered) = (wanted, 0);
        loop {
            for index in each_wanted(awaited) {
                let slot = usize::from(slots[index]);
                self.pursue(slot, now);
                let fetch = &mut self.fetches[slot];
                match fetch.progress {
                    Progress::Waiting if now < deadline => continue,
                    Progress::Ready => {
                        deliver(index, Ok(&fetch.plain));
                        delivered |= 1 << index;
                        self.counts.remote_reads += 1;
                        self.counts.prefetch_hits += u64::from(FOR_PREFETCH.contains(&slot));
                    }
                    _ => {}
                }
                (fetch.progress, fetch.urgency) = (Progress::Idle, Urgency::Background);
                awaited &= !(1 << index);
            }
            if awaited == 0 {
                return delivered;
            }
            self.exchange();
            now = Instant::now();
        }
    }

    /// The slot that each page will arrive in.
    fn start_reads(&mut self, pages: &[u32], wanted: Wanted, now: Instant) -> [u8; BATCH_PAGES] {
        let mut slots = [0; BATCH_PAGES];
        let (mut likely, mut likely_count) = ([0; PREFETCH_PAGES], 0);
        for (index, page) in each_wanted(wanted).map(|index| (index, pages[index])) {
            let is_unclaimed = |&slot: &usize| self.fetches[slot].urgency != Urgency::Demand;
            let slot = if let Some(slot) = self.prefetched(page).filter(is_unclaimed) {
                self.fetches[slot].urgency = Urgency::Demand;
                self.prefetcher.iter_mut().for_each(|prefetcher| prefetcher.note_hit(page));
                slot
            } else {
                let next = self.prefetcher.iter_mut().flat_map(|it| it.note_miss(page));
                for next in next.filter(|next| !pages.contains(next)) {
                    likely[likely_count % PREFETCH_PAGES] = next;
                    likely_count += 1;
                }
                // A lone page's spare split is asked for just after the ones that it needs.
                let at_first =
                    if wanted.is_power_of_two() { Urgency::Background } else { Urgency::Demand };
                let slot = FOR_READERS.start + index;
                self.start_fetch(slot, page, at_first, now);
                self.fetches[slot].urgency = Urgency::Demand;
                slot
            };
            slots[index] = slot as u8;
        }
        // What is waited for goes first, in a frame of its own.
        self.remote.send();
        likely.iter().take(likely_count).for_each(|&page| self.prefetch(page, now));
        slots
    }

    fn prefetched(&self, page: u32) -> Option<usize> {
        let version = self.table[page].version;
        let found = self.fetches[FOR_PREFETCH].iter().position(|fetch| {
            fetch.version == version
                && matches!(fetch.progress, Progress::Waiting | Progress::Ready)
        });
        found.map(|index| FOR_PREFETCH.start + index)
    }

    fn prefetch(&mut self, page: u32, now: Instant) {
        let entry = (page < self.table.pages()).then(|| &self.table[page]);
        let is_remote = entry.is_some_and(|it| it.local.is_none() && self.remote.can_read(it));
        if !is_remote || self.prefetched(page).is_some() {
            return;
        }
        // The oldest makes way, unless this batch is waiting for it.
        let slot = FOR_PREFETCH.start + self.next_prefetch;
        self.next_prefetch = (self.next_prefetch + 1) % FOR_PREFETCH.len();
        if self.fetches[slot].urgency != Urgency::Demand {
            self.start_fetch(slot, page, Urgency::Background, now);
            self.counts.prefetched_pages += 1;
        }
    }
}
