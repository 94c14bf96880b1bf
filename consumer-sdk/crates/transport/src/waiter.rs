use std::time::Duration;

use crate::channel::Channel;
use crate::socket::{BriefPoll, wait_for};

/// Waits for several channels at once.
#[derive(Default)]
pub struct Waiter {
    sockets: Vec<libc::pollfd>,
    brief_poll: BriefPoll,
}

impl Waiter {
    /// Makes room, so that waiting for this many allocates nothing.
    pub fn reserve(&mut self, channels: usize) {
        self.sockets.clear();
        self.sockets.reserve(channels);
    }

    /// Returns when one of the channels can send or receive more, or after `timeout`.
    pub fn wait<'a>(&mut self, channels: impl Iterator<Item = &'a Channel>, timeout: Duration) {
        self.sockets.clear();
        for channel in channels.filter(|channel| !channel.is_idle()) {
            let Some(interest) = channel.interest() else { return };
            self.sockets.push(interest);
        }
        if self.sockets.is_empty() || !self.brief_poll.run(&mut self.sockets) {
            wait_for(&mut self.sockets, timeout);
        }
    }
}
