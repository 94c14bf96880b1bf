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


def read_prometheus(file: File, into: Readings) -> str | None:
    """A range query's answer, or the bare list of series that promtool prints."""
    results: list[Any] = []
    for document in file.documents:
        match document:
            case {"status": "error", "error": error}:
                raise InvalidInput(f"{file.name} holds an error from Prometheus: {error!r}")
            case {"data": {"result": [*series]}} | {"result": [*series]}:
                results += series
            case {"metric": dict()}:
                results.append(document)
            case _:
                return None
    return (
        _add(file, prometheus_series(results, file.name), into, "Prometheus")
        if file.documents
        else None
    )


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


def read_cloudwatch(file: File, into: Readings) -> str | None:
    """`aws cloudwatch get-metric-data` or `get-metric-statistics`, one page or several."""
    if not (file.is_json and re.search('"(MetricDataResults|Datapoints)"', file.head)):
        return None
    series: list[Found] = []
    try:
        for document in file.documents:
            results = document.get("MetricDataResults", [document])
            labels = Counter(it["Label"] for it in results)
            for it in results:
                if points := it.get("Datapoints"):
                    is_free = re.search("(?i)avail|free", it["Label"])
                    best = next(
                        key
                        for key in (
                            "Minimum" if is_free else "Maximum",
                            "Average",
                            "Maximum",
                            "Minimum",
                        )
                        if key in points[0]
                    )
                    it = it | {
                        "Timestamps": [p["Timestamp"] for p in points],
                        "Values": [p[best] for p in points],
                    }
                # Queries that differ only in their dimensions may come with one label.
                name = {NAME: str(it["Label"])} | (
                    {"host": str(it["Id"])} if labels[it["Label"]] > 1 else {}
                )
                times, values = np.array([it.get("Timestamps", []), it.get("Values", [])], object)
                series.append((name, into.calendar.seconds(times), values.astype(float)))
        if file.documents[-1].get("NextToken"):
            into.note(f"{file.name} ends with a NextToken, so later pages may be missing")
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, StopIteration) as error:
        raise WrongKind(
            f"{file.name} is not a whole CloudWatch answer of averages, minima or maxima"
        ) from error
    return _add(file, [it for it in series if len(it[1])], into, "CloudWatch")


def _add(file: File, series: list[Found], into: Readings, format_name: str) -> str:
    if not series:
        raise WrongKind(f"{file.name} holds no samples; check the query and its time range")
    if not (found := identify({-at: it[0] for at, it in enumerate(series)}, file.name, into)):
        raise no_memory(file.name, (it[0].get(NAME, "its unnamed series") for it in series))
    for key, (machine, measure) in found.items():
        into.add(machine or file.machine, series[-key][1], {measure: series[-key][2]})
    return format_name
