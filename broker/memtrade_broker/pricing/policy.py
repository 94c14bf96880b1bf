"""Price policies: functions of what the broker can see of one zone. No I/O."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class ZoneSnapshot:
    zone: str
    now_us: int
    producers: int
    free_slabs: int
    leased_slabs: int
    price_nanousd_per_gib_hour: int | None
    """None until the zone has had a price."""


class PricePolicy(Protocol):
    def next_price(self, snapshot: ZoneSnapshot) -> int:
        """Nano-dollars per GiB-hour for terms that start from now on."""


@dataclass(frozen=True)
class FixedPrice:
    price_nanousd_per_gib_hour: int

    def next_price(self, snapshot: ZoneSnapshot) -> int:
        return self.price_nanousd_per_gib_hour
