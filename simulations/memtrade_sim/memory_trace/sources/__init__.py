"""Monitoring services, asked directly for the lowest free memory of each five minutes."""

import re
from pathlib import Path

from memtrade_sim.memory_trace.readings import Readings
from memtrade_sim.memory_trace.sources.cloudwatch import read_cloudwatch
from memtrade_sim.memory_trace.sources.prometheus import read_prometheus
from memtrade_sim.memory_trace.sources.query import Query
from memtrade_sim.parallel import Progress

__all__ = ["Query", "is_service", "read_service"]


def is_service(source: Path | str) -> bool:
    return bool(re.match("(?i)(https?|cloudwatch)://", str(source)))


def read_service(
    url: str, query: Query, into: Readings, progress: Progress | None
) -> tuple[str, str]:
    """The service's name, and its address without any password."""
    if url.lower().startswith("cloudwatch"):
        read_cloudwatch(url, query, into, progress)
        return "CloudWatch", url
    return "Prometheus", read_prometheus(url, query, into, progress)
