//! Waiting for sockets, asleep or briefly awake.

use std::io::{self, IoSlice};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

/// Going to sleep and being woken costs a third of a near producer's round trip.
const LONGEST_POLL: Duration = Duration::from_micros(50);
const SAVED_MICROS_PER_POLL: u32 = 8;
const DEBT_MICROS_PER_SKIPPED_POLL: u32 = 32;
const MOST_DEBT_MICROS_PER_POLL: u128 = 20_000;
const MOST_POLL_DEBT_MICROS: u32 = 100_000;

pub(crate) struct Socket(pub TcpStream);

impl Socket {
    /// Unlike `write_vectored`, it cannot raise SIGPIPE in a program that has not blocked it.
    pub fn send(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        // SAFETY: a message of zeros is valid. An `IoSlice` is an `iovec`, and these outlive the call.
        let sent = unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (parts.as_ptr() as _, parts.len() as _);
            libc::sendmsg(self.0.as_raw_fd(), &message, libc::MSG_NOSIGNAL)
        };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Drop for Socket {
    /// A forked child may hold the descriptor too, and the producer would count it as open.
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

pub(crate) fn interest(socket: &impl AsRawFd, events: i16) -> libc::pollfd {
    libc::pollfd { fd: socket.as_raw_fd(), events, revents: 0 }
}

/// False if the time ran out.
pub(crate) fn wait_for(sockets: &mut [libc::pollfd], timeout: Duration) -> bool {
    let timeout =
        libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
    // SAFETY: the pointers are to a live slice of that length and a local; the mask may be null.
    unsafe {
        libc::ppoll(sockets.as_mut_ptr(), sockets.len() as _, &timeout, std::ptr::null()) != 0
    }
}

/// Stays awake briefly for a reply, yielding the CPU to anyone who wants it. Polls that keep
/// failing become rare, so a far producer or a busy machine costs little.
#[derive(Default)]
pub(crate) struct BriefPoll {
    /// How many more replies to wait for asleep, after polling for one did not pay.
    polls_to_skip: u32,
    /// Microseconds that polling has lost, less those that it has saved.
    debt: u32,
}

impl BriefPoll {
    /// Whether one of the sockets became ready.
    pub fn run(&mut self, sockets: &mut [libc::pollfd]) -> bool {
        if self.polls_to_skip > 0 {
            self.polls_to_skip -= 1;
            return false;
        }
        let started_at = Instant::now();
        while !wait_for(sockets, Duration::ZERO) {
            std::thread::yield_now();
            let spent = started_at.elapsed();
            if spent > LONGEST_POLL {
                let lost = spent.as_micros().min(MOST_DEBT_MICROS_PER_POLL) as u32;
                self.debt = (self.debt + lost).min(MOST_POLL_DEBT_MICROS);
                self.polls_to_skip = self.debt / DEBT_MICROS_PER_SKIPPED_POLL;
                return false;
            }
        }
        self.debt = self.debt.saturating_sub(SAVED_MICROS_PER_POLL);
        true
    }
}
