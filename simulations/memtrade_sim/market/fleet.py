"""Turns a trace into producers with forecast offers, and consumers with too little memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from memtrade_protocol.errors import InvalidInput
from memtrade_sim.forecast import WARM_UP_STEPS, offers
from memtrade_sim.memory_trace import STEP_SECONDS, Machine, MemoryTrace
from memtrade_sim.memory_trace.model import STEPS_PER_DAY, Floats
from memtrade_sim.parallel import Progress, run_all

FEWEST_STEPS = 24


@dataclass(frozen=True)
class Split:
    consumer_share: float = 0.5
    kept_share: float = 1
    """Of a consumer's median use."""
    term_seconds: float = 600
    risk: float = 0.01


@dataclass(frozen=True, eq=False)
class Fleet:
    """Tables have a row for each step after the warm-up, a column a machine, and NaN in gaps."""

    producer_bytes: Floats
    free_share: Floats
    offered_share: Floats
    consumer_bytes: Floats
    used_share: Floats
    local_share: Floats
    """The part of its memory that each consumer keeps."""
    warm_up_seconds: int = 0
    producer_names: Sequence[str] = ()
    consumer_names: Sequence[str] = ()

    @property
    def steps(self) -> int:
        return len(self.free_share)

    @property
    def seconds(self) -> int:
        return self.steps * STEP_SECONDS

    def needed_bytes(self, steps: int | slice = slice(None)) -> Floats:
        """Each consumer's use beyond what it keeps."""
        overflow = np.nan_to_num(self.used_share[steps] - self.local_share).clip(0)
        return np.asarray(overflow * self.consumer_bytes)

    def resized(self, producer_bytes: int | None, consumer_bytes: int | None) -> Self:
        """The same shares of other capacities. None keeps the trace's."""

        def sized(capacities: Floats, size_bytes: int | None) -> Floats:
            return capacities if size_bytes is None else np.full_like(capacities, size_bytes)

        return replace(
            self,
            producer_bytes=sized(self.producer_bytes, producer_bytes),
            consumer_bytes=sized(self.consumer_bytes, consumer_bytes),
        )


def split_fleet(trace: MemoryTrace, split: Split, progress: Progress | None = None) -> Fleet:
    """The machines that were fullest in the warm-up consume, and are sized by their use in it."""
    steps = round(trace.days * STEPS_PER_DAY)
    if steps < FEWEST_STEPS:
        raise InvalidInput("the trace is too short for a market; give two hours or more")
    warm_up = min(WARM_UP_STEPS, steps // 2)
    first_steps = {
        it: round((it.start_seconds - trace.start_seconds) / STEP_SECONDS) for it in trace.machines
    }
    median_use = {
        it: 1 - float(np.nanmedian(it.free_share[: warm_up - first]))
        for it, first in first_steps.items()
        if first < warm_up < first + len(it.free_share)
    }
    if not median_use or len(trace.machines) < 2:
        raise InvalidInput(
            "a market needs two machines that run at the same time; give a trace of a whole fleet"
        )
    count = round(len(trace.machines) * split.consumer_share)
    count = min(max(count, 1), len(trace.machines) - 1)
    consumers = sorted(median_use, key=lambda it: -median_use[it])[:count]
    chosen = set(consumers)
    producers = [it for it in trace.machines if it not in chosen]

    def table(machines: list[Machine], series: list[Floats]) -> Floats:
        rows = np.full((steps, len(machines)), np.nan)
        for column, (machine, values) in enumerate(zip(machines, series, strict=True)):
            rows[first_steps[machine] : first_steps[machine] + len(values), column] = values
        return rows[warm_up:]

    histories = [it.free_share for it in producers]
    forecast = partial(offers, horizon_seconds=split.term_seconds, risk=split.risk)
    return Fleet(
        np.array([it.capacity_bytes for it in producers], dtype=float),
        table(producers, histories),
        table(producers, run_all(forecast, histories, progress)),
        np.array([it.capacity_bytes for it in consumers], dtype=float),
        table(consumers, [1 - it.free_share for it in consumers]),
        np.array([median_use[it] * split.kept_share for it in consumers]),
        warm_up * STEP_SECONDS,
        [it.name for it in producers],
        [it.name for it in consumers],
    )
