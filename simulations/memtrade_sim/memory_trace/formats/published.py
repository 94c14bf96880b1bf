"""Google's and Alibaba's traces, whose files have no header and may be larger than memory."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from memtrade_broker.files.sources import json_documents
from memtrade_sim.memory_trace.formats.file import File
from memtrade_sim.memory_trace.measures import Measure
from memtrade_sim.memory_trace.model import DAY_SECONDS, NOMINAL_CAPACITY_BYTES, STEP_SECONDS
from memtrade_sim.memory_trace.readings import Readings
from memtrade_sim.memory_trace.shares import TASKS

FORMATS = ALIBABA, GOOGLE_CLUSTER, GOOGLE_JOBS = "Alibaba", "Google cluster trace", "Google jobs"
_PERCENT_USED = Measure("memory %", "used", "percent")
_STEP_US = STEP_SECONDS * 1e6


def read_headerless(file: File, into: Readings) -> str | None:
    job = re.search(r"(?i)(?:^|/)(vm_\d+)_(\d{1,4})(\.\w+)*$", file.name)
    if job and re.match(r"\s*[\d.]+ [\d.]+\s*\n", file.head):  # A day's CPU % and memory %.
        cells = [[*it.split(), ""][1] for it in file.lines() if it.strip()]
        seconds = (int(job[2]) - 1) * DAY_SECONDS + np.arange(len(cells)) * float(STEP_SECONDS)
        into.add(job[1], seconds, {_PERCENT_USED: pd.to_numeric(cells, errors="coerce")})
        return GOOGLE_JOBS
    table = file.table
    signature = "" if any(table.header) else " ".join([file.name, *table.cells(0)[:9]])
    for name, pattern, widths, columns, add in _TABLES:
        if re.search(pattern, signature) and len(table.header) in widths:
            numbered = {it: at for it, at in columns.items() if it != "machine"}
            for part in table.parts([columns["machine"]]):
                rows = pd.DataFrame({it: table.numbers(part[at]) for it, at in numbered.items()})
                add(rows.assign(machine=part[columns["machine"]].to_numpy()), into)
            into.drop("with too many cells", table.overlong_rows)
            return name
    return None


def read_google_2019(file: File, into: Readings) -> None:
    """instance_usage and machine_events, one JSON object a line or in one list."""
    by_block = (json_documents(it, file.name) for it in file.blocks)
    for records in [file.documents()] if file.head.lstrip()[0] == "[" else by_block:
        tasks, sizes = [], []
        for row in records:
            machine = str(row["machine_id"])
            if "average_usage" not in row:
                size = row.get("capacity", {}).get("memory", 0)
                sizes.append((machine, float(row.get("time", 0)), float(size)))
            # A task inside an alloc is already counted in the alloc's own row.
            elif not int(row.get("alloc_collection_id") or 0):
                period = float(row["start_time"]), float(row["end_time"])
                tasks.append((machine, *period, float(row["average_usage"].get("memory", 0))))
        _add_tasks(pd.DataFrame(tasks, columns=["machine", "time", "end", "memory"]), into)
        _add_sizes(pd.DataFrame(sizes, columns=["machine", "time", "memory"]), into)


def _add_percentages(rows: pd.DataFrame, into: Readings) -> None:
    """Alibaba marks a failed measurement with -1 or 101."""
    usable = rows["time"].notna() & rows["memory"].between(0, 100)
    into.drop("without a time or a valid percentage", (~usable).sum())
    peaks = _by_step(rows[usable], STEP_SECONDS).max().reset_index()
    seconds = peaks["time"].to_numpy() * STEP_SECONDS
    into.add(peaks["machine"], seconds, {_PERCENT_USED: peaks["memory"]})


def _add_sizes(rows: pd.DataFrame, into: Readings, rank: int = 0) -> None:
    """Google gives memory as a share of its largest machine, whose size it withholds."""
    largest, rows = into.options.capacity_bytes, rows[rows["memory"] > 0]
    label = "--capacity, for want of machine_events" if rank else "machine_events times --capacity"
    size = Measure(label, "capacity" if largest else "scale", "bytes", (rank,))
    size_bytes = rows["memory"] * (largest or NOMINAL_CAPACITY_BYTES)
    into.add(rows["machine"], rows["time"].to_numpy(float) / 1e6, {size: size_bytes})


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


def _by_step(rows: pd.DataFrame, step: float) -> "pd.api.typing.SeriesGroupBy":
    return rows.groupby([rows["machine"].fillna(""), rows["time"] // step])["memory"]


# The format, a pattern of the file's name or first cells, its widths and columns, and its reader.
_TABLES: list[tuple[str, str, tuple[int, ...], dict[str, int], Callable[..., None]]] = [
    # machine_meta gives sizes only on a scale of 0 to 100, so nothing is read from it.
    (ALIBABA, r" m_\d+\b", (7,), {"machine": 0}, lambda rows, into: None),
    (ALIBABA, r" m_\d+\b", (9, 10), {"machine": 0, "time": 1, "memory": 3}, _add_percentages),
    (ALIBABA, "server_usage", (8, 9), {"machine": 1, "time": 0, "memory": 3}, _add_percentages),
    (GOOGLE_CLUSTER, "machine_events", (6,), {"machine": 1, "time": 0, "memory": 5}, _add_sizes),
    (GOOGLE_CLUSTER, r"task_usage|part-\d+-of-\d+", (19, 20, 21),
     {"machine": 4, "time": 0, "end": 1, "memory": 6}, _add_tasks),
]  # fmt: skip
