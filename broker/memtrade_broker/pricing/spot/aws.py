"""Current spot prices from the EC2 API."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import Lock

from memtrade_broker.pricing.spot.ec2 import CALL_TIMEOUT_SECONDS, Ec2, Refused
from memtrade_broker.pricing.spot.history import (
    SpotRecord,
    SpotUnavailable,
    build_history,
    in_zone,
)
from memtrade_broker.pricing.spot.instances import is_zone_id, memory_from_name, region_of
from memtrade_protocol.errors import InvalidInput

DEFAULT_TYPES = ("r5.large", "r6g.large", "r6i.large", "r7g.large")
REFRESH_SECONDS = 300
RETRY_SECONDS = 60
WINDOW_SECONDS = 3600


@dataclass
class _Region:
    ec2: Ec2
    memory_bytes: dict[str, int] = field(default_factory=dict)
    zone_names_by_id: dict[str, str] = field(default_factory=dict)
    records: list[SpotRecord] = field(default_factory=list)
    asked_seconds: float = float("-inf")
    failure: str | None = None
    lock: Lock = field(default_factory=Lock)


class AwsFeed:
    """Asks once for each region, however many of its zones the market has."""

    def __init__(
        self,
        instance_types: Sequence[str] = DEFAULT_TYPES,
        timeout_seconds: float = CALL_TIMEOUT_SECONDS,
    ) -> None:
        self.instance_types = list(instance_types)
        self._timeout_seconds = timeout_seconds
        self._regions: dict[str | None, _Region] = {}

    def price(self, zone: str, now_seconds: float) -> int:
        zone = zone.lower()
        name = region_of(zone)
        region = self._regions.setdefault(name, _Region(Ec2(name, self._timeout_seconds)))
        with region.lock:
            pause_seconds = RETRY_SECONDS if region.failure else REFRESH_SECONDS
            if not 0 <= now_seconds - region.asked_seconds < pause_seconds:
                self._refresh(region, now_seconds)
            if region.failure:
                raise SpotUnavailable(region.failure)
            records, sizes = region.records, region.memory_bytes
            if is_zone_id(zone) and not any(in_zone(record, zone) for record in records):
                region.zone_names_by_id = region.zone_names_by_id or region.ec2.zone_names_by_id()
                zone = region.zone_names_by_id.get(zone, zone)
        try:
            history = build_history(
                records,
                zone=zone if name else None,
                memory_of=lambda kind: sizes.get(kind) or memory_from_name(kind),
            )
        except InvalidInput as error:
            raise SpotUnavailable(f"AWS: {error}") from error
        return history.at(now_seconds)

    def _refresh(self, region: _Region, now_seconds: float) -> None:
        try:
            region.memory_bytes = region.memory_bytes or self._fetch_sizes(region.ec2)
            start_seconds = now_seconds - WINDOW_SECONDS
            region.records = region.ec2.prices(self.instance_types, start_seconds)
            if not region.records:
                raise SpotUnavailable(
                    f"AWS has no spot price for {', '.join(self.instance_types)} in the region; "
                    "name types that it offers, as in aws:r5.large"
                )
            region.failure = None
        except SpotUnavailable as error:
            region.failure = str(error)
        region.asked_seconds = now_seconds

    def _fetch_sizes(self, ec2: Ec2) -> dict[str, int]:
        try:
            return ec2.memory_bytes(self.instance_types)
        except Refused:
            if all(map(memory_from_name, self.instance_types)):
                return {}
            raise
