"""Google's and Alibaba's traces, whose files have no header and may be larger than memory."""

import json
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from memtrade_broker.files.table import Table
from memtrade_sim.memory_trace.formats.file import File
from memtrade_sim.memory_trace.measures import Measure
from memtrade_sim.memory_trace.model import DAY_SECONDS, NOMINAL_CAPACITY_BYTES, STEP_SECONDS
from memtrade_sim.memory_trace.readings import Readings
from memtrade_sim.memory_trace.shares import TASKS

FORMATS = ALIBABA, GOOGLE_CLUSTER, GOOGLE_JOBS = "Alibaba", "Google cluster trace", "Google jobs"
_PERCENT_USED = Measure("memory %", "used", "percent")
_STEP_US = STEP_SECONDS * 1e6


def read_google_job(file: File, into: Readings) -> str | None:
    """vm_JOB_DAY holds CPU % and memory % for each five minutes."""
    name = re.search(r"(?i)(?:^|/)(vm_\d+)_(\d{1,4})(\.\w+)*$", file.name)
    if not name or not re.match(r"\s*[\d.]+ [\d.]+\s*\n", file.head):
        return None
    rows = [[*it.split(), ""][1] for it in file.text.split("\n") if it.strip()]
    seconds = (int(name[2]) - 1) * DAY_SECONDS + np.arange(len(rows)) * float(STEP_SECONDS)
    into.add(name[1], seconds, {_PERCENT_USED: pd.to_numeric(rows, errors="coerce")})
    return GOOGLE_JOBS


def read_headerless(file: File, into: Readings) -> str | None:
    table = file.table
    width = 0 if any(table.header) else len(table.header)
    is_alibaba = width and 2 * sum(bool(re.fullmatch(r"m_\d+", it)) for it in table.cells(0)) > len(
        table.sample
    )
    if is_alibaba and width == 7:
        return ALIBABA  # machine_meta gives sizes only on a scale of 0 to 100.
    if (is_alibaba and width in (9, 10)) or ("server_usage" in file.name and width in (8, 9)):
        for rows in _parts(
            table, into, machine=int(not is_alibaba), time=int(is_alibaba), memory=3
        ):
            # The publisher marks a failed measurement with -1 or 101.
            usable = rows["time"].notna() & rows["memory"].between(0, 100)
            into.drop("without a time or a valid percentage", (~usable).sum())
            peaks = _by_step(rows[usable], STEP_SECONDS).max().reset_index()
            into.add(
                peaks["machine"],
                peaks["time"].to_numpy() * STEP_SECONDS,
                {_PERCENT_USED: peaks["memory"]},
            )
        return ALIBABA
    if "machine_events" in file.name and width == 6:
        for rows in _parts(table, into, machine=1, time=0, memory=5):
            _add_sizes(rows, into)
    elif width in (19, 20, 21) and re.search(r"task_usage|part-\d+-of-\d+", file.name):
        for rows in _parts(table, into, machine=4, time=0, end=1, memory=6):
            _add_tasks(rows, into)
    else:
        return None
    return GOOGLE_CLUSTER


def read_google_2019(file: File, into: Readings) -> str | None:
    """instance_usage and machine_events, one JSON object a line or in one list."""
    if not (
        '"machine_id"' in file.head and re.search(r'"(average_usage|capacity)":\s*\{', file.head)
    ):
        return None
    for records in (
        [file.documents] if file.head.lstrip()[0] == "[" else map(str.splitlines, file.blocks)
    ):
        tasks, sizes = [], []
        for record in filter(None, records):
            try:
                row = json.loads(record) if isinstance(record, str) else record
                machine = str(row["machine_id"])
                if "capacity" in row:
                    sizes.append(
                        (
                            machine,
                            float(row.get("time", 0)),
                            float(row["capacity"].get("memory", 0)),
                        )
                    )
                # A task inside an alloc is already counted in the alloc's own row.
                elif not int(row.get("alloc_collection_id") or 0):
                    period = float(row["start_time"]), float(row["end_time"])
                    tasks.append((machine, *period, float(row["average_usage"].get("memory", 0))))
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
                into.drop("that cannot be read", 1)
        _add_tasks(pd.DataFrame(tasks, columns=["machine", "time", "end", "memory"]), into)
        _add_sizes(pd.DataFrame(sizes, columns=["machine", "time", "memory"]), into)
    return GOOGLE_CLUSTER


def _parts(table: Table, into: Readings, machine: int, **numbers: int) -> Iterator[pd.DataFrame]:
    for part in table.parts([machine]):
        columns = {name: table.numbers(part[at]) for name, at in numbers.items()}
        yield pd.DataFrame(columns | {"machine": part[machine].fillna("").to_numpy()})
    into.drop("with too many cells", table.overlong_rows)


def _by_step(rows: pd.DataFrame, step: float) -> "pd.api.typing.SeriesGroupBy":
    return rows.groupby(["machine", rows["time"] // step])["memory"]


def _add_sizes(rows: pd.DataFrame, into: Readings, rank: int = 0) -> None:
    """Google gives memory as a share of its largest machine, whose size it withholds."""
    largest, rows = into.options.capacity_bytes, rows[rows["memory"] > 0]
    label = (
        "--capacity, for want of machine_events"
        if rank
        else "machine_events, as a share of --capacity"
    )
    size = Measure(label, "capacity" if largest else "scale", "bytes", (rank,))
    into.add(
        rows["machine"],
        rows["time"].to_numpy(float) / 1e6,
        {size: rows["memory"] * (largest or NOMINAL_CAPACITY_BYTES)},
    )


def _add_tasks(rows: pd.DataFrame, into: Readings) -> None:
    """A task counts for the part of the step in which it ran."""
    into.note("A machine's use is the sum of its tasks, so it is too low if parts are missing")
    usable = (rows["end"] >= rows["time"]) & (rows["memory"] >= 0)
    into.drop("without a time or a memory value", (~usable).sum())
    weight = np.minimum((rows["end"] - rows["time"]) / _STEP_US, 1)
    used_bytes = rows["memory"] * weight * (into.options.capacity_bytes or NOMINAL_CAPACITY_BYTES)
    sums = _by_step(rows.assign(memory=used_bytes)[usable], _STEP_US).sum().reset_index()
    into.add(sums["machine"], sums["time"].to_numpy(float) * STEP_SECONDS, {TASKS: sums["memory"]})
    _add_sizes(sums.drop_duplicates("machine").assign(memory=1.0), into, rank=1)
