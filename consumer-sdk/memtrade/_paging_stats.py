"""What a page store has done and what it holds."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, slots=True, kw_only=True)
class ProducerStats:
    producer_id: str
    slabs: int
    is_up: bool
    round_trip_ms: float


@dataclass(frozen=True, slots=True, kw_only=True)
class PagingStats:
    """Counts run from the opening of the store; sizes and the lease are as of now."""

    lease_id: str
    lease_state: str
    lease_error: str | None
    renewals: int
    durability: str
    # "healthy", "rebuilding", "degraded", "evacuating" or "damaged".
    health: str
    size_bytes: int
    leased_bytes: int
    stored_pages: int
    compressed_bytes: int
    pool_pages: int
    pool_bytes: int
    remote_pages: int
    remote_bytes: int
    disk_pages: int
    degraded_pages: int
    lost_pages: int
    zero_writes: int
    page_reads: int
    page_writes: int
    pool_reads: int
    remote_reads: int
    disk_reads: int
    failed_reads: int
    sent_bytes: int
    received_bytes: int
    # How many grants use each of "tcp", "rdma" and "cxl" now, and why one has fallen back to TCP.
    tiers: dict[str, int] = dataclasses.field(hash=False)
    tier_trouble: str | None
    # Batches of reads or writes that a producer's CPU served, and those that bypassed it.
    tcp_batches: int
    direct_batches: int
    corrupt_splits: int
    disk_errors: int
    rebuilt_pages: int
    prefetched_pages: int
    prefetch_hits: int
    prefetch_coverage: float
    prefetch_accuracy: float
    producers: tuple[ProducerStats, ...]

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """From the store's report. Fields that this class lacks are left out."""
        known = {field.name: fields[field.name] for field in dataclasses.fields(cls)}
        known["producers"] = tuple(ProducerStats(**producer) for producer in fields["producers"])
        return cls(**known)
