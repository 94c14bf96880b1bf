//! Waits for faults. They come in bursts, and a sleeping thread is slow to wake, so the next one is
//! polled for briefly, for as long as that keeps paying.

use std::io::PipeReader;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use crate::mapping::must;
use crate::userfaultfd::{Event, Userfaultfd};

const POLL_FOR: Duration = Duration::from_micros(50);
/// After each poll in vain, twice as many waits go without one, up to this many.
const MAX_RESTS: u32 = 256;

pub struct Listener {
    /// Becomes readable when the region closes.
    closing: PipeReader,
    rests: u32,
    rests_left: u32,
}

impl Listener {
    pub fn new(closing: PipeReader) -> Self {
        Self { closing, rests: 0, rests_left: 0 }
    }

    /// How many events were read, which may be none.
    pub fn wait(&mut self, faults: &Userfaultfd, events: &mut [Event]) -> usize {
        let mut read = || must("read faults", faults.read(events)).len();
        if self.rests_left > 0 {
            self.rests_left -= 1;
        } else if let Some(count) = self.poll(&mut read) {
            return count;
        }
        let mut watched = [faults.as_raw_fd(), self.closing.as_raw_fd()].map(|fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        });
        // SAFETY: the array is as long as stated. An interruption only makes this return early.
        unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as _, -1) };
        read()
    }

    fn poll(&mut self, read: &mut impl FnMut() -> usize) -> Option<usize> {
        let deadline = Instant::now() + POLL_FOR;
        while Instant::now() < deadline {
            if let count @ 1.. = read() {
                self.rests /= 2;
                return Some(count);
            }
            // The thread that was just woken may be waiting for this very core.
            std::thread::yield_now();
        }
        self.rests = (2 * self.rests).clamp(1, MAX_RESTS);
        self.rests_left = self.rests;
        None
    }
}
