"""What memory costs."""

from datetime import datetime

from pydantic import Field

from memtrade_protocol.models.common import Reply


class Price(Reply):
    zone: str
    kind: str
    tier: str
    price_nanousd_per_gib_hour: int
    commission: float = Field(description="The broker's share of each payment.")
    producers: int
    free_slabs: int
    leased_slabs: int


class PricePoint(Reply):
    id: int
    zone: str
    price_nanousd_per_gib_hour: int
    created_at: datetime


class Quote(Reply):
    """What the same request to `POST /leases` would get now. It reserves nothing."""

    zone: str
    slabs: int
    available_slabs: int
    producers: int
    duration_seconds: float
    price_nanousd_per_gib_hour: int
    total_nanousd: int = Field(description="For all `slabs` over one term.")
    constraint: str | None = Field(description="What would keep it from being placed, if any.")
