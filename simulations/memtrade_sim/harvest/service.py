"""A modelled service: pages that are used at different rates, and a swap device that costs time."""

import math
import operator
import random
from dataclasses import dataclass

from memtrade_producer.harvest.machine import Observation
from memtrade_protocol.units import GIB, KIB, MIB

PAGE_BYTES = 4 * KIB
SERVICE_BYTES = 8 * GIB
FAULT_SECONDS = 200e-6
SILO_HIT_SECONDS = 10e-6
PREFETCH_BYTES_PER_SECOND = 64 * MIB
DAY_SECONDS = 86_400
# The kernel's idea of coldest is rough: this share of each reclaim falls on any page at all.
MISTAKEN_SHARE = 0.02
# Shares of the service's memory and the mean seconds between uses of a page, hottest first:
# a hot quarter, a warm band from a minute to half a day, and a part that is all but dead.
BANDS = [
    (0.25, 5.0),
    *((0.035, 60 * 2.08**step) for step in range(10)),
    (0.40, 30.0 * DAY_SECONDS),
]
BURST_SECONDS = 600
BURST_REUSE_SECONDS = 120
DRIFT_SECONDS = 600


@dataclass(frozen=True)
class Workload:
    name: str
    noise: float = 0.01
    """Of the metric, from second to second."""
    drift: float = 0.0
    """Of the metric, over minutes."""
    other_stall: float = 0.0
    """The mean share of time stalled for reasons other than harvesting."""
    bursts_per_day: int = 0
    night_load: float = 1.0


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("steady"),
        Workload("noisy", noise=0.07, drift=0.02, other_stall=0.0002),
        Workload("bursty", bursts_per_day=4),
        Workload("daily", night_load=0.1),
    )
}


class Service:
    """Each step is one second. The same seed gives every rule the same bursts and noise."""

    def __init__(self, workload: Workload, seed: int, silo_cooling_seconds: float = 0) -> None:
        self._workload = workload
        self._silo_cooling_seconds = silo_cooling_seconds
        # Out of the service but still in memory, until the newest of them has cooled.
        self._silo_pages = [0.0] * len(BANDS)
        self._silo_until_seconds = 0.0
        self._random = random.Random(f"{workload.name} {seed}")
        self._pages = [share * SERVICE_BYTES / PAGE_BYTES for share, _ in BANDS]
        self._out_pages = [0.0] * len(BANDS)
        self._use_chances: list[float] = []
        self._drift = 0.0
        self._stall_seconds = 0.0
        self._refaulted_pages = 0
        self._burst_offsets = [self._random.random() for _ in range(97)]
        self.now_seconds = 0
        self.slowdown = 0.0
        """The share of the last second that was lost to our reclaiming."""

    @property
    def out_bytes(self) -> int:
        return int(sum(self._out_pages)) * PAGE_BYTES

    @property
    def freed_bytes(self) -> int:
        return self.out_bytes - int(sum(self._silo_pages)) * PAGE_BYTES

    def reclaim(self, size_bytes: float) -> int:
        """Returns the bytes freed."""
        resident = [pages - out for pages, out in zip(self._pages, self._out_pages, strict=True)]
        total = sum(resident)
        wanted = min(size_bytes / PAGE_BYTES, total)
        mistaken_share = MISTAKEN_SHARE * wanted / total if total else 0
        left = wanted * (1 - MISTAKEN_SHARE)
        for band in reversed(range(len(resident))):
            mistaken = resident[band] * mistaken_share
            chosen = min(left, resident[band] - mistaken)
            self._out_pages[band] += mistaken + chosen
            self._cache(band, mistaken + chosen)
            left -= chosen
        return int(wanted) * PAGE_BYTES

    def prefetch(self, size_bytes: int) -> None:
        """Read back the most recently evicted pages, which are the warmest."""
        left = min(size_bytes, PREFETCH_BYTES_PER_SECOND) / PAGE_BYTES
        for band, out_pages in enumerate(self._out_pages):
            pages = min(left, out_pages - self._silo_pages[band])
            self._cache(band, pages)
            left -= pages

    def _cache(self, band: int, pages: float) -> None:
        if self._silo_cooling_seconds:
            self._silo_pages[band] += pages
            self._silo_until_seconds = self.now_seconds + self._silo_cooling_seconds

    def _fault(self) -> tuple[float, float]:
        """Bring back a second's pages. Returns how many, and the mean seconds that each took."""
        wanted = list(map(operator.mul, self._out_pages, self._use_chances))
        if not (pages := sum(wanted)):
            return 0, 0
        hits = list(map(operator.mul, self._silo_pages, self._use_chances))
        seconds = pages * FAULT_SECONDS - sum(hits) * (FAULT_SECONDS - SILO_HIT_SECONDS)
        # A service that waits for a page is not asking for the next.
        speed = 1 / (1 + seconds)
        self._out_pages = _less(self._out_pages, wanted, speed)
        is_cooling = self.now_seconds < self._silo_until_seconds
        self._silo_pages = (
            _less(self._silo_pages, hits, speed) if is_cooling else [0.0] * len(BANDS)
        )
        return pages * speed, seconds / pages

    def step(self) -> Observation:
        if self.now_seconds % 60 == 0:
            self._use_chances = self._chances_of_use()
        self.now_seconds += 1
        pages, seconds_each = self._fault()
        faults = int(pages + self._random.random())
        self._refaulted_pages += faults
        self.slowdown = faults * seconds_each
        self._stall_seconds += self.slowdown + self._other_stall_seconds()
        usage_bytes = SERVICE_BYTES - self.out_bytes
        return Observation(
            at_seconds=self.now_seconds,
            usage_bytes=usage_bytes,
            reclaimable_bytes=usage_bytes,
            stall_seconds=self._stall_seconds,
            refaulted_bytes=self._refaulted_pages * PAGE_BYTES,
            metric=(1 - self.slowdown) * self._luck(),
        )

    def _chances_of_use(self) -> list[float]:
        day = (1 - math.cos(2 * math.pi * self.now_seconds / DAY_SECONDS)) / 2
        load = self._workload.night_load + (1 - self._workload.night_load) * day
        longest_seconds = BURST_REUSE_SECONDS if self._is_bursting() else math.inf
        return [-math.expm1(-load / min(reuse, longest_seconds)) for _, reuse in BANDS]

    def _is_bursting(self) -> bool:
        if not self._workload.bursts_per_day:
            return False
        period_seconds = DAY_SECONDS // self._workload.bursts_per_day
        period, within_seconds = divmod(self.now_seconds, period_seconds)
        offset = self._burst_offsets[period % len(self._burst_offsets)]
        return 0 <= within_seconds - offset * (period_seconds - BURST_SECONDS) < BURST_SECONDS

    def _other_stall_seconds(self) -> float:
        """Short hiccups, about one a minute."""
        is_hiccup, length = self._random.random() < 1 / 60, self._random.expovariate(1)
        return is_hiccup * length * 60 * self._workload.other_stall

    def _luck(self) -> float:
        kept = 1 - 1 / DRIFT_SECONDS
        push = self._random.gauss(0, self._workload.drift * math.sqrt(1 - kept**2))
        self._drift = self._drift * kept + push
        return 1 + self._drift + self._random.gauss(0, self._workload.noise)


def _less(pages: list[float], wanted: list[float], speed: float) -> list[float]:
    return [count - back * speed for count, back in zip(pages, wanted, strict=True)]
