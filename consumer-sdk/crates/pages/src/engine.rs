//! All that the store's lock guards, and the exchange with producers that moves it on.
//!
//! Its methods are grouped by what they do: `writing`, `reading`, `fetching`, `chores`, `follower`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use memtrade_prefetch::Prefetcher;
use memtrade_transport::{Answer, Channel, Task, Waiter};

use crate::codec::Codec;
use crate::erasure::Erasure;
use crate::fetching::{FETCHES, Fetch};
use crate::frames::UNITS_PER_FRAME;
use crate::local::{Local, WINDOW_FRAMES};
use crate::spill::Spill;
use crate::stats::Counts;
use crate::stripes::Stripes;
use crate::table::{Table, Ticket};
use crate::{Durability, OpenError, Options, PAGE_BYTES, Page};

/// More than can be in transit, together with the overtaken tickets that writers may leave.
const QUEUE_TICKETS: usize = 2 * WINDOW_FRAMES * UNITS_PER_FRAME;
/// After a failed write, the spill file is left alone for this long.
const SPILL_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Engine {
    pub table: Table,
    pub codec: Codec,
    pub erasure: Erasure,
    pub local: Local,
    pub remote: Stripes,
    pub spill: Option<Spill>,
    pub spill_failed_at: Option<Instant>,
    /// Every page goes to disk as well.
    pub writes_through: bool,
    /// The lease is overdue for renewal, so no page may rely on it.
    pub is_endangered: bool,
    /// The pool's pages, oldest first.
    pub resting: VecDeque<Ticket>,
    pub leaving: VecDeque<Ticket>,
    pub saving: Vec<Ticket>,
    pub fetches: Vec<Fetch>,
    pub prefetcher: Option<Prefetcher>,
    pub next_prefetch: usize,
    pub splits: Box<[u8]>,
    pub plain: Box<Page>,
    pub waiter: Waiter,
    pub timeout: Duration,
    pub counts: Counts,
}

impl Engine {
    pub fn new(
        options: &Options,
        durability: &Durability,
        spill: Option<Spill>,
    ) -> Result<Self, OpenError> {
        let (layout, pool_frames) = (durability.layout(), options.pool_pages() as usize);
        let erasure = Erasure::new(layout);
        let no_memory = || OpenError::Invalid("there is too little memory for the index".into());
        Ok(Self {
            table: Table::new(options.pages(), layout).ok_or_else(no_memory)?,
            codec: Codec::new(options.compress),
            local: Local::new(pool_frames),
            remote: Stripes::new(layout, layout.stripes_for(options.remote_pages())),
            spill,
            spill_failed_at: None,
            writes_through: matches!(durability, Durability::Disk(_)),
            is_endangered: false,
            resting: VecDeque::with_capacity(QUEUE_TICKETS + 2 * pool_frames * UNITS_PER_FRAME),
            leaving: VecDeque::with_capacity(QUEUE_TICKETS),
            saving: Vec::with_capacity(QUEUE_TICKETS),
            fetches: (0..FETCHES).map(|_| Fetch::new(erasure.new_buffer())).collect(),
            prefetcher: options.prefetch.then(Prefetcher::default),
            next_prefetch: 0,
            splits: erasure.new_buffer(),
            plain: Box::new([0; PAGE_BYTES]),
            erasure,
            waiter: Waiter::default(),
            timeout: options.timeout(),
            counts: Counts::default(),
        })
    }

    pub fn can_spill(&self) -> bool {
        self.spill.is_some() && self.spill_failed_at.is_none_or(|at| at.elapsed() > SPILL_PAUSE)
    }

    /// Whether the lease is too small for every page, so that the oldest must make way.
    pub fn is_tiered(&self) -> bool {
        self.remote.frames() < self.table.pages() as usize
    }

    /// Takes in the answers that have arrived, without waiting.
    pub fn receive(&mut self) {
        for peer in 0..self.remote.peers.len() {
            let is_busy = |channel: &mut Channel| !channel.is_idle();
            // It is set aside meanwhile, so that answers can change the rest.
            let slot = self.remote.peers[peer].as_mut().map(|peer| &mut peer.channel);
            let Some(mut channel) = slot.and_then(|slot| slot.take_if(is_busy)) else { continue };
            let corrupt_splits = self.counts.corrupt_splits;
            channel.receive(|task, answer| self.take_answer(peer, task, answer));
            let has_changed = channel.is_broken() || self.counts.corrupt_splits > corrupt_splits;
            self.remote.peers[peer].as_mut().expect("no answer removes a peer").channel =
                Some(channel);
            if has_changed {
                self.remote.survey();
            }
        }
    }

    pub fn take_answer(&mut self, peer: usize, task: Task, answer: Answer<'_>) {
        let is_done = matches!(answer, Answer::Done(_));
        self.remote.peers[peer].iter_mut().for_each(|peer| peer.is_failing = !is_done);
        if task.is_write {
            self.take_acknowledgement(peer, task, is_done);
        } else {
            self.take_split(peer, task, answer);
        }
    }

    /// Sends, waits briefly for any answer, and takes it in.
    pub fn exchange(&mut self) {
        self.remote.send();
        self.waiter.wait(self.remote.channels(), self.remote.lateness);
        self.receive();
    }
}
