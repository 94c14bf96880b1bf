"""What `free`, `vmstat` and `kubectl top` print, run in a loop with or without `date`."""

import re
from typing import Any

import numpy as np
import pandas as pd

from memtrade_broker.files.cells import Floats, quantities
from memtrade_broker.files.sources import WrongKind
from memtrade_protocol.errors import InvalidInput
from memtrade_sim.memory_trace.formats.file import File
from memtrade_sim.memory_trace.measures import BYTES_BY_UNIT, Measure, parse_unit
from memtrade_sim.memory_trace.readings import Readings
from memtrade_sim.memory_trace.shares import capacity_unit, memory_unit

# Each of these may stand on a line of its own, or before a row, as `ts` and `pdsh` write them.
_TIME = re.compile(r"[\s#=*\[-]*(.*\d\d:\d\d.*?|1\d{9}(?:\.\d+)?)[\s:=*\],-]*")
_HOST = re.compile(r"(?i)[\s#=>*\[-]*([a-z][\w.-]*\w)(?: \|.*|[\s:=<*\]-]*)")
FREE = r"(?im)(?<!\S)[^\W\d]+\s?:((?:[ \t\xa0]*\d[\d.,]*+(?:[KMGT]i?|B)?){6,7})[ \t]*$"
VMSTAT = r"\br\s+b\s+swpd\s+\S+\s+(\S+)\s+\S+((?:[ \t\xa0]+[a-z]{2}\b)+)(.*)"
KUBECTL = (
    r"(?<!\S)((?:(?!\d+\s)[a-z0-9][\w.-]*[ \t\xa0]+){1,3})"
    r"\d+(?:m\s+|m?\s+\d+%\s+)(\d+[KMG]i)(?:[ \t]+(\d+)%)?"
)


def read_free(file: File, into: Readings) -> None:
    """Its words are translated, so the columns go by position: only memory's row has so many."""
    for host, rows in _rows(FREE, file, into).groupby("host"):
        cells = np.array([[*it[:3], *it[-3:]] for it in map(str.split, rows[0])]).T
        total, used, free, _, buffers, last = (printed_sizes(it, 1) for it in cells)
        unit = "bytes"
        if cells[0][0][-1].isdigit():
            unit = capacity_unit(f"the total in {file.name}", total, into.options.unit)
            if unit == "bytes" and not into.options.unit and ((total + free) % 1024).any():
                unit = "KiB"  # The kernel counts in KiB, so this is a machine of terabytes.
        if 4 * np.count_nonzero(abs(np.diff(total)) > total[1:] / 10) > len(total) > 3:
            raise InvalidInput(f"{file.name} has several machines' totals; give each its own file")
        columns = {Measure("available", "available", unit): last}
        # Before procps 3.3.10 the last columns were buffers and cached, and used included them.
        adds_up = "avail" not in file.head and (abs(total - used - free) <= total / 1000).all()
        if adds_up or re.search(r"-/\+|buffers +cached", file.head):
            columns = {Measure("free + buffers + cached", "available", unit): free + buffers + last}
        columns[Measure("total", "capacity", unit)] = total
        into.add(host, _seconds(rows, file, into), columns)


def read_vmstat(file: File, into: Readings) -> None:
    """It gives neither the machine's size nor, since -S changes it, its unit."""
    second, others, zone = re.findall(VMSTAT, file.head)[0]
    last_columns = rf"(?:\s+\d+){{{len(others.split())}}}(?:\s+(\d+-.*))?\s*$"
    rows = _rows(r"(?<!\S)(?:\d+\s+){3}(\d+)\s+(\d+)\s+(\d+)" + last_columns, file, into)
    if rows[3].any():
        rows["time"] = rows[3] + " " + zone.strip()
    free, buffers, cache = rows[[0, 1, 2]].to_numpy(float).T
    unit, size = "KiB", into.options.capacity_bytes
    if size and not into.options.unit:
        unit = memory_unit(file.name, np.max(free + buffers + cache), size, may_be_share=False)
    columns = {Measure("free + buff + cache", "available", unit): free + buffers + cache}
    if second.lower().startswith("ina"):  # With -a. Inactive memory is partly programs' own.
        columns = {Measure("free", "free", unit): free}
    into.add(rows["host"], _seconds(rows, file, into), columns)


def read_kubectl_top(file: File, into: Readings) -> None:
    """Nodes, with their use as a percentage of what pods may have; or pods, with no size."""
    rows = _rows(KUBECTL, file, into)
    names = rows["host"] = rows[0].str.split().str.join("/")
    used, percent = printed_sizes(rows[1], 1), rows[2].to_numpy(float)
    # kubectl cuts the decimals off; tools that imitate it round.
    size = capacity_from_percent("MEMORY / MEMORY%", names, used, percent - 0.5, percent + 1, into)
    into.add(names, _seconds(rows, file, into), {Measure("MEMORY", "used", "bytes"): used} | size)


def printed_sizes(cells: Any, plain_bytes: int) -> Floats:
    """Numbers that may end in a unit, and have a decimal point or comma but no other mark."""
    if pd.api.types.is_numeric_dtype(cells):
        return np.asarray(cells * float(plain_bytes), np.float64)
    numbers, units = quantities(pd.Series(cells).astype(str).str.replace(",", "."), "a size", ".")
    scales = {it: BYTES_BY_UNIT.get(parse_unit(it), 1) if it else plain_bytes for it in set(units)}
    return np.asarray(numbers * [scales[it] for it in units])


def capacity_from_percent(
    label: str, names: pd.Series, used: Floats, least: Floats, most: Floats, into: Readings
) -> dict[Measure, Floats]:
    """Each row's rounded percentage bounds its machine's size. This is the roundest within all."""
    rows = pd.DataFrame({"low": 100 * used / most, "high": 100 * used / np.maximum(least, 0)})
    before = rows.groupby(names.to_numpy()).shift()
    is_resized = (rows["low"] > before["high"] * 1.01) | (rows["high"] * 1.01 < before["low"])
    runs = rows.groupby([names.to_numpy(), is_resized.groupby(names.to_numpy()).cumsum()])
    low, high = np.sort([runs["low"].transform("max"), runs["high"].transform("min")], axis=0)
    size = np.round((low + high) / 2)
    for step in 2.0 ** np.arange(20, 44):
        size = np.where(np.ceil(low / step) * step <= high, np.ceil(low / step) * step, size)
    if ((high > 1.02 * low) & (high <= 1.25 * low)).any():
        into.note("Sizes come from rounded percentages, so they may be a few percent off")
    # A percentage near 0 tells the share, but hardly the size.
    return {
        Measure(label, "scale", "bytes"): size,
        Measure(label, "capacity", "bytes"): np.where(high <= 1.25 * low, size, np.nan),
    }


def _rows(row_pattern: str, file: File, into: Readings) -> pd.DataFrame:
    """Each row's groups, with the last time and host above it, and kubectl's headers so far."""
    rows, time, host, rounds = [], "", file.machine, 0
    pattern = re.compile(row_pattern)
    for line in file.lines():
        row = pattern.search(line)
        beside = line[: row.start()] if row else line
        rounds += "MEMORY(bytes)" in line
        if found := _TIME.fullmatch(beside):
            time = found[1]
        elif found := _HOST.fullmatch(beside):
            host = found[1]
        if row:
            rows.append((time, host, rounds, *row.groups()))
        elif len(re.findall(r"(?<!\S)\d", line.rpartition(": ")[2])) > 5:
            into.drop("that cannot be read", 1)
    if not rows:
        raise WrongKind(f"{file.name} has a header but no rows; check the export")
    columns = ["time", "host", "round", *range(pattern.groups)]
    return pd.DataFrame(rows, columns=columns, dtype=object)


def _seconds(rows: pd.DataFrame, file: File, into: Readings) -> Floats:
    if into.options.interval_seconds or not rows["time"].any():
        is_headed = rows["round"].max() > 1
        return into.untimed(rows["round"] - 1 if is_headed else rows.groupby("host").cumcount())
    if np.isnan(seconds := into.calendar.seconds(rows["time"])).all():
        raise InvalidInput(
            f"{file.name}: cannot read the date {rows['time'].iloc[-1]!r:.60}; write dates with "
            "`date -Is`, or pass --interval with the time between samples"
        )
    return seconds
