"""Caches that lease the memory whose extra hits pay for it. Only their requests leave here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from memtrade_broker.pricing.book import Floats
from memtrade_protocol.units import GIB, SLAB_BYTES
from memtrade_sim.memory_trace.model import STEPS_PER_DAY
from memtrade_sim.miss_curves import MissCurve

# The sizes that a consumer weighs, in slabs: none, and then up to 256 GiB.
SIZES = np.concatenate(([0.0], np.unique(np.round(np.geomspace(1, 4096, 48)))))
# An r3.large on demand: $0.166 an hour for 15.25 GiB.
VM_NANOUSD_PER_GIB_HOUR = 166e6 / 15.25
SMALLEST_VM_GIB = 2
LOCAL_SHARE_OF_BEST_HITS = (0.8, 0.9)
BUDGET_SHARE = 0.5
"""Of the VM's price. Extra hits are worth about a quarter of it at most, so it never binds."""
SPREAD = 0.5
"""The standard deviation of the logarithms of a consumer's data size and of its VM's price."""
GROUPS = 12
DAILY_SWING = 0.2
PEAK_SPREAD_DAYS = 0.1
NOISE_PER_STEP = 0.01
NOISE_KEPT = 0.95


@dataclass(frozen=True, eq=False)
class Consumers:
    """A row for each consumer. Values are in nano-dollars per GiB-hour at average traffic."""

    hit_ratios: Floats
    """At each of SIZES."""
    marginal_values: Floats
    """Of each step up SIZES. They never rise: a plateau is averaged with the cliff behind it."""
    budgets_nanousd_per_hour: Floats
    groups: NDArray[np.int64]
    traffic: Floats
    """By step and group, against the average."""

    def ask(self, step: int, price: int) -> tuple[NDArray[np.int64], Floats]:
        """Each consumer's place in SIZES, and its cap: as in the SDK, its budget over its size."""
        least_values = max(price, 1) / self.traffic[step][self.groups]
        places = np.count_nonzero(self.marginal_values >= least_values[:, None], axis=1)
        gibs = np.maximum(SIZES[places], 1) * SLAB_BYTES / GIB
        return places, np.floor(self.budgets_nanousd_per_hour / gibs)


def draw_consumers(
    curves: Sequence[MissCurve], count: int, steps: int, risk: float, seed: int
) -> Consumers:
    chance = np.random.default_rng([abs(seed), seed < 0])
    traffic = _draw_traffic(steps, chance)
    kinds = chance.integers(len(curves), size=count)
    scales, dearness = chance.lognormal(0, SPREAD, (2, count))
    local_shares = chance.uniform(*LOCAL_SHARE_OF_BEST_HITS, count)
    hit_ratios, local_bytes = np.empty((count, len(SIZES))), np.empty(count)
    for kind, curve in enumerate(curves):
        rows = kinds == kind
        log_sizes, hits = np.log(np.maximum(curve.sizes_bytes, 1)), 1 - curve.miss_ratios
        local_bytes[rows] = np.exp(np.interp(local_shares[rows] * hits[-1], hits, log_sizes))
        totals = local_bytes[rows, None] + SIZES * SLAB_BYTES / scales[rows, None]
        hit_ratios[rows] = np.interp(np.log(totals), log_sizes, hits)
    # A hit is worth what the consumer already pays for one: its VM's price over its hits.
    vm_nanousd_per_hour = np.maximum(local_bytes * scales / GIB, SMALLEST_VM_GIB) * dearness
    vm_nanousd_per_hour *= VM_NANOUSD_PER_GIB_HOUR
    local_hits = hit_ratios[:, :1]
    gains = (hit_ratios - local_hits) / np.maximum(local_hits, 0.01)
    gains *= vm_nanousd_per_hour[:, None] * (1 - risk) * GIB / SLAB_BYTES
    groups = chance.integers(GROUPS, size=count)
    return Consumers(
        hit_ratios, _hull_slopes(gains), vm_nanousd_per_hour * BUDGET_SHARE, groups, traffic
    )


def _hull_slopes(gains: Floats) -> Floats:
    """The slopes of each row's concave hull over SIZES."""
    by_size = np.ascontiguousarray(gains.T)
    slopes = np.full((len(SIZES) - 1, len(gains)), np.inf)
    for start in range(len(SIZES) - 1):
        steepest = np.zeros(len(gains))
        for end in range(len(SIZES) - 1, start, -1):
            chord = (by_size[end] - by_size[start]) / (SIZES[end] - SIZES[start])
            np.maximum(steepest, chord, out=steepest)
            np.minimum(slopes[end - 1], steepest, out=slopes[end - 1])
    return np.ascontiguousarray(slopes.T)


def _draw_traffic(steps: int, chance: np.random.Generator) -> Floats:
    """Each group has a daily peak at an hour of its own, and wanders about that cycle."""
    days = np.arange(steps)[:, None] / STEPS_PER_DAY - chance.normal(0, PEAK_SPREAD_DAYS, GROUPS)
    noise = chance.normal(0, NOISE_PER_STEP, (steps, GROUPS))
    for step in range(1, steps):
        noise[step] += NOISE_KEPT * noise[step - 1]
    return np.asarray((1 + DAILY_SWING * np.sin(2 * np.pi * days)) * np.exp(noise))
