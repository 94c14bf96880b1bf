//! Reads on the caller's thread: one send and one receive per producer, all producers at once.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use memtrade_wire::WireError;
use memtrade_wire::frame::{Extent, Kind, MAX_COUNT, MAX_DATA_BYTES};

use crate::connection::{Connection, Endpoint, Reply, TransportError, remaining};
use crate::link::Link;

/// One extent, of at most [`crate::PIECE_BYTES`], to fetch.
pub struct Read<'a> {
    pub link: &'a Link,
    pub extent: Extent,
    /// The caller's own mark, handed back with the bytes.
    pub destination: usize,
}

/// Calls `deliver` for each read that succeeds by the deadline, in no particular order.
pub fn read_all(
    reads: &mut [Read<'_>],
    deadline: Instant,
    mut deliver: impl FnMut(&Read<'_>, &[u8]),
) {
    // Every caller claims connections in this one order, so none can deadlock with another.
    reads.sort_by_key(|read| std::ptr::from_ref(read.link));
    let mut errands: Vec<Errand<'_>> = reads
        .chunk_by(|one, other| std::ptr::eq(one.link, other.link))
        .filter_map(|reads| Errand::start(reads, deadline))
        .collect();
    while !errands.is_empty() {
        errands.retain_mut(Errand::send);
        errands.retain_mut(|errand| errand.receive(&mut deliver));
        if let Some(wait) = errands.iter().map(|errand| errand.throttle).min() {
            std::thread::sleep(wait);
        }
        errands.retain(|_| Instant::now() < deadline);
    }
}

/// What is left to read from one link.
struct Errand<'a> {
    link: &'a Link,
    reads: &'a [Read<'a>],
    connection: Option<Connection>,
    /// An idle connection may have been closed by something in between, so it gets a second try.
    may_retry: bool,
    in_flight: usize,
    throttle: Duration,
    attempted_at: Instant,
    deadline: Instant,
}

impl<'a> Errand<'a> {
    fn start(reads: &'a [Read<'a>], deadline: Instant) -> Option<Self> {
        let link = reads.first().filter(|read| read.link.is_up())?.link;
        let claimed = link.claim_reader(deadline).inspect_err(|error| link.note_error(error));
        let connection = claimed.ok()?;
        Some(Self {
            link,
            reads,
            may_retry: connection.is_some(),
            connection,
            in_flight: 0,
            throttle: Duration::ZERO,
            attempted_at: deadline,
            deadline,
        })
    }

    /// Like `receive`, returns whether there is more to do.
    fn send(&mut self) -> bool {
        self.attempted_at = Instant::now();
        self.try_send().map_or_else(|error| self.recover(&error), |()| true)
    }

    fn try_send(&mut self) -> Result<(), TransportError> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            none => none.insert(self.link.connect(0, self.deadline)?),
        };
        let mut frame_bytes = 0;
        let fits = |read: &&Read<'_>| {
            frame_bytes += read.extent.length as usize;
            frame_bytes <= MAX_DATA_BYTES
        };
        self.in_flight = self.reads.iter().take(MAX_COUNT).take_while(fits).count();
        let extents = self.reads[..self.in_flight].iter().map(|read| read.extent);
        connection.send(Kind::Read, extents, [], self.deadline)
    }

    fn receive(&mut self, deliver: &mut impl FnMut(&Read<'_>, &[u8])) -> bool {
        let Some(connection) = &mut self.connection else { return true };
        self.throttle = Duration::ZERO;
        match connection.receive(self.deadline, |notice| self.link.take_notice(notice)) {
            Ok(Reply::Done(mut results)) => {
                let (answered, rest) = self.reads.split_at(self.in_flight);
                for read in answered {
                    match results.take(read.extent.length as usize) {
                        Some(bytes) => deliver(read, bytes),
                        None => self.link.note_slab_gone(read.extent.slab_id),
                    }
                }
                self.link.note_read(true);
                self.reads = rest;
                !rest.is_empty()
            }
            Ok(Reply::Throttled(wait)) => {
                self.link.traffic.throttled.fetch_add(1, Relaxed);
                self.throttle = wait;
                remaining(self.deadline).is_ok_and(|left| wait < left)
            }
            Err(error) => self.recover(&error),
        }
    }

    fn recover(&mut self, error: &TransportError) -> bool {
        self.connection = None;
        self.link.note_error(error);
        let has_timed_out = matches!(error, TransportError::TimedOut);
        if !has_timed_out && std::mem::take(&mut self.may_retry) && self.link.is_up() {
            return true;
        }
        // A caller's short deadline is not the producer's fault, and an outage that the link's
        // own thread has seen too may still pass.
        let had_time = !has_timed_out || self.attempted_at.elapsed() > self.link.patience / 2;
        if had_time && self.link.is_up() {
            self.link.note_read(false);
        }
        false
    }
}

impl Drop for Errand<'_> {
    fn drop(&mut self) {
        self.link.return_reader(self.connection.take());
    }
}

/// The bytes exactly as the producer holds them, over a connection of their own.
pub fn read_raw(
    endpoint: &Endpoint,
    mut wanted: Extent,
    deadline: Instant,
) -> Result<Vec<u8>, TransportError> {
    if !wanted.is_in_bounds() {
        return Err(WireError::Malformed("the range lies outside a slab").into());
    }
    let mut connection = Connection::open(endpoint, 0, deadline)?;
    let mut bytes = Vec::new();
    while wanted.length > 0 {
        let extent = Extent { length: wanted.length.min(MAX_DATA_BYTES as u32), ..wanted };
        connection.send(Kind::Read, [extent].into_iter(), [], deadline)?;
        match connection.receive(deadline, drop)? {
            Reply::Done(mut results) => {
                bytes.extend(results.take(extent.length as usize).ok_or(TransportError::Emptied)?);
                wanted.offset += extent.length;
                wanted.length -= extent.length;
            }
            Reply::Throttled(wait) => std::thread::sleep(wait.min(remaining(deadline)?)),
        }
    }
    Ok(bytes)
}
