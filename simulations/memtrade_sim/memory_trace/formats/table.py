"""Any table with a row for each sample or metric, or a column for each machine or part of RAM."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from memtrade_broker.files.cells import Floats, distinct
from memtrade_broker.files.sources import WrongKind
from memtrade_broker.files.table import Table
from memtrade_protocol.errors import InvalidInput
from memtrade_sim.memory_trace.formats import sysstat
from memtrade_sim.memory_trace.formats.file import File
from memtrade_sim.memory_trace.formats.layout import SECONDS_BY_UNIT, Layout, find_layout
from memtrade_sim.memory_trace.formats.series import identify, labels_of, no_memory
from memtrade_sim.memory_trace.measures import (
    BYTES_BY_UNIT,
    OTHER_FILE,
    Measure,
    is_about_memory,
    measure_of,
    parse_unit,
    unit_in,
)
from memtrade_sim.memory_trace.readings import Readings, groups
from memtrade_sim.memory_trace.shares import capacity_unit

TABLE = "Table"
_RAM = ("free", "used", "cached?", "buffers?")
_REMARK = r".*(stat|note|comment|remark|unit|day|date|time).*|result|table"


def read_table(file: File, into: Readings) -> str:
    table = file.table
    if not table.sample:
        only = f", only {file.head.strip()[:40]!r}" * bool(file.head.strip())
        raise WrongKind(f"{table.name} has no rows of data{only}; check the export")
    layout = find_layout(table, into)
    parts = table.parts([layout.machine, layout.metric])
    numbers = {table.header[at].lower(): at for at in layout.values}
    ram = [*table.find({it: [f"(memory |ram )?{it}"] for it in _RAM}).values()]
    is_netdata = len(ram) == len(_RAM) and sorted(ram) == layout.values
    is_flagged = into.options.columns.keys() & {"used", "free"}
    if (is_netdata or numbers.keys() >= sysstat.NEEDED) and layout.times and not is_flagged:
        for part in parts:
            names = file.machine if layout.machine is None else part[layout.machine].to_numpy()
            seconds = seconds_of(table, part, layout.times, into)
            _refuse_hidden_machines(table, layout, part.assign(time=seconds), into)
            if is_netdata:
                into.add(names, seconds, _netdata_sums(table, part[ram], into))
            else:  # sysstat's report, by way of a spreadsheet.
                report = pd.DataFrame({it: table.numbers(part[at]) for it, at in numbers.items()})
                into.add(
                    names, seconds, sysstat.memory_columns(report.assign(hostname=names), into)
                )
        into.drop("with too many cells", table.overlong_rows)
        return "netdata" if is_netdata else "sar"
    if not add_parts(table, layout, parts, file, into):
        header = [it or str(at + 1) for at, it in enumerate(table.header)]
        raise no_memory(table.name, header if layout.metric is None else table.cells(layout.metric))
    if table.matching("memory capacity provisioned kb"):
        return "Grid Workloads Archive"
    return "Grafana" if re.search("-data(-|.csv)", file.name) else TABLE


def _netdata_sums(table: Table, ram: pd.DataFrame, into: Readings) -> dict[Measure, Floats]:
    """The chart system.ram, whose four parts add up to the memory, in MiB or in percent."""
    found = [sizes_of(table, ram[at], Measure("system.ram", "used")) for at in ram]
    (measure, used), total = found[1], np.sum([values for _, values in found], axis=0)
    unit = measure.unit or ("percent" if (abs(total - 100) < 0.5).any() else "MiB")
    if unit == "MiB" and (into.options.unit or (total > 2**24).any()):  # From another tool.
        unit = capacity_unit(table.name, total, into.options.unit)
    sums = {Measure("free + cached + buffers", "available", unit): total - used}
    if unit != "percent":
        sums[Measure("free + used + cached + buffers", "capacity", unit)] = total
    return sums


def add_parts(
    table: Table,
    layout: Layout,
    parts: Iterable[pd.DataFrame],
    file: File,
    into: Readings,
    *,
    is_memory: bool = False,
) -> bool:
    """False if there is no memory in them. `is_memory` says that a bare "used" is memory."""
    may_be_machines = layout.machine is None and bool(layout.times)
    is_found, counts = False, Counter[object]()
    for part in parts:
        if layout.machine is not None and (unnamed := part[layout.machine].isna()).any():
            into.drop("without a machine", unnamed.sum())
            part = part[~unnamed]
        # By a name for flags: each series' label, column and rows.
        series: dict[str, tuple[str, int, Any]] = {
            str(at + 1): (table.header[at], at, slice(None)) for at in layout.values
        }
        if layout.metric is not None:
            series = {it: (it, layout.values[0], rows) for it, rows in groups(part[layout.metric])}
        labels = {key: labels_of(it[0]) for key, it in series.items()}
        found = identify(labels, table.name, into, may_be_machines=may_be_machines)
        if not (found and (is_memory or _says_memory(table, [it for _, it in found.values()]))):
            continue
        seconds = seconds_of(table, part, layout.times, into) if layout.times else None
        for key, (machine, measure) in found.items():
            label, at, rows = series[key]
            if layout.metric is None and label and table.header.count(label) > 1:
                raise InvalidInput(f"{table.name} has two columns named {label!r}; rename one")
            cells, names = part[at].iloc[rows], machine or file.machine
            if layout.machine is not None:
                names = part[layout.machine].iloc[rows]
            if seconds is None:
                its_seconds = _in_order(names, len(cells), measure, counts, into)
            else:
                its_seconds = seconds[rows]
            if not (is_found or machine):
                _refuse_hidden_machines(
                    table, layout, part.iloc[rows].assign(time=its_seconds), into
                )
            if not (measure.unit or into.options.unit):
                measure = measure._replace(unit=_unit_beside(table, part.iloc[rows], at))
            if machine and layout.machine is None:  # A cell is left empty while its machine is off.
                cells, its_seconds = cells[cells.notna()], its_seconds[cells.notna()]
            into.add(names, its_seconds, dict([sizes_of(table, cells, measure)]))
            is_found = True
    into.drop("with too many cells", table.overlong_rows)
    for used in [*layout.times, layout.machine] if is_found else []:
        if used is not None:
            role = "the machine" if used == layout.machine else "the time"
            into.columns[f"{table.header[used] or used + 1!r} is {role}"] = None
    return is_found


def seconds_of(table: Table, part: pd.DataFrame, times: list[int], into: Readings) -> Floats:
    cells, words = part[times[0]], table.header[times[0]].lower()
    if len(times) == 2 and cells.dtype.kind in "fi":
        clock = into.calendar.seconds("1970-01-01 " + part[times[1]].astype(str))
        return into.calendar.seconds(cells, is_date=True) + clock
    if len(times) == 2:
        return into.calendar.seconds(cells.astype(str) + " " + part[times[1]].astype(str))
    seconds = into.calendar.seconds(cells, is_date="date" in words)
    scales = (it for unit, it in SECONDS_BY_UNIT.items() if re.search(rf"(\b|_)({unit})\b", words))
    return seconds if (seconds > 1e9).any() else seconds * next(scales, 1)


def sizes_of(table: Table, cells: pd.Series, measure: Measure) -> tuple[Measure, Floats]:
    """A unit in the cells comes before that of the header."""
    values, written = table.quantities(cells)
    if written is None:
        return measure, values
    codes, names = distinct(written)
    if "%" not in names:
        units = [parse_unit(it) if it else measure.unit for it in names]
        scales = np.array([BYTES_BY_UNIT.get(it or "", np.nan) for it in units])
        return measure._replace(unit="bytes"), np.where(values == 0, 0, values * scales[codes])
    if set(names) - {"%", ""}:
        raise InvalidInput(f"{table.name}: {measure.label!r} mixes percentages and sizes; keep one")
    role = "used" if measure.role in ("plain", "capacity") else measure.role
    return measure._replace(label=f"{measure.label} %", role=role, unit="percent"), values


def _unit_beside(table: Table, rows: pd.DataFrame, at: int) -> str | None:
    """From a row of units under the header, or from a column of them."""
    words = [it for it in table.cells(at)[:1] if not re.search(r"\d", it)]
    words += [str(it) for column in table.matching("units?") for it in rows[column].unique()]
    if len(units := set(filter(None, map(unit_in, words)))) > 1:
        raise InvalidInput(f"{table.name} has a column in {' and '.join(sorted(units))}; keep one")
    return min(units, default=None)


def _says_memory(table: Table, measures: list[Measure]) -> bool:
    """A bare "used" is memory only as a size, and where nothing speaks of disks or the like."""
    file = PurePosixPath(table.name).name
    if is_about_memory(file) or any(it.rank[0] != 1 for it in measures):
        return True
    is_disk = table.matching("mount.*|file ?system|fs ?type|volume|drive")
    is_size = any(it.unit in BYTES_BY_UNIT or it.role == "capacity" for it in measures)
    return is_size and not is_disk and not OTHER_FILE.search(file)


def _in_order(
    names: Any, rows: int, measure: Measure, counts: Counter[object], into: Readings
) -> Floats:
    """Times for a table that has none. `counts` holds each series' rows in earlier parts."""
    positions = np.zeros(rows)
    for name, own in groups(np.full(rows, names, object)):
        positions[own] = counts[name, measure] + np.arange(len(own))
        counts[name, measure] += len(own)
    return into.untimed(positions, is_noted=measure.role != "capacity")


def _refuse_hidden_machines(
    table: Table, layout: Layout, rows: pd.DataFrame, into: Readings
) -> None:
    """A column that we do not know may tell machines apart, which must not become one."""
    rows = rows.head(50_000).dropna(subset="time")
    key = ["time"] if layout.machine is None else ["time", layout.machine]
    repeats = rows.duplicated(key).sum()
    numbered = [at for at in layout.values if not measure_of(table.header[at])]
    choices = {*layout.texts, *(numbered if layout.machine is None else [])}
    for at in sorted(choices - set(table.matching(_REMARK))):
        explains_repeats = 3 * repeats > len(rows) and not rows.duplicated([*key, at]).any()
        varies = layout.machine is None and at in layout.texts and rows[at].nunique() > 1
        if (explains_repeats or varies) and "machine" not in into.options.columns:
            raise InvalidInput(
                f"{table.name} may hold several machines, told apart by "
                f"{table.header[at] or at + 1!r}; name their column with --column machine=NAME, "
                "or pass --column machine=none if there is only one"
            )
