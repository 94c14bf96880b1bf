"""What a cache has done and what it holds."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheStats:
    """Counts run from the opening of the cache; sizes and the lease are as of now."""

    hits: int
    misses: int
    writes: int
    failed_writes: int
    evictions: int
    expirations: int
    entries: int
    payload_bytes: int
    capacity_bytes: int
    index_bytes: int
    slabs: int
    producers: int
    lost_slabs: int
    lost_entries: int
    moved_entries: int
    integrity_failures: int
    timeouts: int
    throttled: int
    renewals: int
    lease_state: str
    lease_error: str | None
    review_error: str | None

    @property
    def hit_ratio(self) -> float:
        """The share of reads that hit, or 0 before the first."""
        return self.hits / max(self.hits + self.misses, 1)
