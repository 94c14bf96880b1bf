//! Signals are blocked in every thread and taken by the main one, so none interrupts a request.

use std::io;
use std::mem::MaybeUninit;
use std::ptr;
use std::time::Duration;

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, c_int, sigset_t};

/// The signals that ask the server to stop.
pub struct Signals(sigset_t);

impl Signals {
    /// Call it before any thread starts. A server of swap is deaf to all other signals that can be
    /// blocked, since most would end it or pause it, and the machine with it.
    pub fn block(stops_on_hangup: bool, blocks_all: bool) -> io::Result<Self> {
        let stopping = [SIGINT, SIGTERM, SIGQUIT].into_iter();
        let stopping = set_of(stopping.chain(stops_on_hangup.then_some(SIGHUP)));
        let blocked = if blocks_all { set_of(1..=libc::SIGRTMAX()) } else { stopping };
        // SAFETY: the set is initialised, and the old one is not asked for.
        match unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, ptr::null_mut()) } {
            0 => Ok(Self(stopping)),
            error => Err(io::Error::from_raw_os_error(error)),
        }
    }

    pub fn arrives_within(&self, wait: Duration) -> bool {
        let wait =
            libc::timespec { tv_sec: wait.as_secs() as _, tv_nsec: wait.subsec_nanos() as _ };
        // SAFETY: both structures are initialised, and the signal's details are not asked for.
        unsafe { libc::sigtimedwait(&self.0, ptr::null_mut(), &wait) > 0 }
    }
}

fn set_of(signals: impl IntoIterator<Item = c_int>) -> sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: sigemptyset initialises the set, and sigaddset refuses the C library's own signals.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}
