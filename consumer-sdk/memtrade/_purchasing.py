"""How much memory is worth its price. Everything here is a pure function."""

import math
from dataclasses import dataclass
from typing import Literal

from memtrade._curve import MissRatioCurve
from memtrade_protocol.models.common import MAX_AMOUNT_NANOUSD, MAX_SLABS
from memtrade_protocol.units import GIB, SLAB_BYTES, format_size, format_usd

# What 10 ms of a processor cost at 3.6 cents an hour: the price of a cheap query.
DEFAULT_VALUE_NANOUSD_PER_HIT = 100.0
SLABS_PER_GIB = GIB // SLAB_BYTES
# The allocator may leave a twelfth of the lease in holes. The margin also clears a cliff's edge.
USABLE_SLAB_BYTES = SLAB_BYTES * 11 // 12
# A step up must rest on this many sampled hits, or one lucky read could buy gigabytes.
MIN_SAMPLED_HITS = 8
# A change must gain this share of the rent that it adds or saves.
FRICTION = 0.25
# Reviews in a row that must agree. Shrinking waits longer, because it throws entries away.
REVIEWS_TO_GROW = 2
REVIEWS_TO_SHRINK = 5

Limit = Literal["budget", "max_size", "max_price", "supply"]


@dataclass(frozen=True, kw_only=True)
class Goal:
    """What the consumer wants."""

    value_nanousd_per_hit: float = DEFAULT_VALUE_NANOUSD_PER_HIT
    budget_nanousd_per_hour: int | None = None
    min_slabs: int = 1
    max_slabs: int = MAX_SLABS
    max_price_nanousd_per_gib_hour: int | None = None


@dataclass(frozen=True, kw_only=True)
class Situation:
    """The cache and the market now."""

    curve: MissRatioCurve
    slabs: int
    price_nanousd_per_gib_hour: int
    # Slabs that are added cost this until the next renewal.
    term_price_nanousd_per_gib_hour: int = 0
    risk: float = 0.0
    transfer_nanousd_per_hit: float = 0.0
    obtainable_slabs: int = MAX_SLABS


@dataclass(frozen=True, slots=True, kw_only=True)
class Advice:
    """The size at which more hits stop paying for their memory, beside the current one.

    Hit ratios are expected ones, after revocations. The surplus is the hits' worth less the rent.
    """

    size_bytes: int
    hit_ratio: float
    cost_nanousd_per_hour: int
    surplus_nanousd_per_hour: int
    limited_by: Limit | None
    current_size_bytes: int
    current_hit_ratio: float
    current_cost_nanousd_per_hour: int
    requests_per_second: float
    price_nanousd_per_gib_hour: int
    value_nanousd_per_hit: float
    risk: float
    curve: MissRatioCurve

    def __str__(self) -> str:
        limit = f", limited by {self.limited_by}" if self.limited_by else ""
        return (
            f"lease {format_size(self.size_bytes)}{limit}: {self.hit_ratio:.1%} hits for "
            f"{format_usd(self.cost_nanousd_per_hour)}/h (now "
            f"{format_size(self.current_size_bytes)}: {self.current_hit_ratio:.1%} for "
            f"{format_usd(self.current_cost_nanousd_per_hour)}/h, at "
            f"{self.requests_per_second:,.1f} reads/s)"
        )


@dataclass(frozen=True)
class Decision:
    slabs: int
    # What the latest reviews wanted, oldest first. Pass it to the next one.
    wishes: tuple[int, ...] = ()


def advise(now: Situation, goal: Goal) -> Advice:
    limit, most_slabs = min(_limits(now, goal).items(), key=lambda item: item[1])
    slabs = _best(now, goal, most_slabs)
    return Advice(
        size_bytes=slabs * SLAB_BYTES,
        hit_ratio=_hit_ratio(now, slabs),
        cost_nanousd_per_hour=math.ceil(_rent(now, slabs)),
        surplus_nanousd_per_hour=round(_surplus(now, goal, slabs)),
        limited_by=limit if _best(now, goal, MAX_SLABS) > most_slabs else None,
        current_size_bytes=now.slabs * SLAB_BYTES,
        current_hit_ratio=_hit_ratio(now, now.slabs),
        current_cost_nanousd_per_hour=math.ceil(_rent(now, now.slabs)),
        requests_per_second=now.curve.requests_per_second,
        price_nanousd_per_gib_hour=now.price_nanousd_per_gib_hour,
        value_nanousd_per_hit=goal.value_nanousd_per_hit,
        risk=now.risk,
        curve=now.curve,
    )


def decide(now: Situation, goal: Goal, wishes: tuple[int, ...] = ()) -> Decision:
    """The size to hold after this review: the advised one, once the gain is clear and lasts."""
    most_slabs = min(_limits(now, goal).values())
    best = _best(now, goal, most_slabs)
    if now.slabs > max(most_slabs, goal.min_slabs):
        return Decision(best)  # The budget does not wait.
    held_surplus = _surplus(now, goal, now.slabs)
    is_worth_moving = any(
        _surplus(now, goal, slabs) - held_surplus > FRICTION * _rent(now, abs(slabs - now.slabs))
        for slabs in _candidates(now, goal, most_slabs)
    )
    # Idle memory goes back even while it is free.
    if not is_worth_moving and now.price_nanousd_per_gib_hour:
        return Decision(now.slabs)
    wishes = (*wishes, best)[-REVIEWS_TO_SHRINK:]
    if len(wishes) >= REVIEWS_TO_GROW and (least := min(wishes[-REVIEWS_TO_GROW:])) > now.slabs:
        return Decision(least)
    if len(wishes) == REVIEWS_TO_SHRINK and max(wishes) < now.slabs:
        return Decision(max(wishes))
    return Decision(now.slabs, wishes)


def price_cap(goal: Goal, slabs: int) -> int | None:
    """The highest price per GiB-hour at which a lease of this size may be taken or renewed."""
    budget = goal.budget_nanousd_per_hour
    within_budget = budget and min(budget * SLABS_PER_GIB // slabs, MAX_AMOUNT_NANOUSD)
    caps = (within_budget, goal.max_price_nanousd_per_gib_hour)
    return min((cap for cap in caps if cap is not None), default=None)


def _limits(now: Situation, goal: Goal) -> dict[Limit, int]:
    limits: dict[Limit, int] = {"max_size": goal.max_slabs}
    price = max(now.price_nanousd_per_gib_hour, now.term_price_nanousd_per_gib_hour)
    if goal.budget_nanousd_per_hour is not None and price:
        limits["budget"] = goal.budget_nanousd_per_hour * SLABS_PER_GIB // price
    cap = goal.max_price_nanousd_per_gib_hour
    if cap is not None and now.price_nanousd_per_gib_hour > cap:
        limits["max_price"] = now.slabs
    limits["supply"] = max(now.obtainable_slabs, now.slabs)
    return limits


def _best(now: Situation, goal: Goal, most_slabs: int) -> int:
    """Every step of the curve is tried, since a cliff past a plateau may be worth reaching."""
    best = goal.min_slabs
    for slabs in _candidates(now, goal, most_slabs):
        if _surplus(now, goal, slabs) > _surplus(now, goal, best) and (
            slabs <= now.slabs or _sampled_hits(now, best, slabs) >= MIN_SAMPLED_HITS
        ):
            best = slabs
    return best


def _candidates(now: Situation, goal: Goal, most_slabs: int) -> list[int]:
    steps = {-(-size_bytes // USABLE_SLAB_BYTES) for size_bytes in now.curve.sizes_bytes}
    return [goal.min_slabs, *sorted(it for it in steps if goal.min_slabs < it <= most_slabs)]


def _sampled_hits(now: Situation, from_slabs: int, to_slabs: int) -> float:
    return (_hit_ratio(now, to_slabs) - _hit_ratio(now, from_slabs)) * now.curve.sampled_reads


def _hit_ratio(now: Situation, slabs: int) -> float:
    """A revoked slab is not billed, but the hits that its entries would have given are lost."""
    return (1 - now.curve.miss_ratio(slabs * USABLE_SLAB_BYTES)) * (1 - now.risk)


def _rent(now: Situation, slabs: int) -> float:
    return slabs * now.price_nanousd_per_gib_hour / SLABS_PER_GIB


def _surplus(now: Situation, goal: Goal, slabs: int) -> float:
    hits_per_hour = _hit_ratio(now, slabs) * now.curve.requests_per_second * 3600
    net_nanousd_per_hit = goal.value_nanousd_per_hit - now.transfer_nanousd_per_hit
    return hits_per_hour * net_nanousd_per_hit - _rent(now, slabs)
