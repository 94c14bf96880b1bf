"""sysstat's report of memory, from `sar -r` or `sadf`, in any locale and among other reports."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from memtrade_broker.files.sources import WrongKind
from memtrade_broker.files.table import Table
from memtrade_sim.memory_trace.formats.commands import capacity_from_percent, printed_sizes
from memtrade_sim.memory_trace.formats.file import File
from memtrade_sim.memory_trace.measures import Measure
from memtrade_sim.memory_trace.model import DAY_SECONDS
from memtrade_sim.memory_trace.readings import Readings

_BANNER = re.compile(r"Linux\s\S+\s\((.*?)\)\s+(\d.*?\d)\D?(?:\s+_|\s*$)", re.MULTILINE)
SAR = rf"(?m){_BANNER.pattern}[^%]*%|^\d\d\D[^;,\t]*\skbmemfree[ \xa0]"
SADF_HEADER = r'(?im)^"?# ?(hostname\W+interval.*)'
_CLOCK = re.compile(r"(?i)(?:[^\d\s:]+ )?(\d\d)\D ?(\d\d)\D ?(\d\d)\S*\s+(?:([ap])\.?m\.?\s)?")
NEEDED = {"kbmemfree", "kbmemused", "%memused", "kbbuffers", "kbcached"}


def read_sar(file: File, into: Readings) -> None:
    """Rows have only a time of day. The host and the date are in each report's first line."""
    rows, names = [], list[str]()
    report, clock = {"hostname": file.machine, "timestamp": "1970-01-01"}, 0
    for line in file.lines():
        if banner := _BANNER.match(line):
            report = {"hostname": banner[1], "timestamp": re.sub(r"[^\d/.-]+", "-", banner[2])}
            clock, names = 0, []
        elif (time := _CLOCK.match(line)) and not re.search(r"RESTART|\sCOM\s", line):
            cells = line[time.end() :].split()
            if not (cells and cells[-1][0].isdigit()):  # The header of a report.
                names = cells if "kbmemfree" in cells else []
            elif names and len(cells) != len(names):
                into.drop("that cannot be read", 1)
            if names and len(cells) == len(names):
                hour = int(time[1]) % 12 + 12 * (time[4] in "pP") if time[4] else int(time[1])
                now = hour * 3600 + int(time[2]) * 60 + int(time[3])
                # The clock goes back by an hour when summer time ends, and by more at midnight.
                clock += (now - clock + 3600) % DAY_SECONDS - 3600 if clock else now
                if cells != names:
                    rows.append(dict(zip(names, cells, strict=True), **report, clock=clock))
    into.is_month_usually_first = True
    _add_all([pd.DataFrame(rows)], file, into)


def read_sadf_table(file: File, into: Readings) -> None:
    """`sadf -d` has a header for each report."""

    def frames() -> Iterator[pd.DataFrame]:
        for header, body in file.sections(SADF_HEADER):
            if "kbmemfree" in (names := re.findall(r"[^\s\";,]+", header.lower())):
                table = Table(file.name, [re.sub(r"\n.*(LINUX-RESTART|\bCOM ).*", "", body)])
                yield from (it.rename(columns=dict(enumerate(names))) for it in table.parts([0]))

    _add_all(frames(), file, into)


def read_sadf_values(file: File, into: Readings) -> None:
    """Plain `sadf` has one value in each row."""
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for line in file.lines():
        match line.split("\t"):
            case [host, _, time, "-", name, value]:
                rows.setdefault((host, time), {"hostname": host, "timestamp": time})[name] = value
    _add_all([pd.DataFrame(rows.values())], file, into)


def read_sadf_json(file: File, into: Readings) -> None:
    rows = [
        {f"kb{key}": value for key, value in it["memory"].items()}
        | {"%memused": it["memory"]["memused-percent"], "hostname": str(host["nodename"])}
        | {"timestamp": "{date} {time}".format_map(it["timestamp"])}
        for document in file.documents() for host in document["sysstat"]["hosts"]
        for it in host["statistics"] if "memory" in it
    ]  # fmt: skip
    _add_all([pd.DataFrame(rows)], file, into)


def _add_all(frames: Iterable[pd.DataFrame], file: File, into: Readings) -> None:
    is_found = False
    for it in (it for it in frames if set(it) >= {"timestamp", *NEEDED}):
        seconds = into.calendar.seconds(it["timestamp"]) + np.asarray(it.get("clock", 0))
        into.add(it["hostname"], seconds, memory_columns(it, into))
        is_found = True
    if not is_found:
        raise WrongKind(f"{file.name} has no whole report of memory; export it with -r")


def memory_columns(frame: pd.DataFrame, into: Readings) -> dict[Measure, Any]:
    """What kbmemused counts differs between versions, but it is always %memused of the whole."""
    parts = ["kbmemfree", "kbbuffers", "kbcached"]
    label, free = " + ".join(parts), sum(printed_sizes(frame[it], 1024) for it in parts)
    # kbavail came with sysstat 11.5.
    if "kbavail" in frame and ((available := printed_sizes(frame["kbavail"], 1024)) > 0).any():
        label, free = "kbavail", np.where(np.isnan(available), free, available)
    used, percent = printed_sizes(frame["kbmemused"], 1024), printed_sizes(frame["%memused"], 1)
    error: Any = 0.005
    if str(frame["%memused"].iloc[0]).endswith("%"):  # With -h, both have one decimal.
        error = 0.05 + 0.05 * percent * 1024 ** (np.log2(used) // 10) / used
    hosts, bounds = frame["hostname"], (percent - error, percent + error)
    size = capacity_from_percent("kbmemused / %memused", hosts, used, *bounds, into)
    return {Measure(label, "available", "bytes"): free} | size
