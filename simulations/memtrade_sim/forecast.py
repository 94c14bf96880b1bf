"""Replays the broker's forecaster over a trace and scores what it would have offered."""

import numpy as np

from memtrade_broker.forecast.arima import refresh
from memtrade_broker.forecast.fitting import Shares


def offers(free_share: Shares, horizon_seconds: float, risk: float) -> Shares:
    """Element t is for a lease that starts with step t, and comes from the steps before t."""
    outlooks = (refresh(free_share[:step], None, False) for step in range(len(free_share)))
    return np.array([it.bound_share(horizon_seconds, risk, it.latest_share) for it in outlooks])
