"""Reads a memory trace from a file, a folder, an archive or a monitoring service."""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PurePosixPath

import numpy as np

from memtrade_broker.files.sources import WrongKind, open_sources
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import counted
from memtrade_sim.memory_trace.formats import agents, commands, exports, published, sysstat, table
from memtrade_sim.memory_trace.formats.file import File
from memtrade_sim.memory_trace.grid import on_grid
from memtrade_sim.memory_trace.measures import parse_unit
from memtrade_sim.memory_trace.model import Machine, MemoryTrace, TraceOptions
from memtrade_sim.memory_trace.readings import FILE, FLAG_ROLES, Readings
from memtrade_sim.memory_trace.shares import free_shares
from memtrade_sim.memory_trace.sources import Query, is_service, read_service
from memtrade_sim.parallel import Progress

ROLES = ("time", "machine", *FLAG_ROLES)
READERS: list[Callable[[File, Readings], str | None]] = [
    published.read_google_2019, exports.read_prometheus, exports.read_cloudwatch,
    sysstat.read_sadf_json, published.read_google_job, sysstat.read_sar, sysstat.read_sadf,
    commands.read_vmstat, commands.read_kubectl_top, commands.read_free, agents.read_influx,
    agents.read_perfmon, agents.read_netdata, published.read_headerless, table.read_table,
]  # fmt: skip


@np.errstate(all="ignore")  # Absurd values are dropped and counted.
def read_memory_trace(
    path: Path | str,
    options: TraceOptions | None = None,
    progress: Progress | None = None,
    query: Query | None = None,
) -> MemoryTrace:
    """`path` may be a Prometheus URL or `cloudwatch://REGION`, with `query` for what to ask."""
    readings = Readings(options := options or TraceOptions())
    parse_unit(options.unit or "bytes")
    if not options.columns.keys() <= set(ROLES) or not all(options.columns.values()):
        raise InvalidInput(f"write --column as ROLE=NAME, with one of {', '.join(ROLES)}")
    if is_service(path):
        name, path = read_service(str(path), query or Query(), readings, progress)
    else:
        name = _read_files(path, readings, progress)
    day_first = readings.calendar.order()
    for used, date in readings.calendar.orders_used.items():
        if day_first is None and readings.is_month_usually_first:
            readings.note(
                f"{date} is read with the month first, as the tool writes it; see --dates"
            )
        elif day_first is None or (used != day_first and Path(path).is_fifo()):
            raise InvalidInput(
                f"{date} may have the day or the month first; pass --dates day-first or month-first"
            )
        elif used != day_first:  # A later date has settled it.
            return read_memory_trace(path, replace(options, day_first=day_first), progress)
    for role in sorted(readings.unmatched):
        among = f" among {', '.join(filter(None, readings.labels))}"[:400] * any(readings.labels)
        raise InvalidInput(
            f"--column {role}={options.columns[role]} matches nothing in {path}{among}"
        )
    if not (machines := on_grid(free_shares(readings), readings)):
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in readings.dropped.items())
        raise InvalidInput(
            f"{path} has no usable rows ({reasons or 'none of memory use'}); "
            "check the export, or name the columns with --column"
        )
    dropped, columns = dict(readings.dropped), list(readings.columns)
    return MemoryTrace(name, _shortened(machines), dropped, readings.notes, columns)


def _shortened(machines: list[Machine]) -> list[Machine]:
    """Machines that are named after files lose the folders that they all share."""
    paths = {it.name: PurePosixPath(it.name[1:]).parts for it in machines if it.name[0] == FILE}
    levels = zip(*(parts[:-1] for parts in paths.values()), strict=False)
    shared = sum(1 for _ in takewhile(lambda level: len(set(level)) == 1, levels))
    names = {name: "/".join(parts[shared:]) or "machine" for name, parts in paths.items()}
    return [replace(it, name=names.get(it.name, it.name)) for it in machines]


def _read_files(path: Path | str, into: Readings, progress: Progress | None) -> str:
    formats: dict[str, None] = {}
    skipped: list[WrongKind] = []
    for source in open_sources(path, progress):
        try:
            file = File(source, into.options.decimal)
            formats[next(filter(None, (read(file, into) for read in READERS)))] = None
        except WrongKind as error:
            skipped.append(error)
        if formats.keys() & published.FORMATS and len(formats.keys() - {table.TABLE}) > 1:
            raise InvalidInput(f"{path} mixes traces ({', '.join(formats)}); name one of them")
    if not formats:
        raise skipped[0]
    if skipped:
        into.note(f"Skipped {counted(len(skipped), 'file')}, such as this: {skipped[0]}")
    return " and ".join(formats)
