"""The JSON with which Prometheus and CloudWatch answer."""

import re
from collections import Counter
from typing import Any

import numpy as np

from memtrade_broker.files.sources import WrongKind
from memtrade_protocol.errors import InvalidInput
from memtrade_sim.memory_trace.formats.file import File
from memtrade_sim.memory_trace.formats.series import NAME, Labels, identify, no_memory
from memtrade_sim.memory_trace.readings import Readings

# Labels, seconds and values.
Found = tuple[Labels, Any, Any]


def read_prometheus(file: File, into: Readings) -> None:
    """A range query's answer, or the bare list of series that promtool prints."""
    results = []
    for it in file.documents():
        if "error" in it:
            raise InvalidInput(f"{file.name} holds an error from Prometheus: {it['error']!r}")
        results += it.get("data", it).get("result", [it])
    _add(file, prometheus_series(results, file.name), into)


def prometheus_series(results: list[Any], where: str) -> list[Any]:
    """Each as a `Found`."""
    try:
        return [
            ({str(key): str(value) for key, value in it["metric"].items()},
             *np.array(it.get("values") or [it["value"]], float).reshape(-1, 2).T)
            for it in results
        ]  # fmt: skip
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise WrongKind(f"{where} is not the answer to a Prometheus range query") from error


def read_cloudwatch(file: File, into: Readings) -> None:
    """`aws cloudwatch get-metric-data` or `get-metric-statistics`, one page or several."""
    series = []
    for page in file.documents():
        results = page.get("MetricDataResults", [page])
        labels = Counter(it["Label"] for it in results)
        for it in results:
            samples = list(zip(it.get("Timestamps", []), it.get("Values", []), strict=True))
            worst = "Minimum" if re.search("(?i)avail|free", it["Label"]) else "Maximum"
            for point in it.get("Datapoints", []):
                statistic = worst if worst in point else "Average"
                samples.append((point["Timestamp"], point[statistic]))
            # Queries that differ only in their dimensions may come with one label.
            host = {"host": str(it["Id"])} if labels[it["Label"]] > 1 else {}
            if samples:
                times, values = zip(*samples, strict=True)
                seconds = into.calendar.seconds(times)
                series.append(({NAME: it["Label"]} | host, seconds, np.array(values, float)))
    if page.get("NextToken"):
        into.note(f"{file.name} ends with a NextToken, so later pages may be missing")
    _add(file, series, into)


def _add(file: File, series: list[Any], into: Readings) -> None:
    if not series:
        raise WrongKind(f"{file.name} holds no samples; check the query and its time range")
    if not (found := identify({-at: it[0] for at, it in enumerate(series)}, file.name, into)):
        raise no_memory(file.name, (it[0].get(NAME, "its unnamed series") for it in series))
    for key, (machine, measure) in found.items():
        into.add(machine or file.machine, series[-key][1], {measure: series[-key][2]})
