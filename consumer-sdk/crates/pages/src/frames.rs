//! Packs compressed pages into frames that each hold one whole page.
//!
//! A page lies within one frame. So while there are as many frames as pages, there is always an
//! empty one for the next, and nothing ever needs compacting.

use std::num::NonZeroU32;

pub(crate) const UNITS_PER_FRAME: usize = 8;

/// The first unit of a page. It counts from one, so that an index of zeros places nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Place(NonZeroU32);

impl Place {
    pub fn at(unit: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(unit as u32))
    }

    pub fn unit(self) -> usize {
        self.0.get() as usize - 1
    }
}

pub(crate) struct Frames {
    /// For each frame, a bit for each unit in use.
    taken: Vec<u8>,
    /// The frames whose longest free run is 0, 1, ... 8 units.
    by_room: [FrameSet; UNITS_PER_FRAME + 1],
}

impl Frames {
    pub fn new(count: usize) -> Self {
        let mut by_room = std::array::from_fn(|_| FrameSet::with_room_for(count));
        (0..count).for_each(|frame| by_room[UNITS_PER_FRAME].insert(frame));
        Self { taken: vec![0; count], by_room }
    }

    pub fn empty(&self) -> usize {
        self.by_room[UNITS_PER_FRAME].count
    }

    pub fn used(&self) -> usize {
        self.taken.len() - self.empty()
    }

    pub fn fits(&self, units: usize) -> bool {
        self.by_room[units..].iter().any(|frames| frames.count > 0)
    }

    /// The first unit of a run in the fullest frame that has one.
    pub fn take(&mut self, units: usize) -> Option<usize> {
        let frame = self.by_room[units..].iter_mut().find_map(FrameSet::first)?;
        let is_free = |&start: &usize| self.taken[frame] & run(start, units) == 0;
        let start = (0..=UNITS_PER_FRAME - units).find(is_free).expect("the frame has room");
        self.set(frame, self.taken[frame] | run(start, units));
        Some(frame * UNITS_PER_FRAME + start)
    }

    pub fn free(&mut self, unit: usize, units: usize) {
        let frame = unit / UNITS_PER_FRAME;
        self.set(frame, self.taken[frame] & !run(unit % UNITS_PER_FRAME, units));
    }

    fn set(&mut self, frame: usize, taken: u8) {
        self.by_room[longest_free_run(self.taken[frame])].remove(frame);
        self.by_room[longest_free_run(taken)].insert(frame);
        self.taken[frame] = taken;
    }
}

fn run(start: usize, units: usize) -> u8 {
    u8::MAX >> (UNITS_PER_FRAME - units) << start
}

fn longest_free_run(taken: u8) -> usize {
    let shortened = std::iter::successors(Some(!taken), |free| Some(free & free << 1));
    shortened.take_while(|&free| free != 0).count()
}

struct FrameSet {
    words: Vec<u64>,
    count: usize,
    /// Every word before this one is zero.
    first_word: usize,
}

impl FrameSet {
    fn with_room_for(frames: usize) -> Self {
        Self { words: vec![0; frames.div_ceil(64)], count: 0, first_word: 0 }
    }

    fn insert(&mut self, frame: usize) {
        self.words[frame / 64] |= 1 << (frame % 64);
        self.first_word =
            if self.count == 0 { frame / 64 } else { self.first_word.min(frame / 64) };
        self.count += 1;
    }

    fn remove(&mut self, frame: usize) {
        self.words[frame / 64] &= !(1 << (frame % 64));
        self.count -= 1;
    }

    fn first(&mut self) -> Option<usize> {
        if self.count == 0 {
            return None;
        }
        self.first_word += self.words[self.first_word..].iter().position(|&word| word != 0)?;
        Some(self.first_word * 64 + self.words[self.first_word].trailing_zeros() as usize)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PAGES: usize = 70;

    proptest! {
        #[test]
        fn as_many_frames_as_pages_always_suffice_and_never_overlap(
            writes in prop::collection::vec((0..PAGES, 0..=UNITS_PER_FRAME), 0..600),
        ) {
            let mut frames = Frames::new(PAGES);
            let mut owners = [None; PAGES * UNITS_PER_FRAME];
            for (page, units) in writes {
                if let Some(start) = owners.iter().position(|&owner| owner == Some(page)) {
                    let held = owners.iter().filter(|&&owner| owner == Some(page)).count();
                    frames.free(start, held);
                    owners[start..][..held].fill(None);
                }
                if units > 0 {
                    let start = frames.take(units).expect("a frame is free");
                    prop_assert!(owners[start..][..units].iter().all(Option::is_none));
                    owners[start..][..units].fill(Some(page));
                }
            }
            let in_use = owners.chunks(UNITS_PER_FRAME).filter(|it| it.iter().any(Option::is_some));
            prop_assert_eq!(frames.used(), in_use.count());
        }
    }

    #[test]
    fn small_pages_share_frames() {
        let mut frames = Frames::new(4);
        let starts = [5, 8, 1, 2, 4, 4].map(|units| frames.take(units).unwrap());
        assert_eq!((starts, frames.used()), ([0, 8, 5, 6, 16, 20], 3));
    }
}
