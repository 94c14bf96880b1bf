"""Replays a key trace through the SDK's estimator, and holds its curve against exact LRU."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from memtrade import MissRatioCurve, _core
from memtrade_sim.parallel import Progress

BATCH_REQUESTS = 1 << 16
SCORED_SIZES = 100
GENERATED_REQUESTS = 1_000_000
GENERATED_KEYS = 200_000
GENERATED_LOOP_KEYS = 30_000


@dataclass(frozen=True)
class Point:
    size_keys: int
    size_bytes: int
    exact_miss_ratio: float
    estimated_miss_ratio: float

    @property
    def error(self) -> float:
        return abs(self.estimated_miss_ratio - self.exact_miss_ratio)


@dataclass(frozen=True)
class Comparison:
    """Errors are absolute differences of miss ratios, at sizes up to the one that holds every key.

    `mean_error` is over evenly spaced sizes. `mean_error_log` is over sizes that rise by a constant
    factor from a thousandth of that one, and so stresses the small caches that a sample sees worst.
    """

    requests: int
    keys: int
    sample_rate: float
    sampled_keys: int
    mean_error: float
    mean_error_log: float
    max_error: float
    curve: list[Point]


def compare(
    keys: Iterable[str], value_bytes: int, seed: int, progress: Progress | None = None
) -> Comparison:
    """`keys` must not be empty. A key that misses is stored, and all values are of one size."""
    estimator = _core.TraceEstimator(seed=seed, value_bytes=value_bytes)
    numbers: dict[str, int] = {}
    batches, remaining = [], iter(keys)
    while batch := list(islice(remaining, BATCH_REQUESTS)):
        estimator.replay(batch)
        batches.append(np.array([numbers.setdefault(key, len(numbers)) for key in batch], np.int32))
    trace, key_count = np.concatenate(batches), len(numbers)
    del batches, numbers
    estimate, exact = MissRatioCurve(**estimator.curve()), exact_miss_ratios(trace, progress)

    def points(sizes_keys: NDArray[np.float64]) -> list[Point]:
        return [
            Point(it, it * value_bytes, float(exact[it]), estimate.miss_ratio(it * value_bytes))
            for it in np.unique(np.ceil(sizes_keys).astype(int).clip(1, key_count)).tolist()
        ]

    even = points(np.linspace(0, key_count, SCORED_SIZES + 1)[1:])
    rising = points(np.geomspace(key_count / 1000, key_count, SCORED_SIZES))
    return Comparison(
        requests=len(trace),
        keys=key_count,
        sample_rate=estimate.sample_rate,
        sampled_keys=estimate.sampled_keys,
        mean_error=float(np.mean([point.error for point in even])),
        mean_error_log=float(np.mean([point.error for point in rising])),
        max_error=max(point.error for point in even + rising),
        curve=sorted({*even, *rising}, key=lambda point: point.size_keys),
    )


def exact_miss_ratios(
    trace: NDArray[np.int32], progress: Progress | None = None
) -> NDArray[np.float64]:
    """LRU's miss ratio for each size in keys, from none to all. Keys are numbered from zero.

    A key's depth is the number of requests since its last use, less those that repeat a key within
    that span: the earlier reuses whose own last use came later.
    """
    by_key = np.argsort(trace, kind="stable").astype(np.int32)
    is_reuse = trace[by_key[1:]] == trace[by_key[:-1]]
    last_use = np.full(len(trace), -1, np.int32)
    last_use[by_key[1:][is_reuse]] = by_key[:-1][is_reuse]
    reuses = np.flatnonzero(last_use >= 0).astype(np.int32)
    last_use = last_use[reuses]
    depths = _less_earlier_and_greater(reuses - last_use, last_use, progress)
    hits = np.bincount(depths, minlength=int(trace.max()) + 2).cumsum()
    return np.asarray(1 - hits / len(trace), np.float64)


def _less_earlier_and_greater(
    amounts: NDArray[np.int32], values: NDArray[np.int32], progress: Progress | None
) -> NDArray[np.int32]:
    """Each amount less the count of earlier values above its own, in no particular order.

    Partitioning by one bit at a time, from the top, keeps values with equal higher bits together
    and in order. Within such a group, a value with the bit clear is below each one with it set.
    """
    bits = int(values.max(initial=0)).bit_length()
    for done, bit in enumerate(reversed(range(bits)), 1):
        is_set = (values & (1 << bit)) != 0
        set_before = is_set.cumsum(dtype=np.int32) - is_set
        starts_group = np.diff(values >> (bit + 1), prepend=np.int32(-1)) != 0
        in_group = set_before - np.maximum.accumulate(set_before * starts_group)
        order = np.argsort(is_set, kind="stable")
        amounts, values = (amounts - in_group * ~is_set)[order], values[order]
        if progress:
            progress(done, bits)
    return amounts


def generated_keys(seed: int) -> Iterator[str]:
    """Popular keys by Zipf's law, mixed with a loop that puts a cliff in the curve."""
    random = np.random.default_rng(seed)
    popularity = np.arange(1, GENERATED_KEYS + 1) ** -0.9
    keys = random.choice(GENERATED_KEYS, GENERATED_REQUESTS, p=popularity / popularity.sum())
    in_loop = random.random(GENERATED_REQUESTS) < 0.25
    keys[in_loop] = GENERATED_KEYS + np.arange(in_loop.sum()) % GENERATED_LOOP_KEYS
    return map(str, keys.tolist())
