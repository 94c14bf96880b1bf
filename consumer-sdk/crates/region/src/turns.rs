use std::sync::{Mutex, MutexGuard};

/// A lock that its last holder cannot take straight back while another thread waits. It is built
/// from plain futexes, since a forked child would inherit `parking_lot`'s queue of dead threads.
#[derive(Default)]
pub struct Turns {
    next: Mutex<()>,
    current: Mutex<()>,
}

impl Turns {
    pub fn lock(&self) -> MutexGuard<'_, ()> {
        let _next = self.next.lock().unwrap();
        self.current.lock().unwrap()
    }
}
