"""The best price of each step, found with the private curves that no policy may see."""

from typing import NamedTuple, get_args

import numpy as np

from memtrade_broker.pricing.book import Floats
from memtrade_broker.pricing.policies import LOWEST_SHARE, Objective, worth
from memtrade_sim.pricing.conditions import Conditions
from memtrade_sim.pricing.consumers import GROUPS, SIZES, Consumers

PRICE_RATIO = 1.002
"""Between neighbouring prices that are tried."""


class Best(NamedTuple):
    prices: Floats
    worths: Floats


def best_prices(consumers: Consumers, conditions: Conditions) -> dict[Objective, Best]:
    """Of prices that do equally well the highest wins, so for volume it clears the market."""
    spots = conditions.spot_nanousd_per_gib_hour
    usual_spot = float(np.median(spots))
    demands = [_demand(consumers.marginal_values[consumers.groups == it]) for it in range(GROUPS)]
    best = {it: Best(np.zeros(len(spots)), np.zeros(len(spots))) for it in get_args(Objective)}
    for step, spot in enumerate(spots):
        lowest = max(min(spot, usual_spot) * LOWEST_SHARE, 1)
        count = int(np.log(spot / lowest) / np.log(PRICE_RATIO)) + 2
        prices = np.round(np.geomspace(lowest, spot, count))
        wanted = sum(
            slabs[np.searchsorted(values, prices / traffic)]
            for (values, slabs), traffic in zip(demands, consumers.traffic[step], strict=True)
        )
        sold = np.minimum(wanted, conditions.offered_slabs[step])
        for objective, found in best.items():
            worths = worth(objective, prices, sold)
            found.worths[step] = worths.max()
            found.prices[step] = prices[worths == found.worths[step]][-1]
    return best


def _demand(marginal_values: Floats) -> tuple[Floats, Floats]:
    """Rising values, and the slabs that are worth each one or more."""
    slabs = np.broadcast_to(np.diff(SIZES), marginal_values.shape)[marginal_values > 0]
    values = marginal_values[marginal_values > 0]
    order = np.argsort(values)
    return values[order], np.append(np.cumsum(slabs[order][::-1])[::-1], 0)
