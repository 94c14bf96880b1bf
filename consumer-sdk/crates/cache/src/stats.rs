use memtrade_lease::Standing;
use serde::Serialize;

/// What has happened since the cache was opened.
#[derive(Debug, Default, Clone, Serialize)]
pub struct Counts {
    pub hits: u64,
    pub misses: u64,
    pub writes: u64,
    pub failed_writes: u64,
    pub evictions: u64,
    pub expirations: u64,
    pub lost_slabs: u64,
    pub lost_entries: u64,
    pub moved_entries: u64,
    pub integrity_failures: u64,
}

#[derive(Debug, Clone, Serialize)]
pub struct Stats {
    #[serde(flatten)]
    pub counts: Counts,
    #[serde(flatten)]
    pub standing: Standing,
    pub entries: usize,
    pub payload_bytes: u64,
    pub capacity_bytes: u64,
    /// Local memory for the keys, the index and the allocator.
    pub index_bytes: usize,
    pub slabs: usize,
    pub producers: usize,
    pub timeouts: u64,
    pub throttled: u64,
}
