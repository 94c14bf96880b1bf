"""Steps a fleet through the exchange, and adds up what happened."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memtrade_broker.ledger.meter import MILLION
from memtrade_broker.pricing.plugins import load_policy
from memtrade_broker.pricing.policy import SeenRequest, ZoneSnapshot, decide
from memtrade_broker.pricing.spot.history import SpotHistory
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import GIB, SLAB_BYTES
from memtrade_sim.market.exchange import STEP_US, Exchange
from memtrade_sim.market.fleet import Fleet
from memtrade_sim.memory_trace import STEP_SECONDS
from memtrade_sim.memory_trace.model import Floats

STEP_HOURS = STEP_SECONDS / 3600


@dataclass(frozen=True)
class Rules:
    term_seconds: float
    spot: SpotHistory
    policy: str = "fixed"
    commission: float = 0.05
    seed: int = 0


class Step(NamedTuple):
    needed_bytes: float
    served_bytes: float
    producer_bytes: float
    owner_bytes: float
    leased_bytes: float
    spot_nanousd_per_gib_hour: int

    @property
    def owner_share(self) -> float:
        return self.owner_bytes / (self.producer_bytes or math.nan)

    @property
    def busy_share(self) -> float:
        return (self.owner_bytes + self.leased_bytes) / (self.producer_bytes or math.nan)


@dataclass(frozen=True)
class Outcome:
    """A share is None when there was nothing to take it of."""

    producer_bytes: int
    requests: int
    filled: float | None
    partly_filled: float | None
    need_served: float | None
    utilisation_before: float | None
    utilisation_after: float | None
    revoked: float | None
    avoided_bytes: int
    """What consumers would have to own, beyond what they keep, to have as much need served."""
    avoided_share: float | None
    """Of the memory of all machines."""
    owning_nanousd: int
    rent_nanousd: int
    commission_nanousd: int
    saving: float | None
    steps: list[Step]
    avoided_bytes_by_consumer: list[float]


def replay(fleet: Fleet, rules: Rules) -> Outcome:
    market = _Market(fleet, rules)
    steps = [market.advance(step) for step in range(fleet.steps)]
    market.exchange.close(fleet.steps)
    total = Step(*np.sum(steps, axis=0))
    by_consumer = list(map(_as_good_bytes, fleet.needed_bytes().T, market.served_byte_steps))
    avoided_bytes = round(sum(by_consumer))
    owning_nanousd = round(avoided_bytes / GIB * total.spot_nanousd_per_gib_hour * STEP_HOURS)
    rent_nanousd = -market.exchange.books.consumers_nanousd
    return Outcome(
        producer_bytes=int(fleet.producer_bytes.sum()),
        requests=market.requests,
        filled=_share(market.filled, market.requests),
        partly_filled=_share(market.partly_filled, market.requests),
        need_served=_share(total.served_bytes, total.needed_bytes),
        utilisation_before=_share(total.owner_bytes, total.producer_bytes),
        utilisation_after=_share(total.owner_bytes + total.leased_bytes, total.producer_bytes),
        revoked=_share(market.exchange.revoked_slabs, market.exchange.sold_slabs),
        avoided_bytes=avoided_bytes,
        avoided_share=_share(
            avoided_bytes, fleet.producer_bytes.sum() + fleet.consumer_bytes.sum()
        ),
        owning_nanousd=owning_nanousd,
        rent_nanousd=rent_nanousd,
        commission_nanousd=market.exchange.books.commission_nanousd,
        saving=_share(owning_nanousd - rent_nanousd, owning_nanousd),
        steps=steps,
        avoided_bytes_by_consumer=by_consumer,
    )


def _as_good_bytes(needed_bytes: Floats, served_byte_steps: float) -> float:
    """The least owned memory that serves as much of the need as the leases did.

    It is the peak if they served all of it, and one lucky lease does not count as the peak.
    """
    sizes = np.concatenate([[0], np.unique(needed_bytes[needed_bytes > 0])])
    steps_above = len(needed_bytes) - np.searchsorted(np.sort(needed_bytes), sizes[:-1], "right")
    served_by_size = np.concatenate([[0], np.cumsum(np.diff(sizes) * steps_above)])
    return float(np.interp(served_byte_steps, served_by_size, sizes))


class _Market:
    def __init__(self, fleet: Fleet, rules: Rules) -> None:
        self.fleet = fleet
        self.rules = rules
        self.exchange = Exchange(
            len(fleet.producer_bytes),
            len(fleet.consumer_bytes),
            term_steps=math.ceil(rules.term_seconds / STEP_SECONDS),
            commission_ppm=round(rules.commission * MILLION),
        )
        self.requests = self.filled = self.partly_filled = 0
        self.served_byte_steps = np.zeros_like(fleet.consumer_bytes)
        self._arrivals = np.random.default_rng(abs(rules.seed))
        self._policy = load_policy(rules.policy)
        self._price: int | None = None
        self._memory: dict[str, Any] = {}
        self._seen: list[SeenRequest] = []

    def advance(self, step: int) -> Step:
        """Leases are sold on what was known before the step; then owners take what they need."""
        fleet, exchange = self.fleet, self.exchange
        spot = self.rules.spot.at(self.rules.spot.start_seconds + step * STEP_SECONDS)
        free_bytes = fleet.free_share[step] * fleet.producer_bytes
        reporting = ~np.isnan(free_bytes)
        sellable = _slabs(fleet.offered_share[step] * fleet.producer_bytes * reporting)
        lendable = _slabs(fleet.free_share[step - 1] * fleet.producer_bytes) if step else sellable
        needed_bytes = fleet.needed_bytes(step)

        exchange.expire(step)
        price = self._reprice(step, spot, sellable)
        exchange.open_offers(step, sellable.tolist(), lendable.tolist())
        self._ask(step, np.ceil(needed_bytes / SLAB_BYTES).astype(int).tolist(), price)
        excess = (np.array(exchange.lent_slabs) - _slabs(free_bytes)) * reporting
        for producer in np.flatnonzero(excess > 0).tolist():
            exchange.take_back(step, producer, int(excess[producer]))

        lent_bytes = np.array(exchange.lent_slabs) * SLAB_BYTES
        assert not np.any(lent_bytes > free_bytes), "a slab is both lent and used by its owner"
        served_bytes = np.minimum(needed_bytes, np.array(exchange.leased_slabs) * SLAB_BYTES)
        self.served_byte_steps += served_bytes
        return Step(
            needed_bytes=float(needed_bytes.sum()),
            served_bytes=float(served_bytes.sum()),
            producer_bytes=float(fleet.producer_bytes[reporting].sum()),
            owner_bytes=float(np.nansum(fleet.producer_bytes - free_bytes)),
            leased_bytes=float(lent_bytes[reporting].sum()),
            spot_nanousd_per_gib_hour=spot,
        )

    def _reprice(self, step: int, spot: int, sellable: NDArray[np.int64]) -> int:
        lent = np.array(self.exchange.lent_slabs)
        snapshot = ZoneSnapshot(
            "simulated",
            now_us=step * STEP_US,
            producers=int(np.count_nonzero(sellable)),
            free_slabs=int((sellable - lent).clip(0).sum()),
            leased_slabs=int(lent.sum()),
            price_nanousd_per_gib_hour=self._price,
            spot_nanousd_per_gib_hour=spot,
            requests=self._seen,
            memory=self._memory,
        )
        self._price, self._memory, fault = decide(self._policy, snapshot)
        if fault:
            raise InvalidInput(f"the price policy {self.rules.policy} {fault}")
        return self._price

    def _ask(self, step: int, needed_slabs: list[int], price: int) -> None:
        self._seen = []
        for consumer in self._arrivals.permutation(len(needed_slabs)).tolist():
            lacking = needed_slabs[consumer] - self.exchange.leased_slabs[consumer]
            if lacking > 0:
                placed = self.exchange.lease(step, consumer, lacking, price)
                self.requests += 1
                self.filled += placed == lacking
                self.partly_filled += 0 < placed < lacking
            if needed_slabs[consumer]:
                held = min(self.exchange.leased_slabs[consumer], needed_slabs[consumer])
                self._seen.append(SeenRequest(needed_slabs[consumer], None, held))


def _slabs(size_bytes: Floats) -> NDArray[np.int64]:
    return (np.nan_to_num(size_bytes) // SLAB_BYTES).astype(int)


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
