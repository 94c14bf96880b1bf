"""What a cache has learnt of how its misses depend on its size."""

from bisect import bisect_right
from dataclasses import dataclass, field

from memtrade_protocol.units import parse_size


@dataclass(frozen=True, slots=True, kw_only=True)
class MissRatioCurve:
    """An estimate for an LRU cache, from a sample of the keys. Recent reads count most.

    `miss_ratios[i]` holds from `sizes_bytes[i]` up to the next size.

    >>> cache.advise().curve.miss_ratio("1GiB")
    0.07
    """

    sizes_bytes: tuple[int, ...] = field(repr=False)
    miss_ratios: tuple[float, ...] = field(repr=False)
    requests_per_second: float
    sample_rate: float
    sampled_keys: int
    sampled_reads: float

    def miss_ratio(self, size: str | int | float) -> float:
        """The share of reads that would miss if entries could fill `size`. 1 before any read."""
        steps = bisect_right(self.sizes_bytes, parse_size(size) if isinstance(size, str) else size)
        return self.miss_ratios[steps - 1] if steps else 1.0
