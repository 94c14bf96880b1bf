"""The built-in price policies. No I/O.

Requests show the demand at one price only. In a busy zone, the searching policies therefore wobble
the price a little and measure how demand answers. A quiet zone would give them only noise, so
there they take the requests at face value and stay near a quarter of spot.
"""

import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, Literal, Self

import numpy as np

from memtrade_broker.pricing.book import Floats, Requests, offered_at, supply_of
from memtrade_broker.pricing.policy import OPENING_SHARE, ZoneSnapshot, opening_price

Objective = Literal["revenue", "volume"]

LOWEST_SHARE = 0.01
"""Of spot. The search never cuts the price below it."""
LOWEST_RISE = 1.001
"""That limit rises only this much a step, so that a spike in spot neither lifts nor pins it."""
BUSY_REQUESTS = 30
QUIET_STEP = 1.05
BUSY_STEP = 1.5
SOLD_OUT_SHARE = 0.9
WOBBLE = 0.005
# An elasticity is the share of demand that is lost for each share that the price rises.
LEAST_ELASTICITY = 0.02
ELASTICITY_RANGE = (0.2, 5.0)
FORGETTING = 0.9
PEAK_GAIN = 0.05
CANDIDATES = 801


def worth(objective: Objective, prices: Any, sold_slabs: Any) -> Floats:
    return np.asarray(sold_slabs * prices if objective == "revenue" else sold_slabs, np.float64)


@dataclass(frozen=True)
class FixedShare:
    share: float = OPENING_SHARE

    def next_price(self, snapshot: ZoneSnapshot) -> int:
        return math.ceil(snapshot.spot_nanousd_per_gib_hour * self.share)


@dataclass
class _Learned:
    """What a search keeps between calls. Prices and demand are logarithms."""

    prices: list[float] = field(default_factory=list)
    demands: list[float] = field(default_factory=list)
    answered: float = 0.0
    moved: float = 0.0
    peak: float | None = None
    wobble: float = 0.0

    @classmethod
    def recall(cls, memory: dict[str, Any]) -> Self:
        """The memory may be that of another policy, which the operator has since replaced."""
        return cls(**memory) if set(memory) == {it.name for it in fields(cls)} else cls()

    def observe(self, price: float, demand_slabs: float) -> None:
        self.prices = [*self.prices[-2:], math.log(price)]
        self.demands = [*self.demands[-2:], math.log(demand_slabs)]
        if len(self.prices) < 3:
            return
        # Second differences cancel a trend in demand, such as the morning's rise.
        move, answer = (a - 2 * b + c for a, b, c in (self.prices, self.demands))
        self.answered = FORGETTING * self.answered - answer * float(np.sign(move))
        self.moved = FORGETTING * self.moved + abs(move)

    def peak_slabs(self, elasticity: float) -> float:
        """The demand at which revenue peaks, which is where the elasticity is 1.

        Traffic changes what memory is worth, and so the best price, far more than the best amount.
        """
        demand = self.demands[-1]
        last = demand if self.peak is None else self.peak
        self.peak = last + PEAK_GAIN * (demand + math.log(elasticity) - last)
        return math.exp(self.peak)

    @property
    def elasticity(self) -> float:
        return self.answered / self.moved if self.moved > WOBBLE else 0.0


class _Search:
    objective: ClassVar[Objective]

    def next_price(self, snapshot: ZoneSnapshot) -> int:
        spot = snapshot.spot_nanousd_per_gib_hour
        earlier = snapshot.memory.pop("lowest_price", snapshot.price_nanousd_per_gib_hour or spot)
        lowest = max(min(spot * LOWEST_SHARE, earlier * LOWEST_RISE), 1)
        target = self._target(snapshot)
        snapshot.memory["lowest_price"] = lowest
        return round(min(max(target, lowest), spot))

    def _target(self, snapshot: ZoneSnapshot) -> float:
        spot = snapshot.spot_nanousd_per_gib_hour
        price = snapshot.price_nanousd_per_gib_hour or opening_price(spot)
        requests = Requests.of(snapshot.requests)
        learned = _Learned.recall(snapshot.memory)
        snapshot.memory.clear()
        accepting = requests.caps >= price
        demand_slabs = float(requests.slabs[accepting].sum())
        if accepting.sum() < BUSY_REQUESTS or not price or not demand_slabs:
            return self._at_face_value(snapshot, requests, price)
        learned.observe(price, demand_slabs)
        capped = np.isfinite(requests.caps[accepting]).mean() > 0.5
        if learned.elasticity > LEAST_ELASTICITY or (capped and self.objective == "revenue"):
            target = self._from_elasticity(snapshot, requests, price, demand_slabs, learned)
        else:
            target = self._at_face_value(snapshot, requests, price / math.exp(learned.wobble))
        learned.wobble = -WOBBLE if learned.wobble > 0 else WOBBLE
        snapshot.memory.update(asdict(learned))
        return target * math.exp(learned.wobble)

    def _at_face_value(self, snapshot: ZoneSnapshot, requests: Requests, price: float) -> float:
        """Only a shortage, a floor or a cap that turns a sale away moves the price off its home."""
        spot, supply = snapshot.spot_nanousd_per_gib_hour, supply_of(snapshot)
        home, offered = opening_price(spot), float(offered_at(supply, price))
        sold_out = 0 < offered * SOLD_OUT_SHARE <= requests.filled_slabs.sum()
        if sold_out:
            return price * QUIET_STEP if requests.wanted_at(price * QUIET_STEP) > offered else price
        floors = [it.floor_nanousd_per_gib_hour for it in supply]
        prices = np.array([home, *floors, *requests.caps[requests.caps < home]], np.float64)
        prices = prices[(prices >= spot * LOWEST_SHARE) & (prices <= spot)]
        sold = np.minimum(requests.wanted_at(prices), offered_at(supply, prices))
        # A dearer price must sell more. That it earns more from the same leases is no reason.
        worths = worth(self.objective, np.minimum(prices, home), sold)
        best = prices[worths == worths.max(initial=0)]
        target = min(best, key=lambda it: abs(it - home), default=home)
        return float(np.clip(target, price / QUIET_STEP - 1, price * QUIET_STEP + 1))

    def _from_elasticity(
        self,
        snapshot: ZoneSnapshot,
        requests: Requests,
        price: float,
        demand_slabs: float,
        learned: _Learned,
    ) -> float:
        """The price that sells the most or, for revenue, the peak if that is dearer."""
        measured = learned.elasticity if learned.moved > WOBBLE else 1.0
        elasticity = float(np.clip(measured, *ELASTICITY_RANGE))
        prices = price * BUSY_STEP ** np.linspace(-1, 1, CANDIDATES)
        wanted = demand_slabs * (prices / price) ** -elasticity
        # Running leases answer late, but their caps already tell who would leave.
        wanted = np.where(prices > price, np.minimum(wanted, requests.wanted_at(prices)), wanted)
        sold = np.minimum(wanted, offered_at(supply_of(snapshot), prices))
        if not any(it.slabs for it in supply_of(snapshot)):
            return price / math.exp(learned.wobble)  # Nothing is for sale, so nothing is learned.
        if not sold.any():
            return self._at_face_value(snapshot, requests, price)
        clearing = float(prices[sold == sold.max()][-1])
        if self.objective == "volume":
            return clearing
        peak = price * (demand_slabs / learned.peak_slabs(elasticity)) ** (1 / max(elasticity, 1))
        peak = min(peak, price * BUSY_STEP)
        if peak > price:
            # Stop short of caps that would cost more than the rise earns, wobble included.
            rises = np.linspace(price / math.exp(learned.wobble), peak, CANDIDATES)
            peak = rises[np.argmax(rises * requests.wanted_at(rises * math.exp(2 * WOBBLE)))]
        return max(clearing, float(peak))


class MaxRevenue(_Search):
    objective = "revenue"


class MaxVolume(_Search):
    objective = "volume"
