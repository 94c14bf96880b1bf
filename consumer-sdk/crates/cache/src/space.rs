//! Where values lie in the leased slabs.
//!
//! Each slab that joins gets a number that is never used again, and an address is that number
//! above an offset. A value is one run where a hole fits it, and is scattered over several
//! otherwise; one batched read fetches it either way.

use std::sync::Arc;
use std::time::Instant;

use ahash::AHashMap;
use memtrade_transport::{Link, PIECE_BYTES, Slab};
use memtrade_wire::SLAB_BYTES;
use memtrade_wire::frame::Extent;

use crate::free_list::{FreeList, Run};
use crate::index::Entry;

/// Values start on multiples of this, so that no hole is too small to use.
const GRAIN_BYTES: u32 = 16;
/// New values go to one producer for this long, so that its batches fill, and then to the next.
const TURN_BYTES: u64 = 1 << 20;
/// Roughly what one hole costs in the two trees of a free list.
const HOLE_BYTES: usize = 48;

/// The address of a value that is one run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Place(u64);

impl Place {
    pub const SCATTERED: Self = Self(u64::MAX);
    /// An entry has no place only while its value is being replaced.
    pub const NOWHERE: Self = Self(u64::MAX - 1);
}

pub(crate) struct HeldSlab {
    pub slab: Slab,
    pub used_bytes: u64,
    /// Set once it takes no new values. From that moment on, moving them off it may evict others.
    pub hurry_at: Option<Instant>,
    pub is_given_up: bool,
}

/// The open slabs of one grant.
struct Shelf {
    link: Arc<Link>,
    free: FreeList,
    capacity_bytes: u64,
}

/// The room behind links that accept writes now.
#[derive(Default)]
pub(crate) struct Room {
    pub free_bytes: u64,
    pub capacity_bytes: u64,
}

#[derive(Default)]
pub(crate) struct Space {
    slabs: AHashMap<u32, HeldSlab>,
    next_number: u32,
    shelves: Vec<Shelf>,
    allocated_bytes: u64,
    /// The runs of each scattered value, by version.
    scattered: AHashMap<u64, Box<[Run]>>,
}

impl Space {
    pub fn slabs(&self) -> impl ExactSizeIterator<Item = (u32, &HeldSlab)> {
        self.slabs.iter().map(|(&number, held)| (number, held))
    }

    pub fn add_slab(&mut self, slab: Slab) {
        let number = self.next_number;
        self.next_number += 1;
        if shelf_of(&mut self.shelves, &slab.link).is_none() {
            let link = slab.link.clone();
            self.shelves.push(Shelf { link, free: FreeList::default(), capacity_bytes: 0 });
        }
        let shelf = shelf_of(&mut self.shelves, &slab.link).expect("it was just added");
        shelf.free.give(whole_slab(number));
        shelf.capacity_bytes += u64::from(SLAB_BYTES);
        self.slabs
            .insert(number, HeldSlab { slab, used_bytes: 0, hurry_at: None, is_given_up: false });
    }

    /// Places nothing more on the slab. Its values can still be read.
    pub fn close_slab(&mut self, number: u32, hurry_at: Instant) {
        let Some(held) = self.slabs.get_mut(&number) else { return };
        if held.hurry_at.is_none() {
            let shelf = shelf_of(&mut self.shelves, &held.slab.link).expect("the slab was open");
            shelf.free.forget(whole_slab(number));
            shelf.capacity_bytes -= u64::from(SLAB_BYTES);
            self.shelves.retain(|shelf| shelf.capacity_bytes > 0);
        }
        held.hurry_at = Some(held.hurry_at.map_or(hurry_at, |known| known.min(hurry_at)));
    }

    /// Closes a slab that the cache itself wants to return.
    pub fn give_up_slab(&mut self, number: u32) {
        self.close_slab(number, Instant::now());
        self.slabs.entry(number).and_modify(|held| held.is_given_up = true);
    }

    pub fn remove_slab(&mut self, number: u32) -> Option<HeldSlab> {
        self.close_slab(number, Instant::now());
        self.slabs.remove(&number)
    }

    /// Frees every value at once.
    pub fn clear(&mut self) {
        self.scattered = AHashMap::new();
        self.shelves.iter_mut().for_each(|shelf| shelf.free = FreeList::default());
        for (&number, held) in &mut self.slabs {
            held.used_bytes = 0;
            if let Some(shelf) = open_shelf(&mut self.shelves, held) {
                shelf.free.give(whole_slab(number));
            }
        }
    }

    pub fn room(&self) -> Room {
        let usable = self.shelves.iter().filter(|shelf| shelf.link.accepts_writes());
        usable.fold(Room::default(), |room, shelf| Room {
            free_bytes: room.free_bytes + shelf.free.free_bytes(),
            capacity_bytes: room.capacity_bytes + shelf.capacity_bytes,
        })
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        let holes: usize = self.shelves.iter().map(|shelf| shelf.free.holes()).sum();
        let per_scattered_value = size_of::<(u64, Box<[Run]>)>() + 2 * size_of::<Run>();
        holes * HOLE_BYTES + self.scattered.len() * per_scattered_value
    }

    pub fn take_one_run(&mut self, sealed_bytes: u32) -> Option<Place> {
        let turn = (self.allocated_bytes / TURN_BYTES) as usize % self.shelves.len().max(1);
        let (earlier, later) = self.shelves.split_at_mut(turn);
        let mut usable = later.iter_mut().chain(earlier).filter(|it| it.link.accepts_writes());
        let run = usable.find_map(|shelf| shelf.free.take(footprint(sealed_bytes)))?;
        self.count_taken(run);
        Some(Place(run.start))
    }

    /// Takes the largest holes first, so that there are few runs.
    pub fn take_scattered(&mut self, sealed_bytes: u32, version: u64) -> Option<Place> {
        let (mut runs, mut wanted) = (Vec::new(), footprint(sealed_bytes));
        for shelf in self.shelves.iter_mut().filter(|shelf| shelf.link.accepts_writes()) {
            while wanted > 0
                && let Some(run) = shelf.free.take_up_to(wanted)
            {
                wanted -= run.length;
                runs.push(run);
            }
        }
        runs.iter().for_each(|&run| self.count_taken(run));
        if wanted > 0 {
            runs.into_iter().for_each(|run| self.give_back(run));
            return None;
        }
        self.scattered.insert(version, runs.into());
        Some(Place::SCATTERED)
    }

    pub fn free(&mut self, entry: &Entry) {
        match entry.place {
            Place::SCATTERED => {
                let runs = self.scattered.remove(&{ entry.version }).unwrap_or_default();
                runs.into_iter().for_each(|run| self.give_back(run));
            }
            Place::NOWHERE => {}
            Place(start) => self.give_back(Run { start, length: footprint(entry.sealed_bytes) }),
        }
    }

    fn count_taken(&mut self, run: Run) {
        self.allocated_bytes += u64::from(run.length);
        let held = self.slabs.get_mut(&number_of(run)).expect("holes lie in held slabs");
        held.used_bytes += u64::from(run.length);
    }

    fn give_back(&mut self, run: Run) {
        let Some(held) = self.slabs.get_mut(&number_of(run)) else { return };
        held.used_bytes -= u64::from(run.length);
        if let Some(shelf) = open_shelf(&mut self.shelves, held) {
            shelf.free.give(run);
        }
    }

    fn runs(&self, entry: &Entry) -> impl Iterator<Item = Run> {
        let (one, many) = match entry.place {
            Place::SCATTERED => (None, &*self.scattered[&{ entry.version }]),
            Place::NOWHERE => (None, &[][..]),
            Place(start) => (Some(Run { start, length: footprint(entry.sealed_bytes) }), &[][..]),
        };
        one.into_iter().chain(many.iter().copied())
    }

    /// The slab under each of the value's runs; None where it has been lost.
    pub fn slabs_under(&self, entry: &Entry) -> impl Iterator<Item = Option<&HeldSlab>> {
        self.runs(entry).map(|run| self.slabs.get(&number_of(run)))
    }

    /// Visits the value's pieces in order, each with its start in the value. None may be lost.
    pub fn for_each_piece(&self, entry: &Entry, mut visit: impl FnMut(&Arc<Link>, Extent, usize)) {
        let mut start = 0;
        for run in self.runs(entry) {
            let Slab { link, id, .. } = &self.slabs[&number_of(run)].slab;
            for within in (0..run.length).step_by(PIECE_BYTES) {
                let room = (run.length - within).min(PIECE_BYTES as u32);
                let length = room.min(entry.sealed_bytes - start);
                let extent = Extent { slab_id: *id, offset: run.start as u32 + within, length };
                visit(link, extent, start as usize);
                start += length;
            }
        }
    }
}

pub(crate) fn footprint(sealed_bytes: u32) -> u32 {
    sealed_bytes.max(1).next_multiple_of(GRAIN_BYTES)
}

fn whole_slab(number: u32) -> Run {
    Run { start: u64::from(number) << 32, length: SLAB_BYTES }
}

fn number_of(run: Run) -> u32 {
    (run.start >> 32) as u32
}

fn shelf_of<'a>(shelves: &'a mut [Shelf], link: &Arc<Link>) -> Option<&'a mut Shelf> {
    shelves.iter_mut().find(|shelf| Arc::ptr_eq(&shelf.link, link))
}

fn open_shelf<'a>(shelves: &'a mut [Shelf], held: &HeldSlab) -> Option<&'a mut Shelf> {
    shelf_of(shelves, &held.slab.link).filter(|_| held.hurry_at.is_none())
}
