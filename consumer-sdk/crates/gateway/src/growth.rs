//! Whether a write should wait for the lease to grow, rather than evict.

use std::sync::Arc;
use std::time::{Duration, Instant};

use memtrade_cache::Cache;
use memtrade_wire::SLAB_BYTES;

use crate::sizer::Sizer;

/// How often a waiting write looks again.
pub const RECHECK: Duration = Duration::from_millis(5);
/// After this long without a new slab, writes go ahead and evict.
const PATIENCE: Duration = Duration::from_secs(5);
/// More than a key or value needs of the lease beside its bytes.
const OVERHEAD_BYTES: u64 = 128;
/// The names of the commands that can add data begin with these.
const GROWING_COMMANDS: [&str; 10] =
    ["set", "mset", "pset", "getset", "append", "incr", "decr", "copy", "rename", "exec"];

pub struct Growth {
    cache: Arc<Cache>,
    sizer: Arc<Sizer>,
    /// What may be written without another look at the cache.
    allowance_bytes: u64,
    looked_at: Instant,
    /// When writes began to wait, and how many slabs there were then.
    shortage: Option<(Instant, usize)>,
}

impl Growth {
    pub fn new(cache: Arc<Cache>, sizer: Arc<Sizer>) -> Self {
        Self { cache, sizer, allowance_bytes: 0, looked_at: Instant::now(), shortage: None }
    }

    /// Slabs come and go in the background, so an allowance does not last.
    pub fn start_batch(&mut self) {
        if self.looked_at.elapsed() > RECHECK {
            self.allowance_bytes = 0;
        }
    }

    /// Whether the request should be put off. Other clients are served meanwhile.
    pub fn holds_back(&mut self, args: &[&[u8]]) -> bool {
        let bytes = args.iter().map(|arg| arg.len() as u64 + OVERHEAD_BYTES).sum();
        bytes > self.allowance_bytes && may_add_data(args) && self.should_wait(bytes)
    }

    /// Accounts for a write. It waits only if the write is far larger than its request, as that of
    /// `COPY` or `EXEC` can be, since a command cannot be put off once it has begun.
    pub fn make_room(&mut self, key: &[u8], value: &[u8]) {
        let bytes = (2 * key.len() + value.len()) as u64 + OVERHEAD_BYTES;
        while bytes > self.allowance_bytes && self.should_wait(bytes) {
            std::thread::sleep(RECHECK);
        }
        self.allowance_bytes = self.allowance_bytes.saturating_sub(bytes);
    }

    fn should_wait(&mut self, bytes: u64) -> bool {
        let (usage, most_slabs) = (self.cache.usage(), self.sizer.most_slabs());
        (self.looked_at, self.allowance_bytes) = (Instant::now(), usage.headroom_bytes());
        if bytes <= self.allowance_bytes {
            self.shortage.take_if(|_| self.allowance_bytes - bytes > u64::from(SLAB_BYTES) / 8);
            return false;
        }
        if bytes > most_slabs as u64 * u64::from(SLAB_BYTES) {
            return false;
        }
        self.shortage.take_if(|(_, slabs)| usage.slabs > *slabs);
        if usage.slabs >= most_slabs || self.sizer.is_refused() {
            self.shortage = None;
        } else {
            self.sizer.demand(bytes);
            let (since, slabs) = self.shortage.get_or_insert((self.looked_at, usage.slabs));
            *slabs = usage.slabs;
            if since.elapsed() < PATIENCE {
                return true;
            }
        }
        self.allowance_bytes = u64::MAX;
        false
    }
}

pub fn may_add_data(args: &[&[u8]]) -> bool {
    let name = args.first().copied().unwrap_or_default();
    GROWING_COMMANDS.iter().any(|start| {
        name.get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start.as_bytes()))
    })
}
