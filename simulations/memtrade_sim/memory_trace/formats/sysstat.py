"""sysstat's report of memory, from `sar -r` or `sadf`, in any locale and among other reports."""

import re
from typing import Any

import numpy as np
import pandas as pd

from memtrade_broker.files.cells import Floats
from memtrade_broker.files.sources import WrongKind
from memtrade_sim.memory_trace.formats.commands import capacity_from_percent, printed_sizes
from memtrade_sim.memory_trace.formats.file import File
from memtrade_sim.memory_trace.measures import Measure
from memtrade_sim.memory_trace.model import DAY_SECONDS
from memtrade_sim.memory_trace.readings import Readings

_BANNER = re.compile(r"Linux \S+ \((.*?)\)\s+(\d.*?\d)\D?(?:\s+_|\s*$)")
_CLOCK = re.compile(r"(?i)(?:[^\d\s:]+ )?(\d\d)\D ?(\d\d)\D ?(\d\d)\S*\s+(?:([ap])\.?m\.?\s)?")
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
                            host=host,
                            date=date or "1970-01-01",
                            clock=clock,
                        )
                    )
    frame = _frame(rows, file)
    into.is_month_usually_first = True
    into.calendar.samples += len(frame)
    _add(frame, into.calendar.seconds(frame["date"]) + frame["clock"].to_numpy(), into)
    return "sar"


def read_sadf(file: File, into: Readings) -> str | None:
    """`sadf -d` has a header for each report. Plain `sadf` has one value in each row."""
    if re.search(r'(?im)^"?# ?hostname\W+interval', file.head):
        rows, names = [], list[str]()
        for line in file.text.split("\n"):
            cells = [
                it.strip(' "')
                for it in re.split("[;\t]" if re.search("[;\t]", line) else ",", line)
            ]
            if re.match("(?i)# ?hostname", cells[0]):
                names = ["host", *(it.lower() for it in cells[1:])]
            elif "kbmemfree" in names and len(cells) == len(names) and any(cells[4:]):
                rows.append(dict(zip(names, cells, strict=True)))
    elif re.search(r"\t-\tkbmemfree\t", file.head):
        by_time: dict[tuple[str, str], dict[str, str]] = {}
        for host, time, name, value in re.findall(
            r"(?m)^(\S+)\t\d+\t(.+)\t-\t(kb\w+|%memused)\t(.+)", file.text
        ):
            by_time.setdefault((host, time), {"host": host, "timestamp": time})[name] = value
        rows = list(by_time.values())
    else:
        return None
    frame = _frame(rows, file, "timestamp")
    _add(frame, into.calendar.seconds(frame["timestamp"]), into)
    return "sadf"


def read_sadf_json(file: File, into: Readings) -> str | None:
    if not (file.is_json and '"sysstat"' in file.head):
        return None
    try:
        rows = [
            {name: it["memory"][key] for key, name in _JSON_NAMES.items() if key in it["memory"]}
            | {"host": str(host["nodename"])}
            | {"timestamp": "{date} {time}".format_map(it["timestamp"])}
            for document in file.documents for host in document["sysstat"]["hosts"]
            for it in host["statistics"] if "memory" in it
        ]  # fmt: skip
    except (KeyError, TypeError):
        rows = []
    frame = _frame(rows, file)
    _add(frame.astype(str), into.calendar.seconds(frame["timestamp"]), into)
    return "sadf"


def _frame(rows: list[dict[str, Any]], file: File, *more: str) -> pd.DataFrame:
    frame = pd.DataFrame(rows, dtype=object)
    if not {"kbmemfree", "kbmemused", "%memused", "kbbuffers", "kbcached", *more} <= set(frame):
        raise WrongKind(
            f"{file.name} is from sysstat but has no whole report of memory; export it with -r"
        )
    return frame


def _add(frame: pd.DataFrame, seconds: Floats, into: Readings) -> None:
    """What kbmemused counts differs between versions, but it is always %memused of the whole."""
    label, free = (
        "kbmemfree + kbbuffers + kbcached",
        sum(printed_sizes(frame[it], 1024) for it in ("kbmemfree", "kbbuffers", "kbcached")),
    )
    if "kbavail" in frame:  # Since sysstat 11.5, and 0 before Linux 3.14.
        available = printed_sizes(frame["kbavail"], 1024)
        if (available > 0).any():
            label, free = (
                "kbavail",
                np.where(frame["kbavail"].isna() | (available == 0), free, available),
            )
    used, percent = printed_sizes(frame["kbmemused"], 1024), printed_sizes(frame["%memused"], 1)
    # With -h, sizes and percentages have one decimal.
    error = np.where(
        frame["%memused"].str.endswith("%"),
        0.05 + 0.05 * percent * 1024 ** (np.log2(used) // 10) / used,
        0.005,
    )
    size = capacity_from_percent(
        "kbmemused / %memused", frame["host"], used, percent - error, percent + error, into
    )
    into.add(
        frame["host"],
        np.asarray(seconds, float),
        {Measure(label, "available", "bytes"): free} | size,
    )
