//! Reads on the caller's thread: one send and one receive per producer, all producers at once.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use memtrade_wire::WireError;
use memtrade_wire::frame::{Extent, Kind, MAX_COUNT, MAX_DATA_BYTES};

use crate::connection::{Connection, Endpoint, TransportError, remaining};
use crate::line::Line;
use crate::link::Link;
use crate::reply::Reply;

/// How long a read from several producers waits for them in turn, before each gets a thread.
const BRIEF_WAIT: Duration = Duration::from_millis(2);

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
    mut deliver: impl FnMut(&Read<'_>, &[u8]) + Send,
) {
    reads.sort_by_key(|read| std::ptr::from_ref(read.link));
    let mut errands: Vec<Errand<'_>> = reads
        .chunk_by(|one, other| std::ptr::eq(one.link, other.link))
        .filter(|reads| reads[0].link.is_up())
        .map(|reads| Errand::new(reads, deadline))
        .collect();
    if errands.len() > 1 {
        errands.retain_mut(Errand::send_without_waiting);
        let soon = deadline.min(Instant::now() + BRIEF_WAIT);
        errands.retain_mut(|errand| errand.in_flight == 0 || errand.receive(soon, &mut deliver));
    }
    if errands.len() <= 1 {
        return errands.into_iter().for_each(|errand| errand.finish(&mut deliver));
    }
    // One of them may be stalled, which must not cost the others' values.
    let deliver = &Mutex::new(deliver);
    thread::scope(|scope| {
        for errand in errands {
            let work =
                move || errand.finish(&mut |read, bytes| deliver.lock().unwrap()(read, bytes));
            // With no thread to be had, its reads are misses.
            let _ = thread::Builder::new().spawn_scoped(scope, work);
        }
    });
}

/// What is left to read from one link. Its steps return whether there is more to do.
struct Errand<'a> {
    link: &'a Link,
    reads: &'a [Read<'a>],
    has_claim: bool,
    line: Option<Line>,
    /// An idle connection may have been closed by something in between, so it gets a second try.
    may_retry: bool,
    in_flight: usize,
    throttle: Duration,
    attempted_at: Instant,
    deadline: Instant,
}

impl<'a> Errand<'a> {
    fn new(reads: &'a [Read<'a>], deadline: Instant) -> Self {
        Self {
            link: reads[0].link,
            reads,
            has_claim: false,
            line: None,
            may_retry: false,
            in_flight: 0,
            throttle: Duration::ZERO,
            attempted_at: deadline,
            deadline,
        }
    }

    fn finish(mut self, deliver: &mut impl FnMut(&Read<'_>, &[u8])) {
        if let Err(error) = self.claim(self.deadline) {
            return self.link.note_error(&error);
        }
        loop {
            let has_more = match self.in_flight {
                0 => {
                    thread::sleep(std::mem::take(&mut self.throttle));
                    self.send()
                }
                _ => self.receive(self.deadline, deliver),
            };
            if !has_more || self.in_flight == 0 && Instant::now() >= self.deadline {
                return;
            }
        }
    }

    fn claim(&mut self, until: Instant) -> Result<(), TransportError> {
        if !self.has_claim {
            self.line = self.link.claim_reader(until)?;
            (self.has_claim, self.may_retry) = (true, self.line.is_some());
        }
        Ok(())
    }

    fn send_without_waiting(&mut self) -> bool {
        self.claim(Instant::now()).is_err() || self.line.is_none() || self.send()
    }

    fn send(&mut self) -> bool {
        self.attempted_at = Instant::now();
        self.try_send().map_or_else(|error| self.recover(&error), |()| true)
    }

    fn try_send(&mut self) -> Result<(), TransportError> {
        let line = match &mut self.line {
            Some(line) => line,
            none => none.insert(Line::open(self.link, 0, MAX_DATA_BYTES, self.deadline)?),
        };
        let mut frame_bytes = 0;
        let fits = |read: &&Read<'_>| {
            frame_bytes += read.extent.length as usize;
            frame_bytes <= MAX_DATA_BYTES
        };
        self.in_flight = self.reads.iter().take(MAX_COUNT).take_while(fits).count();
        let extents = self.reads[..self.in_flight].iter().map(|read| read.extent);
        line.send(self.link, Kind::Read, extents, [], self.deadline)
    }

    fn receive(&mut self, until: Instant, deliver: &mut impl FnMut(&Read<'_>, &[u8])) -> bool {
        let line = self.line.as_mut().expect("a request is in flight");
        line.poll_for_reply();
        match line.receive(self.link, until) {
            Ok(Reply::Done(mut results)) => {
                let (answered, rest) = self.reads.split_at(std::mem::take(&mut self.in_flight));
                for read in answered {
                    match results.take(read.extent.length as usize) {
                        Some(bytes) => deliver(read, bytes),
                        None => self.link.note_slab_gone(read.extent.slab_id),
                    }
                }
                self.link.failed_reads.end();
                self.link.throttles.end();
                self.reads = rest;
                !rest.is_empty()
            }
            Ok(Reply::Throttled(wait)) => {
                self.link.note_throttle();
                (self.in_flight, self.throttle) = (0, wait);
                remaining(self.deadline).is_ok_and(|left| wait < left)
            }
            Err(TransportError::TimedOut) if until < self.deadline => true,
            Err(error) => self.recover(&error),
        }
    }

    fn recover(&mut self, error: &TransportError) -> bool {
        (self.line, self.in_flight) = (None, 0);
        self.link.note_error(error);
        let has_timed_out = matches!(error, TransportError::TimedOut);
        if !has_timed_out && std::mem::take(&mut self.may_retry) && self.link.is_up() {
            return true;
        }
        // A caller's short deadline is not the producer's fault, and an outage that the link's
        // own thread has seen too may still pass.
        let had_time = !has_timed_out || self.attempted_at.elapsed() > self.link.patience / 2;
        if had_time && self.link.is_up() {
            self.link.failed_reads.extend();
        }
        false
    }
}

impl Drop for Errand<'_> {
    fn drop(&mut self) {
        if self.has_claim {
            self.link.return_reader(self.line.take().filter(|_| self.in_flight == 0));
        }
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
        connection.compose(Kind::Read, [extent].into_iter(), []);
        connection.send(deadline)?;
        match connection.receive(deadline, drop)? {
            Reply::Done(mut results) => {
                bytes.extend(results.take(extent.length as usize).ok_or(TransportError::Emptied)?);
                wanted.offset += extent.length;
                wanted.length -= extent.length;
            }
            Reply::Throttled(wait) => thread::sleep(wait.min(remaining(deadline)?)),
        }
    }
    Ok(bytes)
}
