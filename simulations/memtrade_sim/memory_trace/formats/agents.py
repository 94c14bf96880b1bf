"""The tables that InfluxDB with Telegraf, Windows' performance monitor and netdata write."""

import re
from collections import defaultdict
from itertools import chain

import numpy as np
import pandas as pd

from memtrade_broker.files.sources import WrongKind
from memtrade_broker.files.table import Table
from memtrade_sim.memory_trace.formats.file import File
from memtrade_sim.memory_trace.formats.layout import find_layout
from memtrade_sim.memory_trace.formats.table import add_parts, seconds_of, sizes_of
from memtrade_sim.memory_trace.measures import Measure
from memtrade_sim.memory_trace.readings import FLAGGED, Readings
from memtrade_sim.memory_trace.shares import capacity_unit

_INFLUX_2 = r"^.*(?<!\w)_(?:measurement|field)\b.*"
_INFLUX_1 = r"^(?=.*\bname\b)(?=.*\btime\b)(?:.*\btags\b.*|.*(?=\n(?:.*,)?(?:mem|swap|cpu)(?:,|$)))"
_INFLUX_HEADER = re.compile(f"({_INFLUX_2}|{_INFLUX_1})", re.IGNORECASE | re.MULTILINE)
_MEMORY_MEASUREMENTS = "(?i) *(win_)?mem(ory)? *|prometheus|node_memory.*"
_RAM = ("free", "used", "cached", "buffers")


def read_influx(file: File, into: Readings) -> str | None:
    """Annotated CSV, or that of InfluxDB 1. Swap and disks have fields named as memory's are."""
    if re.search(r"(?m)^name: .*\n(tags: .*\n)?time ", file.head):
        raise WrongKind(
            f"{file.name} is Influx's output for a terminal; export it with -format csv"
        )
    if file.is_json or not _INFLUX_HEADER.search(file.head):
        return None
    # Each table of the answer has a header of its own, below comments on its types.
    _, *pieces = _INFLUX_HEADER.split(re.sub(r'\n"?#.*', "", file.text))
    bodies = defaultdict(list)
    for header, body in zip(pieces[::2], pieces[1::2], strict=True):
        bodies[header].append(body)
    complaints = []
    for header, texts in bodies.items():
        table = Table(file.name, [header + "".join(texts)], file.decimal)
        try:
            _add_measurement(table, file, into)
        except WrongKind as error:
            complaints.append(error)
    if len(complaints) == len(bodies):
        raise WrongKind(f"{complaints[0]}. Of Influx's measurements, only mem is read")
    return "Influx"


def _add_measurement(table: Table, file: File, into: Readings) -> None:
    kinds, tags = table.matching("measurement") or table.matching("name"), table.matching("tags")
    if not table.matching("measurement|field") and not {"mem", "swap", "cpu"} & {
        *chain(*map(table.cells, kinds))
    }:
        kinds = []  # Another tool's table, in which these may be the machines' names.
    ignored = [*kinds, *table.matching("start|stop")]
    layout = find_layout(table, into, ignored)
    if tags and layout.machine is None and table.cells(tags[0]):
        layout = layout._replace(machine=tags[0])

    def select(part: pd.DataFrame) -> pd.DataFrame:
        for at in tags:
            part[at] = part[at].str.replace(r"^(.*,)?host=([^,]*).*", r"\2", regex=True)
        return part[part[kinds[0]].str.fullmatch(_MEMORY_MEASUREMENTS, na=False)] if kinds else part

    parts = map(select, table.parts([layout.machine, layout.metric, *kinds, *tags]))
    add_parts(table, layout, filter(len, parts), file, into, is_memory=bool(kinds))


def read_perfmon(file: File, into: Readings) -> str | None:
    r"""Each column is \\HOST\Object\Counter. The first gives the minutes from local time to UTC."""
    if "(PDH-" not in file.head.upper() or not (times := file.table.matching("pdh .*")):
        return None
    table, columns = file.table, {}
    for at, header in enumerate(table.header):
        if path := re.fullmatch(r"(?:\\\\([^\\]+))?\\([^\\]+)\\(.+)", header):
            measure = into.measure(path[3], str(at + 1))
            is_available = path[2].lower() == "memory" and path[3].lower().startswith("available ")
            if measure and (is_available or measure.rank == FLAGGED):
                columns[at] = path[1] or file.machine, measure
    if not columns:
        raise WrongKind(
            f"{file.name} has no counter Memory\\Available MBytes among "
            f"{', '.join(into.labels)[:400]}; record it, "
            "or name its translation with --column free=COUNTER"
        )
    into.is_month_usually_first = True
    bias = re.search(r"\((-?\d{1,4})\)$", table.header[times[0]])
    for part in table.parts():
        seconds = into.calendar.seconds(part[times[0]]) + 60 * int(bias[1] if bias else 0)
        for at, (machine, measure) in columns.items():
            into.add(machine, seconds, dict([sizes_of(table, part[at], measure)]))
    into.drop("with too many cells", table.overlong_rows)
    return "Windows performance monitor"


def read_netdata(file: File, into: Readings) -> str | None:
    """The chart system.ram, whose four parts add up to the memory, in MiB or in percent."""
    table = file.table
    columns = [at for it in _RAM for at in table.matching(f"(memory |ram )?{it}")[:1]]
    if len(columns) < len(_RAM) or into.options.columns.keys() & {"used", "free"}:
        return None
    layout = find_layout(table, into)
    if sorted(columns) != layout.values or not layout.times:
        return None
    for part in table.parts([layout.machine]):
        found = [sizes_of(table, part[at], Measure("system.ram", "used")) for at in columns]
        used, total = found[1][1], np.sum([values for _, values in found], axis=0)
        unit = found[1][0].unit or ("percent" if (abs(total - 100) < 0.5).any() else "MiB")
        if unit == "MiB" and (total > 2**24).any():  # The same chart from another tool.
            unit = capacity_unit(file.name, total, into.options.unit)
        sums = {Measure("free + cached + buffers", "available", unit): total - used}
        if unit != "percent":
            sums[Measure("free + used + cached + buffers", "capacity", unit)] = total
        names = file.machine if layout.machine is None else part[layout.machine]
        into.add(names, seconds_of(table, part, layout.times, into), sums)
    into.drop("with too many cells", table.overlong_rows)
    return "netdata"
