//! Sealed pages in local memory: those that rest in the pool, and those on their way elsewhere.

use crate::PAGE_BYTES;
use crate::frames::{Frames, Place, UNITS_PER_FRAME};

const UNIT_BYTES: usize = PAGE_BYTES / UNITS_PER_FRAME;
/// Room for pages in transit. A page keeps it until it is safe elsewhere.
pub(crate) const WINDOW_FRAMES: usize = 640;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    #[default]
    Resting,
    /// Queued for the producers.
    Leaving,
    /// With this many splits unanswered.
    Sending(u8),
    /// Queued for the spill file.
    Saving,
    /// The same, and then gives up its place in a stripe.
    Descending,
}

#[derive(Clone, Copy, Default)]
struct Stay {
    stage: Stage,
    /// It was written by the holder, and has not been anywhere else yet.
    is_new: bool,
}

pub(crate) struct Local {
    bytes: Box<[u8]>,
    frames: Frames,
    /// By first unit.
    stays: Vec<Stay>,
    pool_frames: usize,
    in_transit: usize,
    new_in_transit: usize,
}

impl Local {
    pub fn new(pool_frames: usize) -> Self {
        let frames = pool_frames + WINDOW_FRAMES;
        Self {
            bytes: vec![0; frames * PAGE_BYTES].into(),
            frames: Frames::new(frames),
            stays: vec![Stay::default(); frames * UNITS_PER_FRAME],
            pool_frames,
            in_transit: 0,
            new_in_transit: 0,
        }
    }

    pub fn empty_frames(&self) -> usize {
        self.frames.empty()
    }

    /// Whether the pool would be too full even once all that is in transit has gone.
    pub fn is_pool_overfull(&self) -> bool {
        self.pool_frames == 0 || self.frames.used() > self.pool_frames + self.in_transit
    }

    pub fn has_pages_in_transit(&self) -> bool {
        self.in_transit > 0
    }

    pub fn has_writes_in_transit(&self) -> bool {
        self.new_in_transit > 0
    }

    /// Needs an empty frame. The page is resting.
    pub fn put(&mut self, sealed: &[u8], is_new: bool) -> Place {
        let unit = self.frames.take(sealed.len().div_ceil(UNIT_BYTES)).expect("a frame is empty");
        self.bytes[unit * UNIT_BYTES..][..sealed.len()].copy_from_slice(sealed);
        self.stays[unit] = Stay { stage: Stage::Resting, is_new };
        Place::at(unit)
    }

    pub fn get(&self, place: Place, length: usize) -> &[u8] {
        &self.bytes[place.unit() * UNIT_BYTES..][..length]
    }

    pub fn free(&mut self, place: Place, length: usize) {
        self.set_stage(place, Stage::Resting);
        self.frames.free(place.unit(), length.div_ceil(UNIT_BYTES));
    }

    pub fn is_new(&self, place: Place) -> bool {
        self.stays[place.unit()].is_new
    }

    pub fn stage(&self, place: Place) -> Stage {
        self.stays[place.unit()].stage
    }

    pub fn set_stage(&mut self, place: Place, stage: Stage) {
        let stay = &mut self.stays[place.unit()];
        let change =
            isize::from(stay.stage == Stage::Resting) - isize::from(stage == Stage::Resting);
        stay.stage = stage;
        self.in_transit = self.in_transit.wrapping_add_signed(change);
        if stay.is_new {
            self.new_in_transit = self.new_in_transit.wrapping_add_signed(change);
        }
    }
}
