"""Replays the broker's forecaster over a trace and scores what it would have offered."""

import numpy as np

from memtrade_broker.forecast import arima
from memtrade_broker.forecast.fitting import Shares
from memtrade_broker.forecast.outlook import (
    DAY_STEPS,
    HISTORY_STEPS,
    HORIZONS_STEPS,
    Model,
    horizon_index,
    risk_index,
)
from memtrade_broker.forecast.signals import History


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
