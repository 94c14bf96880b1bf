"""Calendar months in UTC, written `YYYY-MM` so that they sort as text."""

from datetime import UTC, datetime

from memtrade_broker.clock import to_datetime


def month_of(time_us: int) -> str:
    return f"{to_datetime(time_us):%Y-%m}"


def end_of(month: str) -> datetime:
    """The first instant of the next."""
    year, number = map(int, month.split("-"))
    return datetime(year + number // 12, number % 12 + 1, 1, tzinfo=UTC)
