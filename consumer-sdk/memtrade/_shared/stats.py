"""What one process has done with a shared cache, and what the cache's stores hold."""

import threading
from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class SharedCacheStats:
    """The first seven are of this process. The next four are as the stores tell them."""

    hits: int
    misses: int
    writes: int
    failed_writes: int
    unsettled_keys: int
    integrity_failures: int
    timeouts: int
    records: int
    used_bytes: int
    evictions: int
    expirations: int
    capacity_bytes: int
    slabs: int
    producers: int
    served_share: float
    attachments: int
    lease_state: str
    lease_error: str | None

    @property
    def hit_ratio(self) -> float:
        """The share of reads that hit, or 0 before the first."""
        return self.hits / max(self.hits + self.misses, 1)


class Counts:
    def __init__(self) -> None:
        self.forget_parent()

    def forget_parent(self) -> None:
        self._lock = threading.RLock()
        self._totals: Counter[str] = Counter()

    def add(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._totals[name] += amount

    def __getitem__(self, name: str) -> int:
        return self._totals[name]
