"""How long a service has waited for memory, from the kernel's pressure figures."""

from dataclasses import dataclass

from memtrade_producer.kernel import PAGE_BYTES

# About one read from a slow cloud disk. It keeps a service's other I/O from being blamed on us.
MOST_SECONDS_PER_PAGE = 0.001


@dataclass(frozen=True)
class Pressure:
    """Running totals of PSI `some`. None is a file that cannot be read."""

    memory_seconds: float | None
    io_seconds: float | None


class StallClock:
    """The kernel counts a wait for a page as a memory stall only if that page was recently active.

    What we take is not, so a service can spend all its time reading it back while its memory
    pressure stays at zero. That wait shows as I/O pressure.
    """

    def __init__(self) -> None:
        self._total_seconds = 0.0
        self._last = Pressure(None, None)
        self._refaulted_bytes = 0

    def advance(self, pressure: Pressure, refaulted_bytes: int) -> float | None:
        """The running total, or None if memory pressure cannot be read."""
        pages = max(refaulted_bytes - self._refaulted_bytes, 0) / PAGE_BYTES
        memory_seconds = _rise(self._last.memory_seconds, pressure.memory_seconds)
        io_seconds = _rise(self._last.io_seconds, pressure.io_seconds)
        # One wait may be in both figures, so they are not added.
        self._total_seconds += max(memory_seconds, min(io_seconds, pages * MOST_SECONDS_PER_PAGE))
        self._last, self._refaulted_bytes = pressure, refaulted_bytes
        return None if pressure.memory_seconds is None else self._total_seconds


def _rise(before: float | None, after: float | None) -> float:
    return 0 if before is None or after is None else max(after - before, 0)
