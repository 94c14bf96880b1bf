"""A made-up fleet, for when there is no trace."""

import numpy as np

from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import GIB
from memtrade_sim.memory_trace.model import (
    GENERATED,
    MAX_STEPS_IN_ALL,
    STEPS_PER_DAY,
    Floats,
    Machine,
    MemoryTrace,
)

# Monday 6 January 2025, so that weekends fall where the calendar has them.
START_SECONDS = 1_736_121_600.0
SIZES_GIB = (8, 16, 16, 32, 32, 32, 64, 64, 128, 256)
# Noise fades over about half an hour.
_NOISE_ECHO = 0.85 ** np.arange(24)


def generated_memory_trace(machines: int, days: float, seed: int) -> MemoryTrace:
    """A machine depends only on the seed, its number and the days, not on how many there are."""
    if not (machines > 0 and days > 0 and machines * days * STEPS_PER_DAY <= MAX_STEPS_IN_ALL):
        raise InvalidInput(
            f"cannot generate {machines:,} machines for {days:g} days; --machines times --days "
            f"must be above 0 and at most {MAX_STEPS_IN_ALL // STEPS_PER_DAY:,}"
        )
    day = np.arange(max(1, round(days * STEPS_PER_DAY))) / STEPS_PER_DAY
    swing = np.where(day % 7 < 5, 1.0, 0.5)
    waves = swing * np.cos(2 * np.pi * day), swing * np.sin(2 * np.pi * day)
    return MemoryTrace(GENERATED, [_machine(number, seed, waves) for number in range(machines)])


def _machine(number: int, seed: int, waves: tuple[Floats, Floats]) -> Machine:
    random = np.random.default_rng([seed % 2**64, number])
    steps = len(waves[0])
    capacity_bytes = SIZES_GIB[random.integers(len(SIZES_GIB))] * GIB
    peak = 2 * np.pi * random.normal(14, 3) / 24
    used = random.uniform(0.25, 0.7) + random.uniform(0, 0.15) * (
        np.cos(peak) * waves[0] + np.sin(peak) * waves[1]
    )
    shocks = random.normal(0, random.lognormal(-6, 0.7), steps + len(_NOISE_ECHO) - 1)
    used += np.convolve(shocks, _NOISE_ECHO, "valid")
    used += _level_shifts(random, steps) + _bursts(random, steps)
    free_share = np.clip(1 - used, 0, 0.98)
    return Machine(f"machine-{number + 1}", capacity_bytes, START_SECONDS, free_share)


def _level_shifts(random: np.random.Generator, steps: int) -> Floats:
    """A deployment moves the use to a new level about every five days."""
    starts = np.sort(random.integers(0, steps, random.poisson(steps / STEPS_PER_DAY / 5)))
    levels = random.normal(0, 0.06, len(starts) + 1)
    return np.repeat(levels, np.diff([0, *starts, steps]))


def _bursts(random: np.random.Generator, steps: int) -> Floats:
    """Jobs take memory at once and hold it for about half an hour; some machines run many."""
    count = random.poisson(random.lognormal(0, 1) * steps / STEPS_PER_DAY)
    starts = random.integers(0, steps, count)
    ends = np.minimum(starts + random.geometric(1 / 6, count), steps)
    heights = random.lognormal(-2.6, 0.7, count)
    changes = np.bincount(starts, heights, steps + 1) - np.bincount(ends, heights, steps + 1)
    return np.cumsum(changes[:steps], dtype=np.float64)
