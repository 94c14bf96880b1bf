"""Which machines to enrol first, and what a month of the replayed market saves at one price."""

from dataclasses import dataclass

import numpy as np

from memtrade_protocol.units import GIB
from memtrade_sim.market.fleet import Fleet
from memtrade_sim.market.replay import STEP_HOURS, Outcome
from memtrade_sim.spot import TYPICAL_NANOUSD_PER_GIB_HOUR

MONTH_HOURS = 730
COVERED_SHARE = 0.95


@dataclass(frozen=True)
class Plan:
    producers: dict[str, int]
    """Mean offers in bytes, largest first, of as many machines as cover most of what was leased."""
    covered_share: float
    consumers: dict[str, int]
    """The bytes that each need not own, largest first."""
    price_nanousd_per_gib_hour: int
    is_price_given: bool
    owning_nanousd_per_month: int
    rent_nanousd_per_month: int
    saving_nanousd_per_month: int


def make_plan(fleet: Fleet, outcome: Outcome, price_nanousd_per_gib_hour: int | None) -> Plan:
    """The rent keeps the ratio to spot that it had in the replay."""
    price = price_nanousd_per_gib_hour or TYPICAL_NANOUSD_PER_GIB_HOUR
    leased = np.array([it.leased_bytes for it in outcome.steps])
    # An offer counts only as far as its owner left it free.
    offers = np.nan_to_num(np.minimum(fleet.offered_share, fleet.free_share)) * fleet.producer_bytes
    producers: dict[str, int] = {}
    offered, covered_share = np.zeros(fleet.steps), 0.0
    for at in np.argsort(-offers.mean(axis=0), kind="stable") if leased.any() else []:
        producers[fleet.producer_names[at]] = round(offers[:, at].mean())
        offered += offers[:, at]
        if (
            covered_share := float(np.minimum(offered, leased).sum() / leased.sum())
        ) >= COVERED_SHARE:
            break
    avoided = zip(fleet.consumer_names, map(round, outcome.avoided_bytes_by_consumer), strict=True)
    consumers = {name: size for name, size in sorted(avoided, key=lambda it: -it[1]) if size}
    spots = [it.spot_nanousd_per_gib_hour for it in outcome.steps]
    months = fleet.steps * STEP_HOURS / MONTH_HOURS
    rent = (
        round(outcome.rent_nanousd * price / np.average(spots, weights=leased) / months)
        if leased.any()
        else 0
    )
    owning = round(outcome.avoided_bytes / GIB * price * MONTH_HOURS)
    is_given = price_nanousd_per_gib_hour is not None
    return Plan(producers, covered_share, consumers, price, is_given, owning, rent, owning - rent)
