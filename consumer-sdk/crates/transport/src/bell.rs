use std::sync::{Condvar, Mutex};
use std::time::Duration;

/// Wakes one background thread. A ring while it is awake is kept for its next wait.
#[derive(Default)]
pub struct Bell {
    has_rung: Mutex<bool>,
    rung: Condvar,
}

impl Bell {
    pub fn ring(&self) {
        *self.has_rung.lock().unwrap() = true;
        self.rung.notify_one();
    }

    pub fn wait(&self, timeout: Duration) {
        let has_rung = self.has_rung.lock().unwrap();
        *self.rung.wait_timeout_while(has_rung, timeout, |rung| !*rung).unwrap().0 = false;
    }
}
