use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A run of failures with no success between them.
#[derive(Default)]
pub(crate) struct Streak {
    /// Spares the usual success the lock.
    is_running: AtomicBool,
    first_and_last: Mutex<Option<(Instant, Instant)>>,
}

impl Streak {
    pub fn extend(&self) {
        let (mut span, now) = (self.first_and_last.lock().unwrap(), Instant::now());
        *span = Some((span.map_or(now, |(first, _)| first), now));
        self.is_running.store(true, Relaxed);
    }

    pub fn end(&self) {
        if self.is_running.load(Relaxed) {
            let mut span = self.first_and_last.lock().unwrap();
            *span = None;
            self.is_running.store(false, Relaxed);
        }
    }

    /// In time and not in number, so that one stall that many threads see counts once.
    pub fn length(&self) -> Duration {
        self.first_and_last.lock().unwrap().map_or(Duration::ZERO, |(first, last)| last - first)
    }
}
