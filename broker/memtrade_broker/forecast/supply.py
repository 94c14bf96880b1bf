"""A producer's recent supply, and the rule that turns it into slabs for sale. No I/O."""

from dataclasses import dataclass
from typing import Protocol, Self

STEPS_PER_WINDOW = 10


@dataclass(frozen=True, slots=True)
class SupplyHistory:
    first_seen_us: int
    lows: tuple[tuple[int, int], ...] = ()
    """The start of each step and the fewest lendable slabs reported in it, oldest first."""

    def record(self, now_us: int, lendable_slabs: int, window_us: int) -> Self:
        """Add a report and forget the steps that have left the window."""
        step_us = max(window_us // STEPS_PER_WINDOW, 1)
        start_us = now_us - now_us % step_us
        lows = {at_us: low for at_us, low in self.lows if 0 <= start_us - at_us <= window_us}
        lows[start_us] = min(lows.get(start_us, lendable_slabs), lendable_slabs)
        return type(self)(self.first_seen_us, tuple(sorted(lows.items())))


class Forecaster(Protocol):
    def sellable_slabs(
        self,
        history: SupplyHistory,
        now_us: int,
        term_us: int | None = None,
        risk: float | None = None,
    ) -> int:
        """How many slabs, leased ones included, should stay lendable for the whole term.

        With no term and no risk, the most that any request may be sold.
        """


@dataclass(frozen=True)
class RecentMinimum:
    """Sells the lowest recent supply whatever the term and risk, and less from a newcomer."""

    new_producer_share: float
    new_producer_period_us: int

    def sellable_slabs(
        self,
        history: SupplyHistory,
        now_us: int,
        term_us: int | None = None,
        risk: float | None = None,
    ) -> int:
        lowest = min((low for _, low in history.lows), default=0)
        if now_us - history.first_seen_us >= self.new_producer_period_us:
            return lowest
        return lowest * round(self.new_producer_share * 1_000_000) // 1_000_000
