//! Whether a link's fast tier is used. It must first be seen to work. After any failure the link
//! goes on over TCP, and tries the tier again at growing intervals.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use memtrade_tier::{Ask, Fabric, FabricKind, Lane, Route};

use crate::line::Line;
use crate::link::Link;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub(crate) struct FastTier {
    fabric: Fabric,
    route: OnceLock<Box<dyn Route>>,
    is_working: AtomicBool,
    trial: Mutex<Trial>,
    /// Moves no data. It keeps slabs mapped while channels come and go.
    scout: Mutex<Option<Line>>,
}

struct Trial {
    /// None while the tier works or is being tried.
    due_at: Option<Instant>,
    tried_at: Instant,
    pause: Duration,
    trouble: Option<String>,
}

impl FastTier {
    pub fn new(fabric: Fabric) -> Self {
        let now = Instant::now();
        let trial =
            Trial { due_at: Some(now), tried_at: now, pause: Duration::ZERO, trouble: None };
        let (route, is_working, scout) = Default::default();
        Self { fabric, route, is_working, trial: trial.into(), scout }
    }

    pub fn name(&self) -> &'static str {
        self.fabric.tier()
    }

    pub fn is_mapped(&self) -> bool {
        self.fabric.is_mapped()
    }

    pub fn is_working(&self) -> bool {
        self.is_working.load(Relaxed)
    }

    pub fn trouble(&self) -> Option<String> {
        self.trial.lock().unwrap().trouble.clone()
    }

    pub fn open_lane(
        &self,
        producer: &mut dyn Ask,
        most_bytes: usize,
    ) -> io::Result<Box<dyn Lane>> {
        if self.route.get().is_none() {
            let _ = self.route.set(match self.fabric.kind {
                FabricKind::Rdma => memtrade_verbs::route(&self.fabric)?,
                _ => memtrade_mapped::route(&self.fabric)?,
            });
        }
        self.route.get().expect("it was just set").open_lane(producer, most_bytes)
    }

    pub fn prepare_slabs(&self, link: &Link, until: Instant) -> bool {
        let kept = self.scout.lock().unwrap().take().filter(Line::has_lane);
        let open = || Line::open(link, 0, 0, Instant::now() + link.patience);
        let Ok(mut scout) = kept.map_or_else(open, Ok) else { return false };
        let Ok(is_done) = scout.enter_all(link, Some(until)) else { return false };
        *self.scout.lock().unwrap() = Some(scout);
        is_done
    }

    pub fn suspend(&self, error: &io::Error) {
        if self.is_working.swap(false, Relaxed) {
            self.put_off(error);
        }
    }

    fn put_off(&self, error: &io::Error) {
        let mut trial = self.trial.lock().unwrap();
        let has_lasted = trial.tried_at.elapsed() > LONGEST_PAUSE;
        trial.pause = if has_lasted {
            FIRST_PAUSE
        } else {
            (trial.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE)
        };
        trial.due_at = Some(Instant::now() + trial.pause);
        trial.trouble =
            Some(format!("{} over {} does not work: {error}", self.name(), self.fabric.id()));
    }

    fn claim_trial(&self) -> bool {
        let (mut trial, now) = (self.trial.lock().unwrap(), Instant::now());
        let is_due = trial.due_at.take_if(|at| *at <= now).is_some();
        if is_due {
            trial.tried_at = now;
        }
        is_due
    }

    fn try_out(&self, link: &Link) {
        let outcome = Line::try_tier(link, self);
        let mut trial = self.trial.lock().unwrap();
        match outcome {
            Some(Ok(())) => {
                trial.trouble = None;
                self.is_working.store(true, Relaxed);
            }
            Some(Err(error)) => {
                drop(trial);
                self.put_off(&error);
            }
            // The producer could not be reached at all, which says nothing of the tier.
            None => trial.due_at = Some(Instant::now()),
        }
    }
}

pub(crate) fn try_if_due(link: &Link) {
    link.fast_tier.iter().filter(|tier| tier.claim_trial()).for_each(|tier| tier.try_out(link));
}

/// A fabric that swallows packets takes a while to fail, which must not hold up writes.
pub(crate) fn try_in_background_if_due(link: &Arc<Link>) {
    let Some(tier) = link.fast_tier.as_ref().filter(|tier| tier.claim_trial()) else { return };
    let own = link.clone();
    let work = move || own.fast_tier.iter().for_each(|tier| tier.try_out(&own));
    if let Err(error) = thread::Builder::new().name("memtrade-tier".into()).spawn(work) {
        tier.put_off(&error);
    }
}
