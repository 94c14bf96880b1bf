"""Lowers an estimate until its own past offers would have kept to the risk.

The candidates form a ladder: from the estimate down to the week's low, and on down to nothing.
Each rung is replayed over the past leases, and the rung is chosen by what it would have offered
and lost. docs/forecasts.md gives the rule and the reason for each constant.
"""

import numpy as np
from numpy.typing import NDArray

from memtrade_broker.forecast.fitting import Shares
from memtrade_broker.forecast.outlook import CALIBRATION_STEPS, RISKS

UPPER_RUNGS = np.linspace(1.0, 0.0, 15)
"""How far each rung lies from the week's low (0) towards the estimate (1)."""
LOWER_RUNGS = np.array([0.995, 0.99, 0.98, 0.96, 0.93, 0.9, 0.85, 0.75, 0.6, 0.4, 0.2, 0.0])
"""Shares of the week's low, for a machine that keeps falling through it."""
WEEK_LOW_RUNG = len(UPPER_RUNGS) - 1

AIM = 0.8
"""Aim under the risk, since the future holds falls that the past did not."""
CEILING = 2.0
"""The multiple of the risk above which a rung is out, however much it would sell."""
# Prices are in memory left unsold for each unit of memory revoked, times the risk.
BASE_PRICE = 0.04
CAPACITY_PRICE = 0.03
HIGHEST_PRICE = 0.2
BELOW_WEEK_LOW_PRICE = 0.1

UNIT_SHARE = 2.0**-24
"""Sums of whole units are exact, so a choice does not depend on where the history starts."""


def calibrate(
    estimates: Shares, week_lows: Shares, actuals: Shares, horizon_steps: int, last_steps: int
) -> Shares:
    """The bounds after each of the `last_steps`: a row for each risk, a column for each step."""
    kept = slice(-(CALIBRATION_STEPS + last_steps - 1), None)
    ladder = _ladder(estimates[kept], week_lows[kept])
    is_known = ~np.isnan(actuals[kept])
    offered = np.rint(ladder * (is_known / UNIT_SHARE))
    revoked = np.maximum(offered - np.rint(np.nan_to_num(actuals[kept]) / UNIT_SHARE), 0.0)
    leases = _over_ended_leases(is_known[None] / UNIT_SHARE, horizon_steps, last_steps)
    offered, revoked = (
        _over_ended_leases(units, horizon_steps, last_steps) / np.maximum(leases, 1.0)
        for units in (offered, revoked)
    )
    rungs = _choose_rungs(offered, revoked)
    return np.take_along_axis(ladder[:, -last_steps:], rungs, axis=0)


def _ladder(estimates: Shares, week_lows: Shares) -> Shares:
    """A row for each rung, highest first."""
    top = np.maximum(np.nan_to_num(estimates), 0.0)
    low = np.fmin(week_lows, top)
    return np.concatenate([low + np.outer(UPPER_RUNGS, top - low), np.outer(LOWER_RUNGS, low)])


def _over_ended_leases(values: Shares, horizon_steps: int, last_steps: int) -> Shares:
    """For each of the last steps, sum over the leases in its window that had ended by then."""
    nows = np.arange(values.shape[1] - last_steps, values.shape[1])
    starts = np.maximum(nows + 1 - CALIBRATION_STEPS, 0)
    ends = np.maximum(nows + 1 - horizon_steps, 0)
    if last_steps == 1:
        only: Shares = values[:, starts[0] : ends[0]].sum(axis=1, keepdims=True)
        return only
    totals = np.pad(np.cumsum(values, axis=1), ((0, 0), (1, 0)))
    return totals[:, ends] - totals[:, starts]


def _choose_rungs(offered: Shares, revoked: Shares) -> NDArray[np.intp]:
    """From the mean offer and loss of each rung at each step, a rung for each risk and step."""
    risks = np.maximum(RISKS, 1e-9)[:, None, None]
    excess = np.maximum(revoked - AIM * risks * offered, 0.0)

    # A loss over the aim is priced in shares of the whole machine, so it weighs most where
    # little is free. That also spares a quiet machine from selling half for one spike a week.
    price = np.minimum(CAPACITY_PRICE / np.maximum(offered, UNIT_SHARE), HIGHEST_PRICE)
    worth = offered - (BASE_PRICE * revoked + price * excess) / risks
    avoidable = revoked - revoked[WEEK_LOW_RUNG]
    worth[avoidable > CEILING * risks * offered] = -np.inf
    # Searching upwards gives a tie to the lower rung.
    upper = WEEK_LOW_RUNG - worth[:, WEEK_LOW_RUNG::-1].argmax(axis=1)

    worth = offered - BELOW_WEEK_LOW_PRICE * excess / risks
    below = worth[:, WEEK_LOW_RUNG:].argmax(axis=1)
    rungs = np.where(below > 0, WEEK_LOW_RUNG + below, upper)
    # A tighter risk never gets a higher rung.
    ordered: NDArray[np.intp] = np.maximum.accumulate(rungs[::-1])[::-1]
    return ordered
