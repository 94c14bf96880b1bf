"""Turns a machine's history of free memory into an outlook. Pure, so any worker can run it."""

from collections.abc import Sequence

import numpy as np

from memtrade_broker.forecast.calibration import calibrate, new_low_limits
from memtrade_broker.forecast.fitting import FEWEST_STEPS, Shares, tune_model
from memtrade_broker.forecast.outlook import (
    DAY_STEPS,
    HISTORY_STEPS,
    HORIZONS_STEPS,
    RISKS,
    Model,
    Outlook,
)
from memtrade_broker.forecast.signals import History, blended, tune_blend

UNPROVEN_SHARE = 0.5
"""What is sold of a bound that no past lease has tested."""


def refresh(free_share: Shares, previous: Outlook | None, tune: bool) -> Outlook:
    """The outlook after the last step of `free_share`, in which NaN is a gap.

    Tune once a day. Otherwise the model and blends of `previous` are applied to the new steps.
    """
    model, blends = (previous.model, list(previous.blends)) if previous else (None, [])
    history = History(np.asarray(free_share, np.float64)[-HISTORY_STEPS:])
    if not len(history.filled) or np.isnan(history.filled[-1]):
        nothing = ((0.0,) * len(RISKS),) * (len(HORIZONS_STEPS) + 1)
        return Outlook(model, 0.0, nothing, tuple(blends))
    if tune and can_tune(history):
        model, blends = tune_for(history, range(len(HORIZONS_STEPS)))
    model_lows = history.model_lows(model or Model())
    rows = [
        bounds(history, model_lows[row], blends[row] if blends else (), steps, 1)[:, 0]
        for row, steps in enumerate(HORIZONS_STEPS)
    ]
    rows.append(beyond_horizons(rows[-1]))
    table = tuple(tuple(row.tolist()) for row in rows)
    return Outlook(model, float(history.filled[-1]), table, tuple(blends))


def can_tune(history: History) -> bool:
    return not np.isnan(history.filled[-1]) and history.known_steps[-1] >= FEWEST_STEPS


def tune_for(history: History, rows: Sequence[int]) -> tuple[Model, list[tuple[float, ...]]]:
    """The best model, and the best blend for each of these rows of HORIZONS_STEPS."""
    model = tune_model(history.filled)
    model_lows = history.model_lows(model, max(rows) + 1)
    blends = []
    for row in rows:
        steps = HORIZONS_STEPS[row]
        blends.append(tune_blend(history.signals(model_lows[row], steps), history.actuals(steps)))
    return model, blends


def bounds(
    history: History, model_low: Shares, blend: Sequence[float], horizon_steps: int, last_steps: int
) -> Shares:
    """The bounds after each of the `last_steps`: a row for each risk, a column for each step."""
    estimates = blended(history.signals(model_low, horizon_steps), blend)
    estimates = np.minimum(estimates, history.filled)
    calibrated = calibrate(history, estimates, horizon_steps, last_steps)

    # Until a machine has shown a whole day and a whole lease, its record proves little.
    proven = history.known_steps[-last_steps:] / (DAY_STEPS + horizon_steps)
    lowest = np.fmin(calibrated, history.week_low[-last_steps:])
    cautious = lowest * (UNPROVEN_SHARE + (1 - UNPROVEN_SHARE) * proven)
    limits = new_low_limits(history, horizon_steps, last_steps)
    return np.minimum(np.where(proven < 1, cautious, calibrated), limits)


def beyond_horizons(longest_bounds: Shares) -> Shares:
    """The bounds for a lease that is longer than any calibrated one."""
    return longest_bounds * UNPROVEN_SHARE
