//! Work that goes on in another thread while a case does something to it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use super::wait_until;

const STALL_MICROSECONDS: u32 = 50_000;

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

/// Like [`during`], but the worker stops for a moment, wherever it is, as the event starts.
pub fn during_a_stall(mut work: impl FnMut() + Send, event: impl FnOnce()) {
    extern "C" fn stall(_: libc::c_int) {
        // SAFETY: it only makes a system call, as a signal handler may.
        unsafe { libc::usleep(STALL_MICROSECONDS) };
    }
    let worker = OnceLock::new();
    let work = || {
        // SAFETY: it has no preconditions.
        worker.get_or_init(|| unsafe { libc::gettid() });
        work();
    };
    during(work, || {
        // SAFETY: the handler touches no memory, and a thread that has ended is only an error.
        unsafe {
            libc::signal(libc::SIGUSR1, stall as *const () as libc::sighandler_t);
            libc::syscall(libc::SYS_tgkill, libc::getpid(), *worker.get().unwrap(), libc::SIGUSR1);
        }
        event();
    });
}
