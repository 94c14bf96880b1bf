"""Reads a memory trace from a file, a folder, an archive or a monitoring service."""

from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PurePosixPath

import numpy as np

from memtrade_broker.files.sources import read_each
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import counted
from memtrade_sim.memory_trace.formats import published, read_file, table
from memtrade_sim.memory_trace.formats.file import File
from memtrade_sim.memory_trace.grid import on_grid
from memtrade_sim.memory_trace.measures import parse_unit
from memtrade_sim.memory_trace.model import DAY_SECONDS, Machine, MemoryTrace, TraceOptions
from memtrade_sim.memory_trace.readings import FILE, FLAG_ROLES, Readings
from memtrade_sim.memory_trace.shares import free_shares
from memtrade_sim.memory_trace.sources import Query, is_service, read_service
from memtrade_sim.parallel import Progress

ROLES = ("time", "machine", *FLAG_ROLES)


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
    date, day_first = readings.calendar.open_date, readings.calendar.day_first
    if date and day_first and not Path(path).is_fifo():  # A later date has settled it.
        return read_memory_trace(path, replace(options, day_first=True), progress)
    for role in sorted(readings.unmatched):
        among = f" among {', '.join(filter(None, readings.labels))}"[:400] * any(readings.labels)
        raise InvalidInput(
            f"--column {role}={options.columns[role]} matches nothing in {path}{among}"
        )
    samples = free_shares(readings)
    if date and day_first is not False:
        # A sample of one day is too short to replay, so its date changes no figure.
        is_sample = samples and np.ptp(np.hstack([it.seconds for it in samples])) <= DAY_SECONDS
        if day_first or not (is_sample and readings.is_month_usually_first):
            raise InvalidInput(
                f"{date} may have the day or the month first; pass --dates day-first or month-first"
            )
        readings.note(f"{date} is read with the month first; a longer trace will need --dates")
    if not (machines := on_grid(samples, readings)):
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
    found, skipped = read_each(
        path, lambda it: read_file(File(it, into.options.decimal), into), progress
    )
    formats = dict.fromkeys(found)
    if formats.keys() & published.FORMATS and len(formats.keys() - {table.TABLE}) > 1:
        raise InvalidInput(f"{path} mixes traces ({', '.join(formats)}); name one of them")
    if skipped:
        into.note(f"Skipped {counted(len(skipped), 'file')}, such as this: {skipped[0]}")
    return " and ".join(formats)
