//! Work that goes on in another thread while a case does something to it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use super::wait_until;

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// Repeats `work` from before `event` starts until after it has returned.
pub fn during<T>(mut work: impl FnMut() + Send, event: impl FnOnce() -> T) -> T {
    let (turns, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let _stop = SetOnDrop(&is_over);
        let worker = scope.spawn(|| {
            while !is_over.load(SeqCst) {
                work();
                turns.fetch_add(1, SeqCst);
            }
        });
        let let_it_work = || {
            let enough = turns.load(SeqCst) + 2;
            wait_until("the load", || turns.load(SeqCst) >= enough || worker.is_finished());
        };
        let_it_work();
        let outcome = event();
        let_it_work();
        outcome
    })
}
