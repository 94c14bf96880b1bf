"""The tables that InfluxDB with Telegraf and Windows' performance monitor write."""

import re

import pandas as pd

from memtrade_broker.files.sources import WrongKind
from memtrade_broker.files.table import Table
from memtrade_sim.memory_trace.formats.file import File
from memtrade_sim.memory_trace.formats.layout import find_layout
from memtrade_sim.memory_trace.formats.table import add_parts, sizes_of
from memtrade_sim.memory_trace.readings import FLAGGED, Readings

_INFLUX_2 = r"^.*(?<!\w)_(?:measurement|field)\b.*"
_INFLUX_1 = r"^(?=.*\bname\b)(?=.*\btime\b)(?:.*\btags\b.*|.*(?=\n(?:.*,)?(?:mem|swap|cpu)(?:,|$)))"
_TERMINAL = r"^name: .*\n(?:tags: .*\n)?time "
INFLUX = f"(?im)({_INFLUX_2}|{_INFLUX_1}|{_TERMINAL})"
_MEMORY_MEASUREMENTS = "(?i) *(win_)?mem(ory)? *|prometheus|node_memory.*"


def read_influx(file: File, into: Readings) -> None:
    """Annotated CSV, or that of InfluxDB 1. Swap and disks have fields named as memory's are."""
    if re.search(f"(?m){_TERMINAL}", file.head):
        raise WrongKind(f"{file.name} is Influx's text for a terminal; export it with -format csv")
    # Each table of the answer has a header of its own, below comments on its types.
    tables = (
        Table(file.name, [header + re.sub(r'\n"?#.*', "", body)], file.decimal)
        for header, body in file.sections(INFLUX)
    )
    if not sum(_add_measurement(it, file, into) for it in tables):
        raise WrongKind(
            f"{file.name} has no field of memory use. Of Influx's measurements, only mem is read; "
            "name another of its fields with --column used=NAME or --column free=NAME"
        )


def _add_measurement(table: Table, file: File, into: Readings) -> bool:
    kinds, tags = table.matching("measurement") or table.matching("name"), table.matching("tags")
    if not table.matching("measurement|field") and table.header[0].lower() != "name":
        kinds = [at for at in kinds if "mem" in table.cells(at)]  # Or else the machines' names.
    layout = find_layout(table, into, [*kinds, *table.matching("start|stop")])
    if tags and layout.machine is None and table.cells(tags[0]):
        layout = layout._replace(machine=tags[0])

    def select(part: pd.DataFrame) -> pd.DataFrame:
        for at in tags:
            part[at] = part[at].str.replace(r"^(.*,)?host=([^,]*).*", r"\2", regex=True)
        return part[part[kinds[0]].str.fullmatch(_MEMORY_MEASUREMENTS, na=False)] if kinds else part

    parts = map(select, table.parts([layout.machine, layout.metric, *kinds, *tags]))
    return add_parts(table, layout, filter(len, parts), file, into, is_memory=bool(kinds))


def read_perfmon(file: File, into: Readings) -> None:
    r"""Each column is \\HOST\Object\Counter. The first gives the minutes from local time to UTC."""
    table, columns, time = file.table, {}, file.table.matching("pdh .*")[0]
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
    bias = re.search(r"\((-?\d{1,4})\)$", table.header[time])
    for part in table.parts():
        seconds = into.calendar.seconds(part[time]) + 60 * int(bias[1] if bias else 0)
        for at, (machine, measure) in columns.items():
            into.add(machine, seconds, dict([sizes_of(table, part[at], measure)]))
    into.drop("with too many cells", table.overlong_rows)
