"""What the readers of all formats gather: for each machine, the samples of each measure."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from memtrade_broker.files.cells import Calendar, Floats, distinct
from memtrade_sim.memory_trace.measures import SUMMARY, Measure, Role, measure_of, unit_in
from memtrade_sim.memory_trace.model import STEP_SECONDS, TraceOptions

FLAG_ROLES: dict[str, Role] = {"used": "used", "free": "available", "capacity": "capacity"}
# The rank of a measure that a flag named, which comes before any other.
FLAGGED = (-1,)
# Marks the name of a machine that is known only by its file.
FILE = "\1"
_ENDINGS = re.compile(
    r"(?i)(\.(csv|tsv|jsonl?|ndjson|txt|dat|log|tar|tgz|zip|gz|bz2|xz|zst))+(?=/|$)"
)
_DATE = re.compile(r"[-_ ]?(?<!\d)20\d\d(-\d\d?(-\d\d?)?|_\d\d_\d\d|[01]\d[0-3]\d)(?!\d)")


class Readings:
    def __init__(self, options: TraceOptions) -> None:
        self.options = options
        self.calendar = Calendar(options.day_first)
        # Set by a tool that writes the month first unless its locale says otherwise.
        self.is_month_usually_first = False
        self.series: dict[str, dict[Measure, list[tuple[Floats, Floats]]]] = {}
        self.dropped: Counter[str] = Counter()
        self.notes: list[str] = []
        # A line for each column that is used, in order and once each.
        self.columns: dict[str, None] = {}
        # The roles of --column that have matched nothing yet, and the names that they were not.
        self.unmatched = set(options.columns)
        self.labels: dict[str, None] = {}
        self._spellings: dict[str, str] = {}

    def is_flagged(self, role: str, *names: str) -> bool:
        wanted = " ".join(self.options.columns.get(role, "").lower().split())
        if is_match := bool(wanted) and wanted in map(str.lower, names):
            self.unmatched.discard(role)
        return is_match

    def measure(self, label: str, alias: str = "") -> Measure | None:
        """As a flag says, or else as the label does. `alias` is another name for a flag to use."""
        self.labels[label] = None
        for flag, role in FLAG_ROLES.items():
            if self.is_flagged(flag, label, alias):
                return Measure(label or f"column {alias}", role, unit_in(label), FLAGGED)
        return measure_of(label)

    def add(self, machines: Any, seconds: Floats, columns: Mapping[Measure, Any]) -> None:
        """`machines` is one name, or one for each row."""
        named = [(machines, slice(None))] if isinstance(machines, str) else groups(machines)
        for name, rows in named:
            its_seconds = seconds[rows]
            if not name:
                self.drop("without a machine", len(its_seconds))
            elif SUMMARY.fullmatch(name):
                self.note(f"Left out {name!r}, which is no machine")
            elif len(its_seconds):
                spelling = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
                name = self._spellings.setdefault(spelling, name)
                for measure, values in columns.items():
                    pieces = self.series.setdefault(name, defaultdict(list))[measure]
                    pieces.append((its_seconds, np.asarray(values, float)[rows]))

    def untimed(self, positions: Any, *, is_noted: bool = True) -> Floats:
        """The times of samples that are known only by their order."""
        if is_noted and self.options.interval_seconds is None:
            self.note("The samples have no times, and are taken as 5 minutes apart; see --interval")
        step_seconds = self.options.interval_seconds or STEP_SECONDS
        return np.asarray(np.multiply(positions, step_seconds), np.float64)

    def drop(self, reason: str, rows: int | np.integer) -> None:
        if rows:
            self.dropped[reason] += int(rows)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def groups(cells: Any) -> Iterator[tuple[str, Any]]:
    """Each distinct cell, with the positions of its rows."""
    codes, texts = distinct(cells)
    for code, rows in pd.Series(codes).groupby(codes).indices.items():
        yield texts[code], rows


def machine_of_file(name: str) -> str:
    """2013-7/5.csv and 2013-8/5.csv are one machine, as are web1-20250101.csv and its next day."""
    return FILE + _DATE.sub("", _ENDINGS.sub("", name))
