"""Histories, the fleet, statements and budgets."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from memtrade_protocol.models.common import MAX_AMOUNT_NANOUSD, Page, Reply, Request

MAX_HISTORY_SECONDS = 400 * 86_400
DEFAULT_RUNWAY_SECONDS = 3 * 86_400

Month = Annotated[
    str, Field(pattern=r"^(19[7-9][0-9]|2[0-9]{3})-(0[1-9]|1[0-2])$", description="`YYYY-MM`, UTC.")
]
Order = Annotated[
    Literal["asc", "desc"], Field(description="`desc` lists the newest first, and pages backward.")
]


class MarketState(Reply):
    price_nanousd_per_gib_hour: int
    spot_nanousd_per_gib_hour: int
    producers: int = Field(description="Those that are active.")
    supply_bytes: int = Field(description="What is leased, and what is still for sale.")
    leased_bytes: int
    demand_bytes: int = Field(description="What is leased, and what leases in the queue lack.")
    utilisation: float = Field(description="Leased over supply, from 0 to 1. 0 with no supply.")


class MarketPoint(MarketState):
    at: datetime


class MarketHistory(Reply):
    zone: str = Field(description="`any` for the whole market, at its dearest zone's prices.")
    points: list[MarketPoint] = Field(description="Oldest first. The last is the present.")


class ZoneState(MarketState):
    zone: str


class MemoryBands(Reply):
    """Five bands that add up to the capacity."""

    capacity_bytes: int
    in_use_bytes: int = Field(description="By the owner, Silo left out.")
    silo_bytes: int = Field(description="The owner's pages that Silo still holds in memory.")
    harvested_bytes: int = Field(description="Taken from the owner's idle memory, and not leased.")
    leased_bytes: int = Field(description="Counted against free memory first, then harvested.")
    free_bytes: int = Field(description="The rest, the owner's headroom included.")


class MemoryPoint(MemoryBands):
    at: datetime


class MemoryHistory(Reply):
    producer_id: str
    points: list[MemoryPoint] = Field(
        description="Oldest first. The last is the present: all zeros unless it is serving."
    )


class Fleet(MemoryBands):
    """Every producer for an operator, and its own for a tenant. Memory is of those serving."""

    producers: int = Field(description="Active, draining or lost.")
    active: int
    draining: int
    lost: int
    observing: int
    paused: int
    lendable_bytes: int = Field(description="What they could lend, observing or paused ones too.")
    for_sale_bytes: int
    earned_nanousd: int = Field(description="Ever, including by those that have left.")


class StatementFigures(Reply):
    """Closing is opening plus deposits, allowance and earnings, less spending and payouts."""

    opening_nanousd: int = Field(description="Balance and held money when the month began.")
    deposits_nanousd: int
    allowance_nanousd: int = Field(description="What the monthly allowance added.")
    earned_nanousd: int = Field(description="After commission.")
    spent_nanousd: int
    payouts_nanousd: int
    closing_nanousd: int = Field(description="Balance and held money at its end, or now.")
    commission_nanousd: int = Field(description="What the market kept of this account's sales.")
    leased_gib_hours: float
    lent_gib_hours: float
    spot_cost_nanousd: int = Field(description="What was leased, at the spot price of the time.")
    savings_nanousd: int = Field(description="`spot_cost_nanousd` less `spent_nanousd`.")
    revocations: int = Field(description="Times that its leases lost slabs before their end.")
    revocations_caused: int = Field(description="Times that its producers' slabs were so lost.")


class Statement(StatementFigures):
    account_id: str
    account_name: str
    month: str


class Statements(Page[Statement]):
    """One for each account. Pass the last `account_id` as `starting_after` for the next page."""

    month: str
    months: list[str] = Field(description="This one and those with any activity, newest first.")
    total: StatementFigures = Field(description="Over every page.")


class BudgetUpdate(Request):
    """Replaces the whole budget: a field that is left out goes back to its default."""

    monthly_allowance_nanousd: int | None = Field(
        None,
        gt=0,
        le=MAX_AMOUNT_NANOUSD,
        description="Once a month, balance and held money together are topped up to this.",
    )
    low_balance_nanousd: int | None = Field(
        None, gt=0, le=MAX_AMOUNT_NANOUSD, description="Warn while the balance is below this."
    )
    runway_seconds: int = Field(
        DEFAULT_RUNWAY_SECONDS,
        ge=0,
        le=MAX_HISTORY_SECONDS,
        description="Warn if the balance would last less than this. 0 never warns.",
    )


class Budget(Reply):
    account_id: str
    monthly_allowance_nanousd: int | None
    low_balance_nanousd: int | None
    runway_seconds: int
    next_allowance_at: datetime | None


class BalanceWarning(Reply):
    account_id: str
    account_name: str
    reason: Literal["below_threshold", "running_out"]
    balance_nanousd: int
    low_balance_nanousd: int | None
    spend_nanousd_per_hour: int = Field(description="What its running leases cost.")
    runs_out_at: datetime | None = Field(description="At that spend. None if not within a century.")
