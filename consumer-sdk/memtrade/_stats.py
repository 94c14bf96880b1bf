"""What a cache has done and what it holds."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheStats:
    """Counts run from the opening of the cache; sizes and the lease are as of now."""

    hits: int
    misses: int
    # Among the hits: those from the near cache, and those that shared another read's fetch.
    local_hits: int
    collapsed_reads: int
    writes: int
    failed_writes: int
    evictions: int
    expirations: int
    entries: int
    payload_bytes: int
    capacity_bytes: int
    index_bytes: int
    local_entries: int
    local_bytes: int
    policy: str
    # The adaptive policy's chance of following "lru" and "lfu"; None under the other policies.
    policy_weights: dict[str, float] | None = field(hash=False)
    slabs: int
    producers: int
    lost_slabs: int
    lost_entries: int
    moved_entries: int
    integrity_failures: int
    timeouts: int
    throttled: int
    # How many grants use each of "tcp", "rdma" and "cxl" now, and why one has fallen back to TCP.
    tiers: dict[str, int] = field(hash=False)
    tier_trouble: str | None
    # Batches of reads or writes that a producer's CPU served, and those that bypassed it.
    tcp_batches: int
    direct_batches: int
    renewals: int
    lease_state: str
    lease_error: str | None
    review_error: str | None

    @property
    def hit_ratio(self) -> float:
        """The share of reads that hit, or 0 before the first."""
        return self.hits / max(self.hits + self.misses, 1)
