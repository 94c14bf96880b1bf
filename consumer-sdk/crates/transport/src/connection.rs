//! One authenticated TCP connection to a slab server, with a deadline on every step.
//!
//! A connection whose reply is not awaited to the end must be dropped, or that late reply would
//! answer the next request.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use memtrade_wire::WireError;
use memtrade_wire::frame::{Extent, Header, Kind, Notice, Outcome};
use memtrade_wire::handshake::{self, Hello, Prover, Welcome};

/// Sockets block for at most this long, so the usual call needs no system call to arm a timer.
const BLOCK: Duration = Duration::from_millis(20);
/// Going to sleep and being woken costs a third of a near producer's round trip.
const LONGEST_POLL: Duration = Duration::from_micros(50);
const SAVED_MICROS_PER_POLL: u32 = 8;
const DEBT_MICROS_PER_SKIPPED_POLL: u32 = 32;
const MOST_POLL_DEBT_MICROS: u32 = 100_000;
const FIRST_BUFFER_BYTES: usize = 16 << 10;
/// An endless stream of notices must not keep a call past its deadline.
const LATE_NOTICE_FRAMES: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum TransportError {
    #[error("no answer in time")]
    TimedOut,
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("{0}")]
    Wire(#[from] WireError),
    #[error("the producer refused the grant")]
    Refused,
    #[error("the producer has too many connections for the grant")]
    Busy,
    #[error("another connection has taken over writing")]
    Fenced,
    #[error("the producer no longer has what was written")]
    Emptied,
}

/// Where a grant is served, and the secret that opens it.
#[derive(Clone)]
pub struct Endpoint {
    pub address: String,
    pub grant_id: String,
    pub secret: Vec<u8>,
}

pub(crate) enum Reply<'a> {
    Done(Results<'a>),
    Throttled(Duration),
}

/// A reply whose outcomes and length have been checked against its request.
pub(crate) struct Results<'a> {
    outcomes: &'a [u8],
    data: &'a [u8],
}

impl<'a> Results<'a> {
    /// The next extent's `length` bytes (none, for a write), or None if its slab is gone.
    pub fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        let outcome = *self.outcomes.split_off_first()?;
        if outcome == Outcome::Ok as u8 { self.data.split_off(..length) } else { None }
    }
}

pub(crate) struct Connection {
    stream: TcpStream,
    pub incarnation: u64,
    request: Vec<u8>,
    tag: u32,
    /// How many bytes each extent of the request in flight brings back.
    expected: Vec<u32>,
    /// How many more replies to wait for asleep, after polling for one did not pay.
    polls_to_skip: u32,
    /// Microseconds that polling has lost, less those that it has saved.
    poll_debt: u32,
    input: Vec<u8>,
    input_start: usize,
    input_end: usize,
}

impl Connection {
    pub fn open(
        endpoint: &Endpoint,
        write_epoch: u64,
        deadline: Instant,
    ) -> Result<Self, TransportError> {
        // Never a host name: resolving one has no deadline.
        let address: SocketAddr = endpoint.address.parse().map_err(io::Error::other)?;
        let stream =
            TcpStream::connect_timeout(&address, remaining(deadline)?).map_err(|error| {
                if error.kind() == ErrorKind::TimedOut {
                    TransportError::TimedOut
                } else {
                    error.into()
                }
            })?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(BLOCK))?;
        stream.set_write_timeout(Some(BLOCK))?;
        let mut connection = Self {
            stream,
            incarnation: 0,
            request: Vec::new(),
            tag: 0,
            expected: Vec::new(),
            polls_to_skip: 0,
            poll_debt: 0,
            input: vec![0; FIRST_BUFFER_BYTES],
            input_start: 0,
            input_end: 0,
        };
        connection.incarnation = connection.authenticate(endpoint, write_epoch, deadline)?;
        Ok(connection)
    }

    fn authenticate(
        &mut self,
        Endpoint { grant_id, secret, .. }: &Endpoint,
        write_epoch: u64,
        deadline: Instant,
    ) -> Result<u64, TransportError> {
        let nonce = handshake::random_bytes();
        let hello = Hello { grant_id: grant_id.clone(), write_epoch, nonce };
        self.write_all(&[&handshake::preamble()[..], &hello.encode()].concat(), deadline)?;
        handshake::check_preamble(&self.read_array(deadline)?)?;
        let challenge = self.read_array(deadline)?;
        self.write_all(&handshake::prove(secret, Prover::Consumer, &hello, &challenge), deadline)?;
        match Welcome::decode(&self.read_array(deadline)?)? {
            Welcome::Accepted { incarnation, proof } => {
                let prover = Prover::Producer { incarnation };
                let is_genuine = handshake::verify(secret, prover, &hello, &challenge, &proof);
                is_genuine.then_some(incarnation).ok_or(TransportError::Refused)
            }
            Welcome::Refused => Err(TransportError::Refused),
            Welcome::Busy => Err(TransportError::Busy),
        }
    }

    /// Sends a read or, with the extents' `data`, a write. The caller keeps to the frame limits.
    pub fn send<'a>(
        &mut self,
        kind: Kind,
        extents: impl Iterator<Item = Extent>,
        data: impl IntoIterator<Item = &'a [u8]>,
        deadline: Instant,
    ) -> Result<(), TransportError> {
        self.expected.clear();
        self.request.clear();
        self.request.resize(Header::BYTES, 0);
        for extent in extents {
            self.request.extend_from_slice(&extent.encode());
            self.expected.push(if kind == Kind::Read { extent.length } else { 0 });
        }
        data.into_iter().for_each(|bytes| self.request.extend_from_slice(bytes));
        self.tag = self.tag.checked_add(1).unwrap_or(1);
        let body_bytes = (self.request.len() - Header::BYTES) as u32;
        let header = Header { kind, count: self.expected.len() as u16, tag: self.tag, body_bytes };
        self.request[..Header::BYTES].copy_from_slice(&header.encode());
        self.write_all(&self.request, deadline)
    }

    /// Stays awake briefly for the reply, yielding the CPU to anyone who wants it. Polls that keep
    /// failing become rare, so a far producer or a busy machine costs little.
    pub fn poll_for_reply(&mut self) {
        if self.polls_to_skip > 0 {
            self.polls_to_skip -= 1;
            return;
        }
        let started_at = Instant::now();
        while self.await_ready(libc::POLLIN, started_at).is_err() {
            std::thread::yield_now();
            let spent = started_at.elapsed();
            if spent > LONGEST_POLL {
                self.poll_debt = (self.poll_debt + spent.min(BLOCK).as_micros() as u32)
                    .min(MOST_POLL_DEBT_MICROS);
                self.polls_to_skip = self.poll_debt / DEBT_MICROS_PER_SKIPPED_POLL;
                return;
            }
        }
        self.poll_debt = self.poll_debt.saturating_sub(SAVED_MICROS_PER_POLL);
    }

    /// Waits for the reply to the last request, passing on any notices that come first. It consumes
    /// only whole frames, so after a time-out it may be called again for the same reply.
    pub fn receive(
        &mut self,
        deadline: Instant,
        mut on_notice: impl FnMut(Notice),
    ) -> Result<Reply<'_>, TransportError> {
        let mut notice_frames = 0;
        let (header, body) = loop {
            self.fill(Header::BYTES, deadline)?;
            let header = self.input[self.input_start..].first_chunk().expect("it was just filled");
            let header = Header::decode(header)?;
            let frame = self.consume(Header::BYTES + header.body_bytes as usize, deadline)?;
            let body = frame.start + Header::BYTES..frame.end;
            if header.kind != Kind::Notice {
                break (header, &self.input[body]);
            }
            self.input[body].as_chunks().0.iter().map(Notice::decode).for_each(&mut on_notice);
            notice_frames += 1;
            if notice_frames > LATE_NOTICE_FRAMES {
                remaining(deadline)?;
            }
        };
        if header.tag != self.tag {
            return Err(WireError::Malformed("the reply is to another request").into());
        }
        match header.kind {
            Kind::Done => {
                let (outcomes, data) = body.split_at(usize::from(header.count));
                check_results(&self.expected, outcomes, data)?;
                Ok(Reply::Done(Results { outcomes, data }))
            }
            Kind::Throttled => {
                let micros = body.first_chunk().copied().map_or(0, u32::from_le_bytes);
                // A floor, so that a producer that always says zero cannot make us spin.
                Ok(Reply::Throttled(Duration::from_micros(micros.max(100).into())))
            }
            Kind::Fenced => Err(TransportError::Fenced),
            _ => Err(WireError::Malformed("not a reply").into()),
        }
    }

    fn read_array<const N: usize>(&mut self, deadline: Instant) -> Result<[u8; N], TransportError> {
        let range = self.consume(N, deadline)?;
        Ok(self.input[range].try_into().expect("the range has N bytes"))
    }

    /// Takes the next `wanted` bytes of input and says where they are.
    fn consume(
        &mut self,
        wanted: usize,
        deadline: Instant,
    ) -> Result<Range<usize>, TransportError> {
        self.fill(wanted, deadline)?;
        self.input_start += wanted;
        Ok(self.input_start - wanted..self.input_start)
    }

    fn fill(&mut self, wanted: usize, deadline: Instant) -> Result<(), TransportError> {
        if self.input_start == self.input_end || self.input_start + wanted > self.input.len() {
            self.input.copy_within(self.input_start..self.input_end, 0);
            (self.input_start, self.input_end) = (0, self.input_end - self.input_start);
            if wanted > self.input.len() {
                self.input.resize(wanted + FIRST_BUFFER_BYTES, 0);
            }
        }
        while self.input_end - self.input_start < wanted {
            self.await_ready(libc::POLLIN, deadline)?;
            match self.stream.read(&mut self.input[self.input_end..]) {
                Ok(0) => return Err(io::Error::from(ErrorKind::UnexpectedEof).into()),
                Ok(count) => self.input_end += count,
                Err(error) => retry_or_fail(error)?,
            }
        }
        Ok(())
    }

    fn write_all(&self, mut bytes: &[u8], deadline: Instant) -> Result<(), TransportError> {
        while !bytes.is_empty() {
            self.await_ready(libc::POLLOUT, deadline)?;
            match (&self.stream).write(bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(error) => retry_or_fail(error)?,
            }
        }
        Ok(())
    }

    /// Returns at once while a blocking call cannot overrun the deadline. Past the deadline, what
    /// has already arrived still counts: one slow producer must not cost the others' replies.
    fn await_ready(&self, events: i16, deadline: Instant) -> Result<(), TransportError> {
        let left = deadline.saturating_duration_since(Instant::now());
        if left > BLOCK {
            return Ok(());
        }
        let mut watched = libc::pollfd { fd: self.stream.as_raw_fd(), events, revents: 0 };
        let timeout = libc::timespec { tv_sec: 0, tv_nsec: left.subsec_nanos().into() };
        // SAFETY: both pointers are to live locals, the count is one, and the mask may be null.
        match unsafe { libc::ppoll(&mut watched, 1, &timeout, std::ptr::null()) } {
            0 => Err(TransportError::TimedOut),
            _ => Ok(()),
        }
    }
}

impl Drop for Connection {
    /// A forked child may hold the descriptor too, and the producer would count it as open.
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn check_results(expected: &[u32], outcomes: &[u8], data: &[u8]) -> Result<(), WireError> {
    let mut promised_bytes = 0;
    for (&length, &outcome) in expected.iter().zip(outcomes) {
        if Outcome::decode(outcome)? == Outcome::Ok {
            promised_bytes += length as usize;
        }
    }
    let fits = outcomes.len() == expected.len() && data.len() == promised_bytes;
    fits.then_some(()).ok_or(WireError::Malformed("the reply does not fit the request"))
}

fn retry_or_fail(error: io::Error) -> io::Result<()> {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::Interrupted => Ok(()),
        _ => Err(error),
    }
}

pub(crate) fn remaining(deadline: Instant) -> Result<Duration, TransportError> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() { Err(TransportError::TimedOut) } else { Ok(left) }
}
