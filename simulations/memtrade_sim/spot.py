"""A generated spot history, for simulations that are given none."""

import math
import random

from memtrade_broker.pricing.spot import SpotHistory

DAY_SECONDS = 86_400
# A memory-optimised instance at about 60% off its on-demand price.
TYPICAL_NANOUSD_PER_GIB_HOUR = 3_000_000
MEAN_SECONDS_BETWEEN_CHANGES = 3600
DAILY_SWING = 0.08
DRIFT_SPREAD = 0.12
DRIFT_MEMORY_SECONDS = 2 * DAY_SECONDS
SPIKE_CHANCE = 0.01
SPIKE_FACTORS = (1.5, 2.5)


def generated_spot_history(days: float, seed: int) -> SpotHistory:
    """Starts at time 0: a daily swing, a drift that returns to the mean, and rare spikes."""
    chance = random.Random(f"spot {seed}")
    end_seconds = max(days, 0) * DAY_SECONDS
    times: list[float] = []
    prices: list[int] = []
    seconds, drift = 0.0, 0.0
    while seconds <= end_seconds:
        swing = DAILY_SWING * math.sin(2 * math.pi * seconds / DAY_SECONDS)
        spike = chance.uniform(*SPIKE_FACTORS) if chance.random() < SPIKE_CHANCE else 1
        times.append(seconds)
        prices.append(round(TYPICAL_NANOUSD_PER_GIB_HOUR * math.exp(swing + drift) * spike))
        wait_seconds = math.ceil(chance.expovariate(1 / MEAN_SECONDS_BETWEEN_CHANGES))
        kept = math.exp(-wait_seconds / DRIFT_MEMORY_SECONDS)
        drift = kept * drift + chance.gauss(0, DRIFT_SPREAD * math.sqrt(1 - kept**2))
        seconds += wait_seconds
    return SpotHistory(times, prices, end_seconds, ["generated"], records=len(times))
