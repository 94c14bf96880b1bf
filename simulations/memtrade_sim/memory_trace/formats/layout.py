"""Which columns of a table hold the time, the machine and, if rows name one, the metric."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from memtrade_broker.files.cells import Calendar, split_quantity
from memtrade_broker.files.table import Table
from memtrade_protocol.errors import InvalidInput
from memtrade_sim.memory_trace.measures import measure_of, unit_in
from memtrade_sim.memory_trace.readings import Readings

SECONDS_BY_UNIT = {r"ms|millis\w*": 1e-3, "mins?|minutes?": 60, "hours?": 3600, "days?": 86_400}
# Headers, each list in order of preference.
_TIME = [
    r"(time ?stamp|date ?time|time|ts|t)( .*)?",
    r"(.* )?(time ?stamp|date ?time|time|date)( .*)?",
]
_ELAPSED = f"(elapsed )?(secs?|seconds?|{'|'.join(SECONDS_BY_UNIT)})"
_MACHINE = [
    r"(machine|host|instance|node|server|vm|computer) ?(name|id)?",
    r".*(machine|host|instance|node|server|vm|computer) ?(name|id)",
    r"fqdn|ip( address)?|(name|entity|resource|device|system|pod|container) ?(name|id)?",
]
_METRIC = [r"metric ?(name|id)?|series|field|counter ?(name)?|item|variable", "name|key"]
_VALUE = [r"(counter|metric)? ?value|val", "avg|average|mean", "max|maximum"]


class Layout(NamedTuple):
    # Two if the date and the time of day are apart, and none if the rows are simply in order.
    times: list[int]
    machine: int | None
    metric: int | None
    values: list[int]
    # The columns of words that have none of these parts.
    texts: list[int]


def find_layout(table: Table, into: Readings, ignored: Collection[int] = ()) -> Layout:
    times = _times(table, into)
    free = [at for at in range(len(table.header)) if at not in [*times, *ignored]]

    def first(patterns: Iterable[str]) -> int | None:
        return next((at for it in patterns for at in table.matching(it) if at in free), None)

    machine = next(iter(_flagged(table, into, "machine")), None)
    free = [at for at in free if at != machine]
    value, metric = first(_VALUE), first(_METRIC[:1])
    # A column of names may as well name machines.
    named = first(_METRIC[1:])
    if metric is None and named is not None:
        metric = named if any("{" in it or into.measure(it) for it in table.cells(named)) else None
    metric = None if value is None else metric
    free = [at for at in free if at != metric]
    if machine is None and not into.is_flagged("machine", "none"):
        machine = first(_MACHINE)
    free = [at for at in free if at != machine]
    is_word = (at for at in free if _mostly(table, at, lambda it: not split_quantity(it)[0]))
    texts = [at for at in is_word if not measure_of(table.header[at])]
    values = [at for at in free if at not in texts and (table.header[at] or table.cells(at))]
    return Layout(times, machine, metric, values if metric is None else [value or 0], texts)


def _flagged(table: Table, into: Readings, role: str) -> list[int]:
    return [at for at, it in enumerate(table.header) if into.is_flagged(role, it, str(at + 1))]


def _times(table: Table, into: Readings) -> list[int]:
    every = [at for at, it in enumerate(table.header) if not (measure_of(it) or unit_in(it))]
    is_clock = re.compile(r"(?i)\d\d?:\d\d(:[\d.,]+)? ?([ap]m)?").fullmatch
    clocks = [at for at in every if _mostly(table, at, is_clock)]
    others = set(every) - set(clocks)
    choices = chain(
        _flagged(table, into, "time"),
        table.matching(_TIME[0]),
        _dated(table, others),
        table.matching(_TIME[1]),
        table.matching(_ELAPSED),
    )
    if (at := next(filter(others.__contains__, choices), None)) is not None:
        if _mostly(table, at, re.compile(r"\d[.,]\d{1,5}E\+(09|1\d)").fullmatch):
            raise InvalidInput(
                f"{table.name} has times cut to a few digits, such as {table.cells(at)[0]}; "
                "format their column as whole numbers, and save it again"
            )
        return [at] if _mostly(table, at, re.compile(r":|^\d{9}").search) else [at, *clocks[:1]]
    if clocks:
        raise InvalidInput(f"{table.name} has times of day only; add the dates")
    return []


def _dated(table: Table, columns: set[int]) -> Iterator[int]:
    """The columns of dates, with those that vary before one such as a time of booting."""
    for at in sorted(columns, key=lambda at: (len(set(table.cells(at))) == 1, at)):
        cells = table.cells(at)[:9]
        if 2 * sum(1e9 < it < 2.1e9 for it in Calendar().seconds(cells)) > len(cells):
            yield at


def _mostly(table: Table, at: int, test: Callable[[str], object]) -> bool:
    cells = table.cells(at)[:9]
    return 2 * sum(map(bool, map(test, cells))) > len(cells)
