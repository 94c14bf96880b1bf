//! A connection and, while the link's fast tier works, a lane beside it.
//!
//! A request goes over the lane if it can. If the lane fails, the same request goes over TCP, so
//! the caller sees only a delay.

use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use memtrade_tier::{Ask, Batch, Lane};
use memtrade_wire::frame::{Extent, Kind};

use crate::connection::{Connection, TransportError, remaining};
use crate::fast_tier::FastTier;
use crate::link::Link;
use crate::reply::{Reply, Results};
use crate::socket::{Socket, interest, wait_for};

const TRIAL_BYTES: usize = 4096;
/// How long a lane is polled before the thread sleeps. A fabric answers within a few microseconds.
const LANE_POLL: Duration = Duration::from_micros(20);

pub(crate) struct Line {
    connection: Connection,
    lane: Option<Box<dyn Lane>>,
    is_on_lane: bool,
    /// When the lane was first found not to have finished.
    waiting_since: Option<Instant>,
}

impl Line {
    pub fn open(
        link: &Link,
        write_epoch: u64,
        most_bytes: usize,
        deadline: Instant,
    ) -> Result<Self, TransportError> {
        let mut connection = link.connect(write_epoch, deadline)?;
        let mut lane = None;
        if let Some(tier) = link.working_tier() {
            let opened =
                converse(link, &mut connection, deadline, |it| tier.open_lane(it, most_bytes))?;
            lane = opened.inspect_err(|error| tier.suspend(error)).ok();
        }
        Ok(Self { connection, lane, is_on_lane: false, waiting_since: None })
    }

    /// Opens a lane and enters a slab. None if the producer cannot be reached over TCP either.
    pub fn try_tier(link: &Link, tier: &FastTier) -> Option<io::Result<()>> {
        let deadline = Instant::now() + 2 * link.patience;
        let mut connection = link.connect(0, deadline).ok()?;
        let slab_id = link.lock().slab_ids.first().copied();
        let trial = |producer: &mut dyn Ask| {
            let mut lane = tier.open_lane(producer, TRIAL_BYTES)?;
            slab_id.into_iter().try_for_each(|slab_id| lane.enter(slab_id, producer).map(drop))
        };
        Some(
            converse(link, &mut connection, deadline, trial)
                .unwrap_or_else(|it| Err(io::Error::other(it))),
        )
    }

    pub fn has_lane(&self) -> bool {
        self.lane.is_some()
    }

    /// Only for a mapped tier. Any trouble is left for [`Line::send`] to find.
    pub fn read_mapped(&mut self, extent: Extent) -> Option<&[u8]> {
        let lane = self.lane.as_deref_mut().filter(|lane| lane.has_entered(extent.slab_id))?;
        lane.start(Batch { extents: &[extent], data: None }).ok()?;
        lane.is_finished().ok().filter(|&is_finished| is_finished)?;
        Results::of(lane).take(extent.length as usize)
    }

    /// Whether a new line would have a lane that this one lacks.
    pub fn is_outdated(&self, link: &Link) -> bool {
        self.lane.is_none() && link.working_tier().is_some()
    }

    /// False if the time ran out or the lane failed. However late, it enters one more slab.
    pub fn enter_all(
        &mut self,
        link: &Link,
        until: Option<Instant>,
    ) -> Result<bool, TransportError> {
        let mut slab_ids = link.lock().slab_ids.clone();
        slab_ids.retain(|&id| self.lane.as_ref().is_some_and(|lane| !lane.has_entered(id)));
        for (index, slab_id) in slab_ids.into_iter().enumerate() {
            if index > 0 && until.is_some_and(|until| Instant::now() >= until) {
                return Ok(false);
            }
            self.enter(link, slab_id, Instant::now() + link.patience)?;
        }
        Ok(self.has_lane())
    }

    pub fn without_lane(self) -> Self {
        Self { lane: None, ..self }
    }

    /// For a caller that keeps several requests in flight, and cannot wait to enter slabs later.
    pub fn into_parts(
        mut self,
        link: &Link,
    ) -> Result<(Socket, Option<Box<dyn Lane>>), TransportError> {
        self.enter_all(link, None)?;
        Ok((self.connection.into_socket(), self.lane))
    }

    /// Sends a read or, with the extents' `data`, a write. With no extents it is a ping.
    pub fn send<'a>(
        &mut self,
        link: &Link,
        kind: Kind,
        extents: impl Iterator<Item = Extent>,
        data: impl IntoIterator<Item = &'a [u8]>,
        deadline: Instant,
    ) -> Result<(), TransportError> {
        self.connection.compose(kind, extents, data);
        self.waiting_since = None;
        self.is_on_lane = self.lane.is_some() && self.start_on_lane(link, deadline)?;
        if self.is_on_lane {
            link.traffic.direct_batches.fetch_add(1, Relaxed);
            return Ok(());
        }
        self.send_over_tcp(link, deadline)
    }

    fn send_over_tcp(&mut self, link: &Link, deadline: Instant) -> Result<(), TransportError> {
        let batch = self.connection.composed();
        link.traffic.tcp_batches.fetch_add(u64::from(!batch.extents.is_empty()), Relaxed);
        if batch.data.is_some() {
            // The producer ends its half when the write arrives.
            self.lane = None;
        }
        self.connection.send(deadline)
    }

    fn start_on_lane(&mut self, link: &Link, deadline: Instant) -> Result<bool, TransportError> {
        let count = self.connection.composed().extents.len();
        for index in 0..count {
            if !self.enter(link, self.connection.composed().extents[index].slab_id, deadline)? {
                return Ok(false);
            }
        }
        let Some(lane) = self.lane.as_mut().filter(|_| count > 0) else { return Ok(false) };
        let started = lane.start(self.connection.composed());
        Ok(started.inspect_err(|error| self.give_up_lane(link, error)).is_ok())
    }

    /// Whether the lane now reaches the slab.
    fn enter(
        &mut self,
        link: &Link,
        slab_id: u32,
        deadline: Instant,
    ) -> Result<bool, TransportError> {
        self.lane.take_if(|_| link.working_tier().is_none());
        let Some(lane) = &mut self.lane else { return Ok(false) };
        if lane.has_entered(slab_id) {
            return Ok(true);
        }
        match converse(link, &mut self.connection, deadline, |it| lane.enter(slab_id, it))? {
            Ok(true) => return Ok(true),
            Ok(false) => link.note_slab_gone(slab_id),
            Err(error) => self.give_up_lane(link, &error),
        }
        Ok(false)
    }

    fn give_up_lane(&mut self, link: &Link, error: &io::Error) {
        link.fast_tier.iter().for_each(|tier| tier.suspend(error));
        (self.lane, self.is_on_lane) = (None, false);
    }

    pub fn poll_for_reply(&mut self) {
        if !self.is_on_lane {
            self.connection.poll_for_reply();
        }
    }

    /// After a time-out it may be called again for the same reply.
    pub fn receive(&mut self, link: &Link, deadline: Instant) -> Result<Reply<'_>, TransportError> {
        if self.is_on_lane
            && let Err(error) = self.await_lane(link, deadline)?
        {
            self.give_up_lane(link, &error);
            // A request that is half sent cannot be waited for again, so this has its own time.
            let sent = self.send_over_tcp(link, Instant::now() + link.patience);
            sent.map_err(io::Error::other)?;
        }
        match self.lane.as_deref().filter(|_| self.is_on_lane) {
            Some(lane) => Ok(Reply::Done(Results::of(lane))),
            None => self.connection.receive(deadline, |notice| link.take_notice(notice)),
        }
    }

    fn await_lane(
        &mut self,
        link: &Link,
        deadline: Instant,
    ) -> Result<io::Result<()>, TransportError> {
        let lane = self.lane.as_deref_mut().expect("the request is on it");
        let mut progress = lane.is_finished();
        while let Ok(false) = progress {
            let (since, left) =
                (*self.waiting_since.get_or_insert_with(Instant::now), remaining(deadline)?);
            if let Some(descriptor) = lane.descriptor().filter(|_| since.elapsed() > LANE_POLL) {
                wait_for(&mut [interest(&descriptor, libc::POLLIN)], left.min(link.patience / 8));
            }
            progress = has_finished(link, lane, since);
        }
        Ok(progress.map(drop))
    }
}

/// A lane fails once it has had half of the link's patience, which leaves TCP the other half.
pub(crate) fn has_finished(link: &Link, lane: &mut dyn Lane, since: Instant) -> io::Result<bool> {
    let is_overdue = since.elapsed() > link.patience / 2;
    match lane.is_finished()? {
        false if is_overdue => Err(ErrorKind::TimedOut.into()),
        is_finished => Ok(is_finished),
    }
}

/// Lets a tier talk to its other half. The outer error is the connection's, the inner the tier's.
fn converse<T>(
    link: &Link,
    connection: &mut Connection,
    deadline: Instant,
    talk: impl FnOnce(&mut dyn Ask) -> io::Result<T>,
) -> Result<io::Result<T>, TransportError> {
    let mut asker = Asker { link, connection, deadline, failure: None };
    let outcome = talk(&mut asker);
    asker.failure.map_or(Ok(outcome), Err)
}

struct Asker<'a> {
    link: &'a Link,
    connection: &'a mut Connection,
    deadline: Instant,
    failure: Option<TransportError>,
}

impl Ask for Asker<'_> {
    fn ask(&mut self, question: &[u8]) -> io::Result<Vec<u8>> {
        match self.connection.ask(question, self.deadline, |notice| self.link.take_notice(notice)) {
            Ok(answer) => {
                answer.map_err(|why| io::Error::other(format!("the producer says: {why}")))
            }
            Err(error) => Err(io::Error::other(self.failure.insert(error).to_string())),
        }
    }

    fn deadline(&self) -> Instant {
        self.deadline
    }
}
