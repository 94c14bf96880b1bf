"""The spot prices of a simulation: a history, a fixed one, that of AWS now, or generated ones."""

import math
import random
import time
from contextlib import suppress
from typing import Any

from memtrade_broker.pricing.spot.feeds import open_feed
from memtrade_broker.pricing.spot.history import SpotHistory
from memtrade_broker.pricing.spot.reading import read_spot_history
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import format_usd, parse_usd

DAY_SECONDS = 86_400
# A memory-optimised instance at about 60% off its on-demand price.
TYPICAL_NANOUSD_PER_GIB_HOUR = 3_000_000
MEAN_SECONDS_BETWEEN_CHANGES = 3600
DAILY_SWING = 0.08
DRIFT_SPREAD = 0.12
DRIFT_MEMORY_SECONDS = 2 * DAY_SECONDS
SPIKE_CHANCE = 0.01
SPIKE_FACTORS = (1.5, 2.5)


def choose_spot(
    days: float, seed: int, day_first: bool | None, spot: str | None, **choice: Any
) -> tuple[SpotHistory, str]:
    """The prices and a line about them. `choice` selects from a file, for `read_spot_history`."""
    price = None
    with suppress(InvalidInput):
        price = parse_usd(spot or "")
    if spot == "aws":
        zone, kind = choice.pop("zone", None), choice.pop("instance_type", None)
        price = open_feed(f"aws:{kind or ''}").price(zone or "", time.time())
    if spot is not None and price is None:
        history = read_spot_history(spot, day_first=day_first, **choice)
        return history, history.describe()
    if any(choice.values()):
        raise InvalidInput("--zone and the --instance flags describe a file; name it with --spot")
    if price is None:
        return generated_spot_history(days, seed), "No --spot given, so spot prices are generated"
    if price == 0:
        raise InvalidInput(f"--spot cannot be {spot}; give dollars per GiB-hour, such as 0.003")
    return SpotHistory([0], [price], 0), f"Memory costs {format_usd(price)} per GiB-hour to own"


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
