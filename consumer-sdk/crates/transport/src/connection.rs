//! One authenticated TCP connection to a slab server, with a deadline on every step.
//!
//! A connection whose reply is not awaited to the end must be dropped, or that late reply would
//! answer the next request.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::{SocketAddr, TcpStream};
use std::ops::Range;
use std::time::{Duration, Instant};

use memtrade_tier::Batch;
use memtrade_wire::WireError;
use memtrade_wire::frame::{Extent, Header, Kind, Notice};
use memtrade_wire::handshake::{self, Hello, Prover, Welcome};

use crate::reply::Reply;
use crate::socket::{BriefPoll, Socket, interest, wait_for};

/// Sockets block for at most this long, so the usual call needs no system call to arm a timer.
const BLOCK: Duration = Duration::from_millis(20);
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

pub(crate) struct Connection {
    stream: Socket,
    pub incarnation: u64,
    request: Vec<u8>,
    tag: u32,
    kind: Kind,
    extents: Vec<Extent>,
    data: Vec<u8>,
    brief_poll: BriefPoll,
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
            stream: Socket(stream),
            incarnation: 0,
            request: Vec::new(),
            tag: 0,
            kind: Kind::Read,
            extents: Vec::new(),
            data: Vec::new(),
            brief_poll: BriefPoll::default(),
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
        self.write_all([&handshake::preamble(), &hello.encode()], deadline)?;
        handshake::check_preamble(&self.read_array(deadline)?)?;
        let challenge = self.read_array(deadline)?;
        self.write_all(
            [&handshake::prove(secret, Prover::Consumer, &hello, &challenge)],
            deadline,
        )?;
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

    /// Makes ready a read or, with the extents' `data`, a write. The caller keeps to the frame limits.
    pub fn compose<'a>(
        &mut self,
        kind: Kind,
        extents: impl Iterator<Item = Extent>,
        data: impl IntoIterator<Item = &'a [u8]>,
    ) {
        self.kind = kind;
        self.extents.clear();
        self.extents.extend(extents);
        self.data.clear();
        data.into_iter().for_each(|bytes| self.data.extend_from_slice(bytes));
    }

    pub fn composed(&self) -> Batch<'_> {
        Batch { extents: &self.extents, data: (self.kind == Kind::Write).then_some(&self.data) }
    }

    /// Sends what was composed.
    pub fn send(&mut self, deadline: Instant) -> Result<(), TransportError> {
        let body_bytes = self.extents.len() * Extent::BYTES + self.data.len();
        self.begin_request(self.kind, self.extents.len(), body_bytes);
        self.request.extend(self.extents.iter().flat_map(Extent::encode));
        self.write_all([&self.request, &self.data], deadline)
    }

    fn begin_request(&mut self, kind: Kind, count: usize, body_bytes: usize) {
        self.tag = self.tag.checked_add(1).unwrap_or(1);
        let header =
            Header { kind, count: count as u16, tag: self.tag, body_bytes: body_bytes as u32 };
        self.request.clear();
        self.request.extend(header.encode());
    }

    /// The answer of the producer's fast tier, or why it gave none. What was composed stays.
    pub fn ask(
        &mut self,
        question: &[u8],
        deadline: Instant,
        on_notice: impl FnMut(Notice),
    ) -> Result<Result<Vec<u8>, String>, TransportError> {
        self.begin_request(Kind::Ask, 0, question.len());
        self.write_all([&self.request, question], deadline)?;
        let (header, body) = self.next_reply(deadline, on_notice)?;
        let body = &self.input[body];
        match (header.kind, header.count) {
            (Kind::Told, 1) if header.tag == self.tag => Ok(Ok(body.to_vec())),
            (Kind::Told, 0) if header.tag == self.tag => {
                Ok(Err(String::from_utf8_lossy(body).replace(char::is_control, " ")))
            }
            _ => Err(WireError::Malformed("not an answer to the question").into()),
        }
    }

    pub fn poll_for_reply(&mut self) {
        self.brief_poll.run(&mut [interest(&self.stream, libc::POLLIN)]);
    }

    /// Gives up the socket, for a caller that keeps several requests in flight.
    pub fn into_socket(self) -> Socket {
        self.stream
    }

    /// Waits for the reply to the last request, passing on any notices that come first. It consumes
    /// only whole frames, so after a time-out it may be called again for the same reply.
    pub fn receive(
        &mut self,
        deadline: Instant,
        on_notice: impl FnMut(Notice),
    ) -> Result<Reply<'_>, TransportError> {
        let (header, body) = self.next_reply(deadline, on_notice)?;
        let returned_bytes =
            |extent: &Extent| if self.kind == Kind::Read { extent.length } else { 0 };
        Reply::decode(&header, &self.input[body], self.tag, self.extents.iter().map(returned_bytes))
    }

    fn next_reply(
        &mut self,
        deadline: Instant,
        mut on_notice: impl FnMut(Notice),
    ) -> Result<(Header, Range<usize>), TransportError> {
        let mut notice_frames = 0;
        loop {
            self.fill(Header::BYTES, deadline)?;
            let header = self.input[self.input_start..].first_chunk().expect("it was just filled");
            let header = Header::decode(header)?;
            let frame = self.consume(Header::BYTES + header.body_bytes as usize, deadline)?;
            let body = frame.start + Header::BYTES..frame.end;
            if header.kind != Kind::Notice {
                return Ok((header, body));
            }
            self.input[body].as_chunks().0.iter().map(Notice::decode).for_each(&mut on_notice);
            notice_frames += 1;
            if notice_frames > LATE_NOTICE_FRAMES {
                remaining(deadline)?;
            }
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
            match self.stream.0.read(&mut self.input[self.input_end..]) {
                Ok(0) => return Err(io::Error::from(ErrorKind::UnexpectedEof).into()),
                Ok(count) => self.input_end += count,
                Err(error) => retry_or_fail(error)?,
            }
        }
        Ok(())
    }

    fn write_all<const N: usize>(
        &self,
        parts: [&[u8]; N],
        deadline: Instant,
    ) -> Result<(), TransportError> {
        let mut parts = &mut parts.map(IoSlice::new)[..];
        while !parts.is_empty() {
            self.await_ready(libc::POLLOUT, deadline)?;
            match self.stream.send(parts) {
                Ok(count) => IoSlice::advance_slices(&mut parts, count),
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
        let is_ready = wait_for(&mut [interest(&self.stream, events)], left);
        is_ready.then_some(()).ok_or(TransportError::TimedOut)
    }
}

pub(crate) fn retry_or_fail(error: io::Error) -> io::Result<()> {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::Interrupted => Ok(()),
        _ => Err(error),
    }
}

pub(crate) fn remaining(deadline: Instant) -> Result<Duration, TransportError> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() { Err(TransportError::TimedOut) } else { Ok(left) }
}
