//! The store's public operations.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use memtrade_lease::{Access, LeaseState};
use memtrade_transport::{Bell, Pool};

use crate::engine::Engine;
use crate::reading::{BATCH_PAGES, Wanted, each_wanted};
use crate::spill::Spill;
use crate::stats::{Census, Stats};
use crate::{Durability, OpenError, Options, Page, PageError, follower, leasing, mover};

/// How long granted slabs may take to be served.
const FILL_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(2);
const RECOUNT_TIME: Duration = Duration::from_secs(1);
/// The most entries visited before the lock is given up.
const STEP_ENTRIES: u32 = 1 << 14;

/// Safe to share between threads, which need 256 KiB of stack to decode. Reading, writing,
/// discarding and flushing allocate nothing. A page beyond the size is a panic.
pub struct PageStore {
    core: Arc<Core>,
    durability: Durability,
    pages: u32,
    patience: Duration,
}

/// What callers share with the follower and the mover.
pub(crate) struct Core {
    pub pool: Pool,
    /// Wakes the mover.
    pub work: Bell,
    engine: Mutex<Engine>,
    /// Held while waiting for the engine, so that its last holder cannot take it straight back.
    turnstile: Mutex<()>,
    is_closed: AtomicBool,
}

impl Core {
    pub fn lock(&self) -> Result<MutexGuard<'_, Engine>, PageError> {
        let engine = self.lock_even_if_closed();
        if self.is_closed.load(Relaxed) { Err(PageError::Closed) } else { Ok(engine) }
    }

    fn lock_even_if_closed(&self) -> MutexGuard<'_, Engine> {
        let _next = self.turnstile.lock().unwrap();
        self.engine.lock().unwrap()
    }
}

impl PageStore {
    /// Takes a lease, and returns once all of its slabs can be used.
    pub fn open(access: &Access, options: Options) -> Result<Self, OpenError> {
        options.check()?;
        let pages = options.pages();
        let spill = options.spill_path().map(|path| Spill::reserve(path, pages)).transpose()?;
        let (pool, durability) = leasing::lease(access, &options)?;
        let core = Arc::new(Core {
            engine: Mutex::new(Engine::new(&options, &durability, spill)?),
            pool,
            work: Bell::default(),
            turnstile: Mutex::default(),
            is_closed: AtomicBool::new(false),
        });
        let store = Self { core, durability, pages, patience: options.patience() };
        store.spawn("memtrade-follow", follower::run)?;
        store.spawn("memtrade-move", mover::run)?;
        store.wait_until_served(FILL_TIMEOUT.max(options.timeout()))?;
        store.core.pool.check_tier()?;
        Ok(store)
    }

    fn spawn(&self, name: &str, work: fn(&Core)) -> Result<(), OpenError> {
        let core = self.core.clone();
        let spawned = thread::Builder::new().name(name.into()).spawn(move || work(&core));
        spawned.map(drop).map_err(|error| OpenError::NotServed(format!("no thread: {error}")))
    }

    fn wait_until_served(&self, timeout: Duration) -> Result<(), OpenError> {
        let is_served = |engine: &Engine| engine.remote.room().1 == engine.remote.frames();
        let mut deadline = Instant::now() + timeout;
        while !is_served(&self.core.lock_even_if_closed()) {
            let lease = self.core.pool.upkeep.lease();
            let is_queued = lease.state == LeaseState::Pending;
            if is_queued && self.core.pool.upkeep.standing().in_touch_since.is_some() {
                // The broker ends a lease that has queued for as long as it may.
                deadline = Instant::now() + timeout;
            }
            if lease.state == LeaseState::Ended || Instant::now() >= deadline {
                let cause = lease.end_reason.clone().or_else(|| self.core.pool.trouble());
                let cause = cause.unwrap_or_else(|| "the producers did not answer".into());
                return Err(OpenError::NotServed(format!(
                    "lease {} was not served ({cause}); check that its producers can be reached",
                    lease.id
                )));
            }
            thread::sleep(RETRY_PAUSE);
        }
        Ok(())
    }

    /// Unlike `stats`, this does not visit every page.
    pub fn lease_id(&self) -> String {
        self.core.pool.upkeep.lease().id.clone()
    }

    pub fn pages(&self) -> u32 {
        self.pages
    }

    /// Calls `deliver` once for each index of `pages`, in any order. It must not call the store.
    pub fn read(&self, pages: &[u32], mut deliver: impl FnMut(usize, Result<&Page, PageError>)) {
        assert!(pages.iter().all(|&page| page < self.pages), "a page beyond the store");
        for (number, batch) in pages.chunks(BATCH_PAGES).enumerate() {
            self.read_batch(batch, |index, outcome| deliver(number * BATCH_PAGES + index, outcome));
        }
    }

    fn read_batch(&self, pages: &[u32], mut deliver: impl FnMut(usize, Result<&Page, PageError>)) {
        let mut wanted = Wanted::MAX >> (BATCH_PAGES - pages.len());
        let mut first_failed_at = None;
        while let Ok(mut engine) = self.core.lock() {
            let (asked, mut failed) = (wanted.count_ones(), 0);
            let mut deliver = |index, outcome: Result<&Page, PageError>| {
                failed += u64::from(outcome.is_err());
                deliver(index, outcome);
            };
            wanted = engine.read(pages, wanted, &mut deliver);
            for index in each_wanted(wanted) {
                // Patience runs from the outage, so that its reads do not each wait it out anew.
                let entry = &engine.table[pages[index]];
                let outage = entry.remote.filter(|_| !engine.remote.can_read(entry));
                let outage = outage.map(|place| engine.remote.stripe_of(place).weakened_at);
                let own = *first_failed_at.get_or_insert_with(Instant::now);
                if outage.map_or(own, |at| at.min(own)).elapsed() > self.patience {
                    deliver(index, Err(PageError::Unreachable));
                    wanted &= !(1 << index);
                }
            }
            engine.counts.page_reads += u64::from(asked - wanted.count_ones());
            engine.counts.failed_reads += failed;
            if wanted == 0 {
                return;
            }
            drop(engine);
            thread::sleep(RETRY_PAUSE);
        }
        each_wanted(wanted).for_each(|index| deliver(index, Err(PageError::Closed)));
    }

    /// Returns once the pages are sealed in local memory, which they leave in batches. After an
    /// error, the page that it stopped at and those after it are as they were.
    pub fn write<'a>(
        &self,
        pages: impl IntoIterator<Item = (u32, &'a Page)>,
    ) -> Result<(), PageError> {
        let mut engine = self.core.lock()?;
        let was_idle = !engine.local.has_pages_in_transit();
        for (page, bytes) in pages {
            while !engine.write(page, bytes) {
                engine = self.push_until(engine, |engine| {
                    engine.thin_out_pool();
                    engine.has_room_to_write()
                })?;
            }
        }
        let must_ring = was_idle && engine.local.has_pages_in_transit();
        drop(engine);
        if must_ring {
            self.core.work.ring();
        }
        Ok(())
    }

    /// Waits until every page that has left the pool by now is with its producers or on disk.
    pub fn flush(&self) -> Result<(), PageError> {
        let mut engine = self.core.lock()?;
        engine.local.begin_flush();
        self.push_until(engine, |engine| engine.local.is_flushed()).map(drop)
    }

    fn push_until<'a>(
        &'a self,
        mut engine: MutexGuard<'a, Engine>,
        is_done: impl Fn(&mut Engine) -> bool,
    ) -> Result<MutexGuard<'a, Engine>, PageError> {
        let deadline = Instant::now() + self.patience;
        loop {
            engine.push_out();
            if is_done(&mut engine) {
                return Ok(engine);
            }
            if Instant::now() >= deadline {
                return Err(PageError::Full);
            }
            if engine.remote.is_idle() {
                drop(engine);
                self.core.work.ring();
                thread::sleep(RETRY_PAUSE);
            } else {
                engine.exchange();
                drop(engine);
            }
            engine = self.core.lock()?;
        }
    }

    /// The pages read as zeros again, and take no space.
    pub fn discard(&self, pages: Range<u32>) {
        for step in steps(pages.start..pages.end.min(self.pages)) {
            let Ok(mut engine) = self.core.lock() else { return };
            step.for_each(|page| engine.discard(page));
        }
    }

    pub fn stats(&self) -> Stats {
        let upkeep = &self.core.pool.upkeep;
        let (lease, standing) = (upkeep.lease(), upkeep.standing());
        let transport = self.core.pool.tier_stats();
        let has_lapsed = standing.lease_state == LeaseState::Ended;
        let deadline = Instant::now() + RECOUNT_TIME;
        loop {
            let (mut census, changes) =
                (Census::default(), self.core.lock_even_if_closed().remote.changes);
            for step in steps(0..self.pages) {
                let engine = self.core.lock_even_if_closed();
                step.for_each(|page| engine.count(page, has_lapsed, &mut census));
            }
            let engine = self.core.lock_even_if_closed();
            // Pages that were counted before a slab came or went would belie the stripes' health.
            if engine.remote.changes == changes || Instant::now() >= deadline {
                let durability = self.durability.to_string();
                return engine.stats(&lease, standing, transport, durability, census);
            }
        }
    }

    /// Releases the lease and the spill file. The pages are gone.
    pub fn close(&self) {
        if !self.core.is_closed.swap(true, Relaxed) {
            let mut engine = self.core.lock_even_if_closed();
            engine.spill = None;
            engine.remote.peers.iter_mut().flatten().for_each(|peer| peer.channel = None);
            drop(engine);
            self.core.work.ring();
            self.core.pool.close();
        }
    }
}

impl Drop for PageStore {
    fn drop(&mut self) {
        self.close();
    }
}

fn steps(pages: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    let end = pages.end;
    pages.step_by(STEP_ENTRIES as usize).map(move |start| start..end.min(start + STEP_ENTRIES))
}
