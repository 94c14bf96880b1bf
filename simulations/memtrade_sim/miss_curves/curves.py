"""The curves themselves, and generated ones for simulations that are given none."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from memtrade_broker.pricing.spot.history import list_counts
from memtrade_protocol.units import GIB, counted

# Near the middle of Twitter's published cache clusters.
DEFAULT_OBJECT_BYTES = 300
DEFAULT_REQUESTS_PER_SECOND = 5000.0

_SIZE_SHARES = np.geomspace(0.001, 1, 16)


@dataclass(frozen=True, eq=False)
class MissCurve:
    """At least two points. Sizes rise, and miss ratios never do."""

    name: str
    sizes_bytes: NDArray[np.float64]
    miss_ratios: NDArray[np.float64]
    requests_per_second: float


@dataclass(frozen=True)
class MissCurves:
    curves: list[MissCurve]
    dropped: dict[str, int] = field(default_factory=dict)
    # What was assumed or looked up, in words for people.
    notes: list[str] = field(default_factory=list)

    def describe(self) -> str:
        parts = [counted(len(self.curves), "miss-ratio curve"), *self.notes]
        if self.dropped:
            parts.append(f"rows dropped: {list_counts(self.dropped)}")
        return "; ".join(parts)


def generated_miss_curves(count: int, seed: int) -> MissCurves:
    """Power laws, as Zipf popularity gives, above a floor of first-time misses."""
    chance = np.random.default_rng(abs(seed))
    curves = []
    for number in range(1, count + 1):
        working_set_bytes = GIB * 2 ** chance.uniform(0, 7)
        floor = 10 ** chance.uniform(-2.5, -0.7)
        knee_share, steepness = 10 ** chance.uniform(-3, -1), chance.uniform(0.3, 1.2)
        tail = (1 + _SIZE_SHARES / knee_share) ** -steepness
        ratios = floor + (1 - floor) * (tail - tail[-1]) / (1 - tail[-1])
        sizes_bytes = np.round(working_set_bytes * _SIZE_SHARES)
        rate = float(round(10 ** chance.uniform(2.7, 4.4)))
        curves.append(MissCurve(f"generated{number}", sizes_bytes, ratios, rate))
    return MissCurves(curves, notes=["generated"])
