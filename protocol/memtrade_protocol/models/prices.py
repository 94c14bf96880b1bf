"""What memory costs."""

from datetime import datetime

from pydantic import Field

from memtrade_protocol.models.common import Durable, Reply


class Price(Reply):
    zone: str
    kind: str
    tier: str
    price_nanousd_per_gib_hour: int
    spot_nanousd_per_gib_hour: int = Field(description="The last good spot price, or the anchor.")
    spot_is_anchor: bool = Field(description="The operator fixed it, and no feed gives it.")
    spot_at: datetime | None = Field(description="When the feed last gave it, if it ever has.")
    spot_error: str | None = Field(description="Set while the spot feed is failing.")
    policy: str = Field(description="The name of the price policy.")
    risk: float = Field(description="The share of sold memory that may be revoked early.")
    commission: float = Field(description="The broker's share of each payment.")
    producers: int
    free_slabs: int = Field(description="For sale at this price, for the shortest term.")
    withheld_slabs: int = Field(description="Free, but with a floor above this price.")
    leased_slabs: int


class PricePoint(Reply):
    id: int
    zone: str
    price_nanousd_per_gib_hour: int
    spot_nanousd_per_gib_hour: int
    created_at: datetime


class Quote(Durable):
    """What the same request to `POST /leases` would get now. It reserves nothing."""

    zone: str
    kind: str = "slabs"
    tier: str = Field("tcp", description="The one named, or else the slowest that it would get.")
    slabs: int
    available_slabs: int
    unforecast_slabs: int = Field(
        description="Of those, on producers with no current forecast to back `risk`."
    )
    producers: int
    duration_seconds: float
    price_nanousd_per_gib_hour: int
    total_nanousd: int = Field(description="For all `slabs` over one term.")
    risk: float = Field(description="The market's risk, or the request's if that is lower.")
    transfer_nanousd_per_gb: int = Field(
        description="The fee for traffic between zones if the zone is `any`, and otherwise 0."
    )
    spot_nanousd_per_gib_hour: int
    spot_is_anchor: bool = Field(description="The operator fixed it, and no feed gives it.")
    saving: float = Field(description="1 - price / spot, before any transfer fee.")
    spot_error: str | None = Field(description="Set while the spot price is an old one.")
    constraint: str | None = Field(description="What would keep it from being placed, if any.")
