"""Which columns of a table hold the time, the machine and, if rows name one, the metric."""

import re
from collections.abc import Collection
from typing import NamedTuple

from memtrade_broker.files.cells import Calendar, split_quantity
from memtrade_broker.files.table import Table
from memtrade_protocol.errors import InvalidInput
from memtrade_sim.memory_trace.measures import measure_of, unit_in
from memtrade_sim.memory_trace.readings import Readings

SECONDS_BY_UNIT = {r"ms|millis\w*": 1e-3, "mins?|minutes?": 60, "hours?": 3600, "days?": 86_400}
_TIME = r"(time ?stamp|date ?time|time|ts|t)( .*)?"
_ELAPSED = f".* time|date|(elapsed )?(secs?|seconds?|{'|'.join(SECONDS_BY_UNIT)})"
# Headers, each list in order of preference.
_HEADERS = {
    "value": [r"(counter|metric)? ?value|val", "avg|average|mean", "max|maximum"],
    "metric": [r"metric ?(name|id)?|series|field|counter ?(name)?|item|variable"],
}
_MACHINE = [
    r"(machine|host|instance|node|server|vm|computer) ?(name|id)?",
    r".*(machine|host|instance|node|server|vm|computer) ?(name|id)",
    r"fqdn|ip( address)?|(name|entity|resource|device|system|pod|container) ?(name|id)?",
]


class Layout(NamedTuple):
    # Two if the date and the time of day are apart, and none if the rows are simply in order.
    times: list[int]
    machine: int | None
    metric: int | None
    values: list[int]
    # The columns of words that have none of these parts.
    texts: list[int]


def find_layout(table: Table, into: Readings, ignored: Collection[int] = ()) -> Layout:
    times, flagged = _times(table, into, ignored), _flagged(table, into, "machine")
    found = table.find(_HEADERS, taken=(taken := [*times, *ignored, *flagged]))
    # A column of names may as well name machines.
    named = (at for at in table.matching("name|key") if at not in taken)
    metrics = (at for at in named if any("{" in it or into.measure(it) for it in table.cells(at)))
    metric = found.get("metric", next(metrics, None)) if "value" in found else None
    machine = next(iter(flagged), None)
    if machine is None and not into.is_flagged("machine", "none"):
        machine = table.find({"machine": _MACHINE}, taken=[*taken, metric]).get("machine")
    free = [at for at in range(len(table.header)) if at not in [*taken, metric, machine]]
    is_word = (at for at in free if table.mostly(at, lambda it: not split_quantity(it)[0]))
    texts = [at for at in is_word if not measure_of(table.header[at])]
    values = [at for at in free if at not in texts and (table.header[at] or table.cells(at))]
    return Layout(times, machine, metric, values if metric is None else [found["value"]], texts)


def _flagged(table: Table, into: Readings, role: str) -> list[int]:
    return [at for at, it in enumerate(table.header) if into.is_flagged(role, it, str(at + 1))]


def _times(table: Table, into: Readings, ignored: Collection[int]) -> list[int]:
    every = [at for at, it in enumerate(table.header) if not (measure_of(it) or unit_in(it))]
    is_clock = re.compile(r"(?i)\d\d?:\d\d(:[\d.,]+)? ?([ap]m)?").fullmatch
    clocks = [at for at in every if table.mostly(at, is_clock)]
    others = [at for at in every if at not in [*clocks, *ignored]]
    found = [at for at in _flagged(table, into, "time") + table.matching(_TIME) if at in others][:1]
    found = found or [at for at in others if table.mostly(at, _is_date)]
    found = found or [at for at in table.matching(_ELAPSED) if at in others]
    if len(found) > 1:
        both = " and ".join(repr(table.header[at] or at + 1) for at in found[:2])
        raise InvalidInput(f"{table.name}: {both} may both be the time; pass --column time=NAME")
    if clocks and not found:
        raise InvalidInput(f"{table.name} has times of day only; add the dates")
    if found and table.mostly(found[0], re.compile(r"\d[.,]\d{1,5}e\+(09|1\d)").fullmatch):
        raise InvalidInput(
            f"{table.name} has times cut to a few digits, such as {table.cells(found[0])[0]}; "
            "format their column as whole numbers, and save it again"
        )
    is_whole = found and table.mostly(found[0], re.compile(r":|^\d{9}").search)
    return found if is_whole else found + clocks[:1]


def _is_date(cell: str) -> bool:
    return bool(1e9 < Calendar().seconds([cell.upper()])[0] < 2.1e9)
