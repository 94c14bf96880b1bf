//! The fetches under way, so that concurrent reads of one value make one.
//!
//! A flight belongs to a version and not to a key. A read that starts after a write finds the new
//! version in the index, so it cannot join a fetch of the old one.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Instant;

use ahash::AHashMap;

/// The table gives back what a huge batch made it grow beyond this.
const IDLE_CAPACITY: usize = 4096;

/// The value, or None if its leader did not get it.
type Outcome = Option<Arc<[u8]>>;

#[derive(Default)]
pub(crate) struct Flight {
    outcome: Mutex<Option<Outcome>>,
    landed: Condvar,
}

impl Flight {
    pub fn land(&self, value: Option<&[u8]>) {
        let outcome = value.map(Arc::from);
        *self.outcome.lock().unwrap() = Some(outcome);
        self.landed.notify_all();
    }

    /// None if it has not landed by the deadline.
    pub fn wait(&self, deadline: Instant) -> Option<Outcome> {
        let left = deadline.saturating_duration_since(Instant::now());
        let outcome = self.outcome.lock().unwrap();
        self.landed.wait_timeout_while(outcome, left, |it| it.is_none()).unwrap().0.clone()
    }
}

/// A `Flight` is made only once somebody follows, so a read that is alone allocates nothing.
#[derive(Default)]
pub(crate) struct Flights(AHashMap<u64, Option<Arc<Flight>>>);

impl Flights {
    /// The flight to wait for. With None the caller leads, and must `close` the version.
    pub fn follow_or_lead(&mut self, version: u64) -> Option<Arc<Flight>> {
        match self.0.entry(version) {
            Entry::Occupied(led) => Some(led.into_mut().get_or_insert_default().clone()),
            Entry::Vacant(free) => free.insert(None).clone(),
        }
    }

    /// Takes no more followers. If there are some, the caller must land their flight.
    pub fn close(&mut self, version: u64) -> Option<Arc<Flight>> {
        let flight = self.0.remove(&version).flatten();
        if self.0.is_empty() && self.0.capacity() > IDLE_CAPACITY {
            self.0 = AHashMap::new();
        }
        flight
    }
}
