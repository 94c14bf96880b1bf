//! Where things are on a device: a header of 2 MiB, then slabs. Each word has a cache line.

use memtrade_wire::SLAB_BYTES;

pub const SLAB: usize = SLAB_BYTES as usize;
pub const HEADER_BYTES: usize = 2 << 20;
const LINE_BYTES: usize = 64;

pub const MAGIC: u64 = u64::from_le_bytes(*b"memtrad1");
pub const MAGIC_AT: usize = 0;
/// A random number of the producer's, or 0 once it has left.
pub const OWNER_AT: usize = LINE_BYTES;
/// Keeps changing while the producer runs.
pub const PULSE_AT: usize = 2 * LINE_BYTES;
/// Tells one boot of the producer's machine from any other.
pub const BOOT_AT: usize = 3 * LINE_BYTES;
pub const RUN_AT: usize = 4 * LINE_BYTES;
/// How many stamps have been initialised.
pub const PLACES_AT: usize = 5 * LINE_BYTES;

pub const CELLS: usize = 1024;
const CELLS_AT: usize = 4096;
const STAMPS_AT: usize = CELLS_AT + CELLS * LINE_BYTES;
pub const MOST_PLACES: usize = (HEADER_BYTES - STAMPS_AT) / LINE_BYTES;

pub fn cell_offset(cell: usize) -> usize {
    CELLS_AT + cell % CELLS * LINE_BYTES
}

pub fn stamp_offset(place: usize) -> usize {
    STAMPS_AT + place * LINE_BYTES
}

#[derive(Debug, Clone, Copy)]
pub struct Layout {
    first_slab_at: usize,
    pub places: usize,
}

impl Layout {
    /// `alignment` is a power of two. Pages larger than a slab each hold a whole number of slabs.
    pub fn of(device_bytes: usize, alignment: usize) -> Self {
        let first_slab_at = alignment.clamp(HEADER_BYTES, SLAB);
        let places = (device_bytes.saturating_sub(first_slab_at) / SLAB).min(MOST_PLACES);
        Self { first_slab_at, places }
    }

    pub fn slab_offset(&self, place: usize) -> usize {
        self.first_slab_at + place * SLAB
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn slabs_are_aligned_and_fill_the_device(pages in 0..4096_usize, shift in 12..=30_u32) {
            let (device_bytes, alignment) = (pages << shift.max(20), 1 << shift);
            let layout = Layout::of(device_bytes, alignment);
            prop_assert!(stamp_offset(layout.places) <= layout.slab_offset(0));
            prop_assert_eq!(layout.slab_offset(0) % alignment.min(SLAB), 0);
            let end = layout.slab_offset(layout.places);
            prop_assert!(layout.places == 0 || end <= device_bytes);
            prop_assert!(layout.places == MOST_PLACES || end + SLAB > device_bytes);
        }
    }
}
