"""The broker keeps time as whole microseconds since 1970, so that billing is exact."""

from datetime import UTC, datetime, timedelta

SECOND_US = 1_000_000

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def to_us(seconds: float) -> int:
    return round(seconds * SECOND_US)


def to_datetime(time_us: int) -> datetime:
    return _EPOCH + timedelta(microseconds=time_us)


def seconds_until(time_us: int, now_us: int) -> float:
    return max(time_us - now_us, 0) / SECOND_US
