"""sysstat's report of memory, from `sar -r` or `sadf`, in any locale and among other reports."""

import re
from collections import defaultdict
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

_BANNER = re.compile(r"Linux \S+ \((.*?)\)\s+(\d.*?\d)\D?(?:\s+_|\s*$)")
_CLOCK = re.compile(r"(?i)(?:[^\d\s:]+ )?(\d\d)\D ?(\d\d)\D ?(\d\d)\S*\s+(?:([ap])\.?m\.?\s)?")
_SADF_HEADER = re.compile(r'\n"?# ?((?i:hostname\W+interval).*)')
_SADF_VALUE = re.compile(r"(?m)^(\S+)\t\d+\t(.+)\t-\t(kb\w+|%memused)\t(.+)")
_NEEDED = {"timestamp", "kbmemfree", "kbmemused", "%memused", "kbbuffers", "kbcached"}
_JSON_NAMES = {"memused-percent": "%memused"} | {
    it: f"kb{it}" for it in ("memfree", "avail", "memused", "buffers", "cached")
}


def read_sar(file: File, into: Readings) -> str | None:
    """Rows have only a time of day. The host and the date are in each report's first line."""
    if not (_BANNER.search(file.head) and "%" in file.head) and not re.search(
        r"(?m)^\d\d\D[^;,\t]* kbmemfree ", file.head
    ):
        return None
    rows, names = [], list[str]()
    host, date, clock = file.machine, "", 0
    for line in file.text.split("\n"):
        if banner := _BANNER.match(line):
            host, date, clock, names = banner[1], re.sub(r"[^\d/.-]+", "-", banner[2]), 0, []
        elif time := _CLOCK.match(line):
            cells = line[time.end() :].split()
            if "kbmemfree" in cells:
                names = cells
            elif len(cells) != len(names) or not cells[-1][0].isdigit():
                names = names if "RESTART" in cells else []  # Another report begins.
            if names and len(cells) == len(names):
                hour = int(time[1]) % 12 + 12 * (time[4] in "pP") if time[4] else int(time[1])
                now = hour * 3600 + int(time[2]) * 60 + int(time[3])
                # The clock goes back by an hour when summer time ends, and by more at midnight.
                clock += (now - clock + 3600) % DAY_SECONDS - 3600 if clock else now
                if cells != names:
                    rows.append(
                        dict(
                            zip(names, cells, strict=True),
                            hostname=host,
                            timestamp=date or "1970-01-01",
                            clock=clock,
                        )
                    )
    into.is_month_usually_first = True
    into.calendar.samples += len(rows)
    _add_all([pd.DataFrame(rows)], file, into)
    return "sar"


def read_sadf(file: File, into: Readings) -> str | None:
    """`sadf -d` has a header for each report. Plain `sadf` has one value in each row."""
    if _SADF_HEADER.search(f"\n{file.head}"):
        frames: Iterable[pd.DataFrame] = _memory_reports(file)
    elif "\t-\tkbmemfree\t" in file.head:
        rows: dict[tuple[str, str], dict[str, str]] = {}
        for host, time, name, value in _SADF_VALUE.findall(file.text):
            rows.setdefault((host, time), {"hostname": host, "timestamp": time})[name] = value
        frames = [pd.DataFrame(rows.values())]
    else:
        return None
    _add_all(frames, file, into)
    return "sadf"


def _memory_reports(file: File) -> Iterator[pd.DataFrame]:
    header = ""
    for block in file.blocks:
        pieces = [header, *_SADF_HEADER.split(f"\n{block}")]
        bodies = defaultdict(list)
        for header, body in zip(pieces[::2], pieces[1::2], strict=True):
            bodies[header.lower()].append(body)
        for names in (it for it in bodies if "kbmemfree" in it):
            columns = re.findall(r"[^\s\";,]+", names)
            text = re.sub(r"\n.*(LINUX-RESTART|\bCOM ).*", "", "".join(bodies[names]))
            table = Table(file.name, [text])
            if len(table.header) >= len(columns):
                yield from (it.rename(columns=dict(enumerate(columns))) for it in table.parts([0]))


def read_sadf_json(file: File, into: Readings) -> str | None:
    if not (file.is_json and '"sysstat"' in file.head):
        return None
    try:
        rows = [
            {name: it["memory"][key] for key, name in _JSON_NAMES.items() if key in it["memory"]}
            | {"hostname": str(host["nodename"])}
            | {"timestamp": "{date} {time}".format_map(it["timestamp"])}
            for document in file.documents for host in document["sysstat"]["hosts"]
            for it in host["statistics"] if "memory" in it
        ]  # fmt: skip
    except (KeyError, TypeError):
        rows = []
    _add_all([pd.DataFrame(rows).astype(str)], file, into)
    return "sadf"


def _add_all(frames: Iterable[pd.DataFrame], file: File, into: Readings) -> None:
    is_found = False
    for frame in (it for it in frames if set(it) >= _NEEDED):
        _add(frame, into)
        is_found = True
    if not is_found:
        raise WrongKind(
            f"{file.name} is from sysstat but has no whole report of memory; export it with -r"
        )


def _add(frame: pd.DataFrame, into: Readings) -> None:
    """What kbmemused counts differs between versions, but it is always %memused of the whole."""
    seconds = into.calendar.seconds(frame["timestamp"]) + np.asarray(frame.get("clock", 0))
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
    into.add(hosts, seconds, {Measure(label, "available", "bytes"): free} | size)
