"""Replays the broker's forecaster over a trace and scores what it would have offered."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import Self

import numpy as np

from memtrade_broker.forecast import arima
from memtrade_broker.forecast.fitting import Shares
from memtrade_broker.forecast.outlook import (
    DAY_STEPS,
    HISTORY_STEPS,
    HORIZONS_STEPS,
    STEP_SECONDS,
    Model,
    horizon_index,
    risk_index,
)
from memtrade_broker.forecast.signals import History, coming_lows, lows
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import format_duration
from memtrade_sim.memory_trace import Machine
from memtrade_sim.parallel import Progress, run_all

WARM_UP_STEPS = 2 * DAY_STEPS
HOUR_STEPS = DAY_STEPS // 24
OURS = "Memtrade"


@dataclass(frozen=True)
class Score:
    """Sums of shares of memory, over the leases that were scored."""

    leases: int
    offered: float
    available: float
    lost: float

    @classmethod
    def of(cls, offered: Shares, actuals: Shares) -> Self:
        lost = np.maximum(offered - actuals, 0.0)
        return cls(len(offered), float(offered.sum()), float(actuals.sum()), float(lost.sum()))

    @classmethod
    def total(cls, scores: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*map(astuple, scores), strict=True)))

    @property
    def yield_share(self) -> float:
        return (self.offered - self.lost) / self.available if self.available else 0.0

    @property
    def revoked_share(self) -> float:
        return self.lost / self.offered if self.offered else 0.0


@dataclass(frozen=True, eq=False)
class Replay:
    """One machine's scored leases. Steps count from its first sample."""

    name: str
    steps: Sequence[int]
    offers: Shares
    actuals: Shares
    scores: dict[str, Score]
    """By rule, ours first."""


def offers(free_share: Shares, horizon_seconds: float, risk: float) -> Shares:
    """Element t is for a lease that starts with step t, and comes from the steps before t.

    It is what a broker gets by refreshing at every step and tuning at every whole day. The same
    functions run here on a day of steps at once, and for one horizon.
    """
    free_share = np.asarray(free_share, np.float64)
    row = min(horizon_index(horizon_seconds), len(HORIZONS_STEPS) - 1)
    found = np.zeros(len(free_share))
    model = Model()
    blend: tuple[float, ...] = ()
    for midnight in range(0, len(free_share), DAY_STEPS):
        oldest = max(midnight - HISTORY_STEPS, 0)
        if midnight and arima.can_tune(past := History(free_share[oldest:midnight])):
            model, (blend,) = arima.tune_for(past, [row])
        first, end = max(midnight, 1), min(midnight + DAY_STEPS, len(free_share))
        if first < end:
            history = History(free_share[oldest : end - 1])
            model_low = history.model_lows(model, row + 1)[row]
            bounds = arima.bounds(history, model_low, blend, HORIZONS_STEPS[row], end - first)
            found[first:end] = bounds[risk_index(risk)]
    return found if row == horizon_index(horizon_seconds) else arima.beyond_horizons(found)


def replay_all(
    machines: Sequence[Machine],
    horizon_seconds: float,
    risk: float,
    progress: Progress | None = None,
) -> list[Replay]:
    """A replay for each machine that has a whole lease after its warm-up."""
    needed_steps = WARM_UP_STEPS + math.ceil(horizon_seconds / STEP_SECONDS)
    long_enough = [it for it in machines if len(it.free_share) >= needed_steps]
    if not long_enough:
        longest_seconds = max(len(it.free_share) for it in machines) * STEP_SECONDS
        raise InvalidInput(
            f"the trace is too short: its longest machine covers "
            f"{format_duration(longest_seconds)}, but scoring needs a two-day warm-up and then "
            f"a lease of {format_duration(horizon_seconds)}; give a longer trace or more --days"
        )
    work = partial(replay, horizon_seconds=horizon_seconds, risk=risk)
    return run_all(work, long_enough, progress)


def replay(machine: Machine, horizon_seconds: float, risk: float) -> Replay:
    horizon_steps = math.ceil(horizon_seconds / STEP_SECONDS)
    actuals = coming_lows(machine.free_share, horizon_steps)
    steps = WARM_UP_STEPS + np.flatnonzero(~np.isnan(actuals[WARM_UP_STEPS:]))
    rules = {
        OURS: offers(machine.free_share, horizon_seconds, risk),
        **simple_offers(machine.free_share, horizon_steps),
    }
    scores = {rule: Score.of(found[steps], actuals[steps]) for rule, found in rules.items()}
    return Replay(machine.name, steps.tolist(), rules[OURS][steps], actuals[steps], scores)


def simple_offers(free_share: Shares, horizon_steps: int) -> dict[str, Shares]:
    """What rules of thumb would offer, indexed like `offers`."""
    last = np.r_[np.nan, History(free_share).filled[:-1]]
    hour_low = lows(last, HOUR_STEPS)
    errors = coming_lows(free_share, horizon_steps) - hour_low
    margins = np.zeros(len(free_share))
    for step in range(horizon_steps, len(free_share), HOUR_STEPS):
        ended = errors[: step - horizon_steps + 1][-HISTORY_STEPS:]
        if len(ended := ended[~np.isnan(ended)]):
            margins[step : step + HOUR_STEPS] = np.partition(ended, rank := len(ended) // 5)[rank]
    rules = {
        "last value": last,
        "minimum of the last hour": hour_low,
        "the same, plus the 20% quantile of its errors": hour_low + margins,
        "minimum of the last day": lows(last, DAY_STEPS),
    }
    return {rule: np.nan_to_num(found).clip(0.0, 1.0) for rule, found in rules.items()}
