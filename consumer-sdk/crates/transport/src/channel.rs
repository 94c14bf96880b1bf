//! Many reads and writes in flight to one producer, done in the order asked.
//!
//! A channel never blocks and, once open, allocates nothing. It sends no request twice: what is
//! not done is the holder's to ask again, so an old write can never land after a newer one.
//!
//! With a fast tier, its frames go through the lane one at a time. Each stays in the output until
//! it is done, so if the lane fails, the socket carries on from that frame.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use memtrade_tier::{Batch, Lane};
use memtrade_wire::WireError;
use memtrade_wire::frame::{Extent, Header, Kind, Notice};

use crate::connection::{TransportError, retry_or_fail};
use crate::line::has_finished;
use crate::link::Link;
use crate::reply::{Reply, Results};
use crate::socket::{Socket, interest};

const FRAME_TASKS: usize = 256;
const FRAME_DATA_BYTES: usize = 128 << 10;
const FRAME_BYTES: usize = Header::BYTES + FRAME_TASKS * Extent::BYTES + FRAME_DATA_BYTES;
const OUTPUT_BYTES: usize = 3 * FRAME_BYTES;
const INPUT_BYTES: usize = 2 * FRAME_BYTES;
const MOST_TASKS: usize = 1024;
/// Longer waits that a producer asks for are cut to this, in case it has changed its mind.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// An endless stream of notices must not hold the caller.
const READS_PER_RECEIVE: usize = 8;

/// One read or write, of at most 128 KiB.
#[derive(Clone, Copy)]
pub struct Task {
    pub extent: Extent,
    pub is_write: bool,
    /// The holder's own, handed back with the answer.
    pub mark: u64,
}

pub enum Answer<'a> {
    /// The bytes that were read; none for a write.
    Done(&'a [u8]),
    /// Nothing was done, and the task may be asked again once there is room.
    Throttled,
    /// The slab is gone or the channel broke. A write may or may not have landed.
    Failed,
}

struct Frame {
    tag: u32,
    tasks: usize,
    bytes: usize,
    sent_at: Instant,
}

pub struct Channel {
    link: Arc<Link>,
    socket: Socket,
    lane: Option<Box<dyn Lane>>,
    /// Since when the lane has had the first frame, and whether it has finished it.
    on_lane: Option<(Instant, bool)>,
    extents: Vec<Extent>,
    /// The last `gathered` of these are in no frame yet.
    tasks: VecDeque<Task>,
    gathered: usize,
    gathered_bytes: usize,
    gathered_data: Vec<u8>,
    frames: VecDeque<Frame>,
    tag: u32,
    output: Vec<u8>,
    input: Box<[u8]>,
    unread: Range<usize>,
    answered_at: Instant,
    paused_until: Option<Instant>,
    error: Option<TransportError>,
}

impl Channel {
    /// Writes of earlier channels can no longer land. It enters every slab now, since it cannot
    /// wait later, which is slow unless [`Link::prepare_slabs`] has said yes.
    pub fn open(link: &Arc<Link>) -> Option<Self> {
        Self::connect(link, true)
    }

    /// Like [`Channel::open`], but enters no slab.
    pub fn open_over_tcp(link: &Arc<Link>) -> Option<Self> {
        Self::connect(link, false)
    }

    fn connect(link: &Arc<Link>, wants_lane: bool) -> Option<Self> {
        let connect = || {
            let line = link.connect_to_write(FRAME_DATA_BYTES)?;
            let line = if wants_lane { line } else { line.without_lane() };
            let (socket, lane) = line.into_parts(link)?;
            socket.0.set_nonblocking(true)?;
            Ok((socket, lane))
        };
        let (socket, lane) = connect().inspect_err(|error| note_break(link, error)).ok()?;
        Some(Self {
            link: link.clone(),
            socket,
            lane,
            on_lane: None,
            extents: Vec::with_capacity(FRAME_TASKS),
            tasks: VecDeque::with_capacity(MOST_TASKS),
            gathered: 0,
            gathered_bytes: 0,
            gathered_data: Vec::with_capacity(FRAME_DATA_BYTES),
            frames: VecDeque::with_capacity(MOST_TASKS),
            tag: 0,
            output: Vec::with_capacity(OUTPUT_BYTES),
            input: vec![0; INPUT_BYTES].into(),
            unread: 0..0,
            answered_at: Instant::now(),
            paused_until: None,
            error: None,
        })
    }

    /// A broken channel fails its tasks at the next [`Channel::receive`], and takes no more.
    pub fn is_broken(&self) -> bool {
        self.error.is_some()
    }

    /// Whether a new channel would have a lane to slabs that this one reaches only by TCP.
    pub fn is_outdated(&self) -> bool {
        let has_entered = |&id: &u32| self.lane.as_ref().is_some_and(|lane| lane.has_entered(id));
        self.link.working_tier().is_some() && !self.link.lock().slab_ids.iter().all(has_entered)
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Whether it is throttled, or has owed an answer for longer than `allowed`.
    pub fn is_late(&self, now: Instant, allowed: Duration) -> bool {
        self.is_paused(now) || self.frames.front().is_some_and(|it| it.sent_at + allowed < now)
    }

    pub fn has_room(&self, now: Instant) -> bool {
        self.tasks.len() < MOST_TASKS
            && self.output.len() + 2 * FRAME_BYTES <= OUTPUT_BYTES
            && !self.is_paused(now)
            && !self.is_broken()
    }

    fn is_paused(&self, now: Instant) -> bool {
        self.paused_until.is_some_and(|until| now < until)
    }

    /// Only while there is room. Nothing leaves until [`Channel::send`].
    pub fn read(&mut self, extent: Extent, mark: u64) {
        self.gather(Task { extent, is_write: false, mark });
    }

    /// As for [`Channel::read`].
    pub fn write(&mut self, extent: Extent, bytes: &[u8], mark: u64) {
        self.gather(Task { extent, is_write: true, mark });
        self.gathered_data.extend_from_slice(bytes);
    }

    fn gather(&mut self, task: Task) {
        let length = task.extent.length as usize;
        if self.gathered == FRAME_TASKS
            || self.gathered_bytes + length > FRAME_DATA_BYTES
            || self.tasks.back().is_some_and(|last| last.is_write != task.is_write)
        {
            self.close_frame();
        }
        self.tasks.push_back(task);
        self.gathered += 1;
        self.gathered_bytes += length;
    }

    fn close_frame(&mut self) {
        let count = std::mem::take(&mut self.gathered);
        let Some(last) = self.tasks.back().filter(|_| count > 0) else { return };
        let kind = if last.is_write { Kind::Write } else { Kind::Read };
        let body_bytes = (count * Extent::BYTES + self.gathered_data.len()) as u32;
        self.tag = self.tag.checked_add(1).unwrap_or(1);
        self.output
            .extend(Header { kind, count: count as u16, tag: self.tag, body_bytes }.encode());
        for task in self.tasks.range(self.tasks.len() - count..) {
            self.output.extend(task.extent.encode());
        }
        self.output.append(&mut self.gathered_data);
        self.gathered_bytes = 0;
        let bytes = Header::BYTES + body_bytes as usize;
        self.frames.push_back(Frame {
            tag: self.tag,
            tasks: count,
            bytes,
            sent_at: Instant::now(),
        });
    }

    /// Sends as much as the socket takes now.
    pub fn send(&mut self) {
        self.close_frame();
        self.drive_lane();
        if self.output.is_empty() || self.is_broken() || self.lane.is_some() {
            return;
        }
        match self.socket.0.write(&self.output) {
            Ok(count) => drop(self.output.drain(..count)),
            Err(error) => self.error = retry_or_fail(error).err().map(Into::into),
        }
    }

    /// Passes on the answers that have arrived. Each task gets exactly one.
    pub fn receive(&mut self, mut on_answer: impl FnMut(Task, Answer<'_>)) {
        while self.drive_lane() {
            self.take_from_lane(&mut on_answer);
        }
        if !self.is_broken() && !self.frames.is_empty() && self.lane.is_none() {
            self.error = self.try_receive(&mut on_answer).err();
        }
        if self.is_broken() {
            self.abandon(on_answer);
        }
    }

    /// Fails every task, before the channel is dropped.
    pub fn abandon(&mut self, mut on_answer: impl FnMut(Task, Answer<'_>)) {
        self.tasks.drain(..).for_each(|task| on_answer(task, Answer::Failed));
        self.frames.clear();
        (self.lane, self.on_lane) = (None, None);
        self.gathered = 0;
    }

    /// What to wait for before there is more to do. None if there is more to do now.
    pub(crate) fn interest(&self) -> Option<libc::pollfd> {
        let Some(lane) = &self.lane else {
            let to_send = if self.output.is_empty() { 0 } else { libc::POLLOUT };
            return Some(interest(&self.socket, libc::POLLIN | to_send));
        };
        let is_under_way = matches!(self.on_lane, Some((_, false)));
        lane.descriptor().filter(|_| is_under_way).map(|it| interest(&it, libc::POLLIN))
    }

    /// Gives the lane the first frame, and says whether that is finished.
    fn drive_lane(&mut self) -> bool {
        let (Some(lane), Some(frame)) = (&mut self.lane, self.frames.front()) else { return false };
        let tasks = self.tasks.range(..frame.tasks);
        if self.on_lane.is_none() && !tasks.clone().all(|it| lane.has_entered(it.extent.slab_id)) {
            self.lane = None;
            return false;
        }
        let drive = || match self.on_lane {
            Some((_, true)) => Ok(self.on_lane),
            Some((since, false)) => {
                Ok(Some((since, has_finished(&self.link, &mut **lane, since)?)))
            }
            None => {
                self.extents.clear();
                self.extents.extend(tasks.map(|task| task.extent));
                let data = &self.output[Header::BYTES + frame.tasks * Extent::BYTES..frame.bytes];
                lane.start(Batch {
                    extents: &self.extents,
                    data: self.tasks[0].is_write.then_some(data),
                })?;
                Ok(Some((Instant::now(), lane.is_finished()?)))
            }
        };
        self.on_lane = drive().unwrap_or_else(|error: io::Error| {
            self.link.fast_tier.iter().for_each(|tier| tier.suspend(&error));
            (self.lane, self.answered_at) = (None, Instant::now());
            None
        });
        matches!(self.on_lane, Some((_, true)))
    }

    fn take_from_lane(&mut self, on_answer: &mut impl FnMut(Task, Answer<'_>)) {
        let (Some(lane), Some(frame)) = (&self.lane, self.frames.pop_front()) else { return };
        self.on_lane = None;
        self.output.drain(..frame.bytes);
        self.link.traffic.direct_batches.fetch_add(1, Relaxed);
        hand_out(&self.link, self.tasks.drain(..frame.tasks), Results::of(&**lane), on_answer);
    }

    fn try_receive(
        &mut self,
        on_answer: &mut impl FnMut(Task, Answer<'_>),
    ) -> Result<(), TransportError> {
        for _ in 0..READS_PER_RECEIVE {
            if self.unread.is_empty() || self.unread.start > INPUT_BYTES - FRAME_BYTES {
                self.input.copy_within(self.unread.clone(), 0);
                self.unread = 0..self.unread.len();
            }
            match self.socket.0.read(&mut self.input[self.unread.end..]) {
                Ok(0) => return Err(io::Error::from(ErrorKind::UnexpectedEof).into()),
                Ok(count) => self.unread.end += count,
                Err(error) => retry_or_fail(error)?,
            }
            let may_have_more = self.unread.end == INPUT_BYTES;
            while self.take_frame(on_answer)? {}
            if !may_have_more {
                break;
            }
        }
        let owed_since = self.frames.front().map(|frame| frame.sent_at.max(self.answered_at));
        let is_silent = owed_since.is_some_and(|since| since.elapsed() > self.link.patience);
        if is_silent { Err(TransportError::TimedOut) } else { Ok(()) }
    }

    /// False if no whole frame has arrived.
    fn take_frame(
        &mut self,
        on_answer: &mut impl FnMut(Task, Answer<'_>),
    ) -> Result<bool, TransportError> {
        let unread = &self.input[self.unread.clone()];
        let Some((header, rest)) = unread.split_first_chunk() else { return Ok(false) };
        let header = Header::decode(header)?;
        if Header::BYTES + header.body_bytes as usize > FRAME_BYTES {
            return Err(WireError::Malformed("the reply is longer than any request").into());
        }
        let Some(body) = rest.get(..header.body_bytes as usize) else { return Ok(false) };
        self.unread.start += Header::BYTES + body.len();
        if header.kind == Kind::Notice {
            body.as_chunks().0.iter().for_each(|it| self.link.take_notice(Notice::decode(it)));
            return Ok(true);
        }
        let frame = self.frames.pop_front().ok_or(WireError::Malformed("a reply to nothing"))?;
        let expected = self.tasks.range(..frame.tasks).map(returned_bytes);
        let reply = Reply::decode(&header, body, frame.tag, expected)?;
        self.answered_at = Instant::now();
        let tasks = self.tasks.drain(..frame.tasks);
        match reply {
            Reply::Done(results) => {
                self.link.traffic.tcp_batches.fetch_add(1, Relaxed);
                hand_out(&self.link, tasks, results, on_answer);
            }
            Reply::Throttled(wait) => {
                self.link.note_throttle();
                self.paused_until = Some(self.answered_at + wait.min(LONGEST_PAUSE));
                tasks.for_each(|task| on_answer(task, Answer::Throttled));
            }
        }
        Ok(true)
    }
}

impl Drop for Channel {
    /// Telling the link allocates, so it waits until now.
    fn drop(&mut self) {
        self.error.iter().for_each(|error| note_break(&self.link, error));
    }
}

fn returned_bytes(task: &Task) -> u32 {
    if task.is_write { 0 } else { task.extent.length }
}

fn hand_out(
    link: &Link,
    tasks: impl Iterator<Item = Task>,
    mut results: Results<'_>,
    on_answer: &mut impl FnMut(Task, Answer<'_>),
) {
    link.failed_reads.end();
    link.throttles.end();
    for task in tasks {
        let bytes = results.take(returned_bytes(&task) as usize);
        if bytes.is_none() {
            link.note_slab_gone(task.extent.slab_id);
        }
        on_answer(task, bytes.map_or(Answer::Failed, Answer::Done));
    }
}

fn note_break(link: &Link, error: &TransportError) {
    link.note_error(error);
    // A producer that answers pings and nothing else must still be reported.
    if link.is_up() {
        link.failed_reads.extend();
    }
}
