"""Where a running broker gets the spot price: AWS, a file, or a fixed anchor."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Protocol

from memtrade_broker.pricing.spot.aws import DEFAULT_TYPES, AwsFeed
from memtrade_broker.pricing.spot.history import (
    SpotHistory,
    SpotRecord,
    SpotUnavailable,
    build_history,
    in_zone,
)
from memtrade_broker.pricing.spot.instances import INSTANCE_TYPE, region_of
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import parse_usd


class SpotFeed(Protocol):
    def price(self, zone: str, now_seconds: float) -> int:
        """Nano-dollars per GiB-hour, or SpotUnavailable. May block on the disk or the network."""


@dataclass(frozen=True)
class FixedAnchor:
    price_nanousd_per_gib_hour: int

    def price(self, zone: str, now_seconds: float) -> int:
        return self.price_nanousd_per_gib_hour


class FileFeed:
    """A spot history on disk, read again whenever it changes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version: object = None
        self._records: list[SpotRecord] = []
        self._histories: dict[str, SpotHistory] = {}
        self._lock = Lock()

    def price(self, zone: str, now_seconds: float) -> int:
        try:
            with self._lock:
                return self._history(zone.lower()).at(now_seconds)
        except (InvalidInput, OSError) as error:
            raise SpotUnavailable(f"the spot file gave no price: {error}") from error

    def _history(self, zone: str) -> SpotHistory:
        from memtrade_broker.pricing.spot.reading import read_records  # pandas loads slowly.

        # Taken before reading, so that a write during the read is seen next time.
        version = _version_of(self.path)
        if version != self._version:
            self._records = read_records(self.path, Counter())
            self._histories = {}
            self._version = version
        if zone not in self._histories:
            self._histories[zone] = build_history(self._records, zone=self._nearest(zone))
        return self._histories[zone]

    def _nearest(self, zone: str) -> str | None:
        """The zone if the file has it, or else its region, or else everywhere."""
        for place in (zone, region_of(zone)):
            if place and any(in_zone(record, place) for record in self._records):
                return place
        return None


def _version_of(path: Path) -> object:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]


def open_feed(spec: str) -> SpotFeed:
    """`aws`, `aws:TYPE,...`, a path, or dollars per GiB-hour. Nothing is fetched or read yet."""
    spec = spec.strip()
    scheme, _, listed = spec.lower().partition(":")
    if scheme == "aws":
        types = listed.replace(",", " ").split()
        for name in types:
            if not INSTANCE_TYPE.fullmatch(name):
                raise InvalidInput(f"{name!r} is not an instance type; write aws:r5.large")
        return AwsFeed(types or DEFAULT_TYPES)
    try:
        anchor = parse_usd(spec)
    except InvalidInput:
        path = Path(os.path.expanduser(spec))  # noqa: PTH111 - pathlib raises for an unknown user.
        if spec and os.access(path, os.F_OK):
            return FileFeed(path.absolute())
        raise InvalidInput(
            f"the spot feed {spec!r} is not a file that exists; give a file, aws, aws:TYPE or "
            "dollars per GiB-hour such as 0.002"
        ) from None
    if anchor == 0:
        raise InvalidInput("the spot anchor is zero; give dollars per GiB-hour such as 0.002")
    return FixedAnchor(anchor)
