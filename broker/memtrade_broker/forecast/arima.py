"""Turns a machine's history of free memory into an outlook."""

import numpy as np

from memtrade_broker.forecast.fitting import Shares
from memtrade_broker.forecast.outlook import HORIZONS_STEPS, RISKS, Outlook


def refresh(free_share: Shares, previous: Outlook | None, tune: bool) -> Outlook:
    """The outlook after the last step of `free_share`, in which NaN is a gap."""
    seen = np.clip(free_share[np.isfinite(free_share)], 0, 1) if len(free_share) else free_share
    seen = seen if len(seen) else np.zeros(1)
    lows = [float(seen[-steps:].min()) for steps in HORIZONS_STEPS] + [float(seen.min())]
    return Outlook(None, float(seen[-1]), tuple((low,) * len(RISKS) for low in lows))
