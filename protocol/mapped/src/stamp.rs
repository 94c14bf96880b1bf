//! The word of shared memory that says whose a slab is.
//!
//! | Bits | Hold |
//! |---|---|
//! | 63 to 48 | the producer's run, which is never all zeros or all ones |
//! | 47 to 17 | the generation, which changes with the holder |
//! | 16 | whether the holder still has it |
//! | 15 to 0 | on a device, how many writes are under way |
//!
//! A punched hole reads as 0, which is nobody's.

use std::io;

use serde::{Deserialize, Serialize};

const RUN_SHIFT: u32 = 48;
const GENERATION_SHIFT: u32 = 17;
const GENERATION_MASK: u32 = (1 << 31) - 1;
const HELD: u64 = 1 << 16;
const WRITERS: u64 = HELD - 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp(pub u64);

impl Stamp {
    /// Left in the slabs of a producer that has died.
    pub const ORPHANED: Self = Self((u16::MAX as u64) << RUN_SHIFT);

    pub fn held(run: u16, generation: u32) -> Self {
        let generation = u64::from(generation & GENERATION_MASK);
        Self(u64::from(run) << RUN_SHIFT | generation << GENERATION_SHIFT | HELD)
    }

    pub fn run_after(earlier: u16) -> u16 {
        earlier % (u16::MAX - 1) + 1
    }

    pub fn run(self) -> u16 {
        (self.0 >> RUN_SHIFT) as u16
    }

    pub fn generation(self) -> u32 {
        (self.0 >> GENERATION_SHIFT) as u32 & GENERATION_MASK
    }

    pub fn writers(self) -> u16 {
        (self.0 & WRITERS) as u16
    }

    pub fn in_run(self, run: u16) -> Self {
        Self(self.0 & !Self::ORPHANED.0 | u64::from(run) << RUN_SHIFT)
    }

    pub fn revoked(self) -> Self {
        Self(self.0 & !HELD)
    }

    /// None if the count would leave its range.
    pub fn with_writers(self, more: i16) -> Option<Self> {
        Some(Self(self.0 & !WRITERS | u64::from(self.writers().checked_add_signed(more)?)))
    }

    pub fn is_held(self) -> bool {
        self.0 & HELD != 0
    }

    /// Whether the slab is still held by whoever was `given` that stamp.
    #[inline]
    pub fn confirms(self, given: Self) -> bool {
        self.0 & !WRITERS == given.0
    }

    /// Like [`Stamp::confirms`]. A producer's end is an error and not a revocation, because its
    /// next run may serve the same slab again.
    #[inline]
    pub fn verdict(self, given: Self) -> io::Result<bool> {
        match self.confirms(given) {
            false if self.0 != 0 && self.run() != given.run() => {
                Err(io::ErrorKind::ConnectionReset.into())
            }
            is_held => Ok(is_held),
        }
    }
}
