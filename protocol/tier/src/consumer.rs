//! The consumer's half of a tier.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use memtrade_wire::frame::{Extent, Outcome};

/// Puts a question to the producer's [`crate::Session`], and waits for its answer.
pub trait Ask {
    fn ask(&mut self, question: &[u8]) -> io::Result<Vec<u8>>;

    /// For any waiting of the tier's own.
    fn deadline(&self) -> Instant;
}

/// The way to one grant. It holds what the grant's lanes share.
pub trait Route: Send + Sync {
    /// Succeeds only once the tier has been seen to work. No batch will have more than `most_bytes`.
    /// An error names the cause and a remedy.
    fn open_lane(&self, producer: &mut dyn Ask, most_bytes: usize) -> io::Result<Box<dyn Lane>>;
}

/// At most a frame's worth of extents, all in bounds and in slabs that the lane has entered.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub extents: &'a [Extent],
    /// The bytes to write, in order. None for a read.
    pub data: Option<&'a [u8]>,
}

/// One connection's access to the slabs, one batch at a time. After any error it is dropped.
///
/// Starting and finishing neither block nor allocate.
pub trait Lane: Send {
    fn has_entered(&self, slab_id: u32) -> bool;

    /// Gains access to a slab. False if the producer no longer has it.
    fn enter(&mut self, slab_id: u32, producer: &mut dyn Ask) -> io::Result<bool>;

    fn start(&mut self, batch: Batch<'_>) -> io::Result<()>;

    fn is_finished(&mut self) -> io::Result<bool>;

    /// Of a finished batch: an outcome for each extent and, for a read, a private copy of those
    /// that are `Ok`, made while the slab was still the grant's.
    fn results(&self) -> (&[Outcome], &[u8]);

    /// Once [`Lane::is_finished`] has said no, this becomes readable when it is worth asking again.
    /// None if batches finish at once.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
}
