"""The flags with which simulations choose their memory trace and their spot prices."""

import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import typer

from memtrade_cli.flags import flag
from memtrade_cli.progress import progress_bar
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import MIB, format_size, parse_duration, parse_size

if TYPE_CHECKING:
    from memtrade_sim.memory_trace import MemoryTrace, Query

_trace = partial(flag, rich_help_panel="Memory trace")
_service = partial(flag, rich_help_panel="Prometheus and CloudWatch")
_spot = partial(flag, rich_help_panel="Spot prices")

TraceArgument = Annotated[
    str | None,
    typer.Argument(
        help="A Prometheus URL, cloudwatch://REGION, or a file, folder or archive of memory use. "
        "Default: a generated fleet."
    ),
]


class SpotFlags(NamedTuple):
    spot: str | None = _spot(
        "FILE|USD|aws", "A history, dollars per GiB-hour, or the price now. Default: generated."
    )
    zone: str | None = _spot("ZONE", "Default: the cheapest.")
    instance_type: str | None = _spot("TYPE", "Default: the cheapest per GiB.")
    instance_memory: str | None = _spot("SIZE", "If its name does not tell.")
    instances: str | None = _spot("FILE", "Sizes as JSON, or 'aws' for the API.")


class TraceFlags(NamedTuple):
    days: float | None = _trace(
        None, "Use only the first days. Of a service: the last, by default 7."
    )
    machines: int | None = _trace(None, "Use only the first machines, by name.")
    complete: bool = _trace(
        None, "Use only machines sampled every day.", "--complete", default=False
    )
    capacity: str | None = _trace("SIZE", "A machine's memory, where the trace does not say.")
    column: list[str] | None = _trace(
        "ROLE=NAME", "Name the time, machine, used, free or capacity column. May be repeated."
    )
    unit: str | None = _trace("UNIT", "Of memory: bytes, KiB, MiB, GiB..., percent or fraction.")
    dates: Literal["day-first", "month-first"] | None = _trace(None, "How to read 03/04/2025.")
    decimal: Literal["point", "comma"] | None = _trace(None, "How to read 1.500 and 1,500.")
    interval: str | None = _trace("DURATION", "Between samples that have no times. Default: 5m.")
    select: str | None = _service("FILTER", 'Only such machines: job="node", or NAME=VALUE on AWS.')
    until: str | None = _service("TIME", "The end of the days to ask for. Default: now.")
    header: list[str] | None = _service(
        "'NAME: VALUE'", "Send this to Prometheus. May be repeated."
    )
    ca_file: Path | None = _service("FILE", "The authorities to trust, in place of the system's.")
    allow_http: bool = _service(
        None, "Send credentials over plain HTTP to another machine.", "--allow-http", default=False
    )

    @property
    def day_first(self) -> bool | None:
        return None if self.dates is None else self.dates == "day-first"

    def load(
        self, path: Path | str | None, seed: int = 0, machines: int = 20, days: float = 7
    ) -> "MemoryTrace":
        """The other arguments are for the fleet that is generated when there is no path."""
        from memtrade_sim.memory_trace import (
            TraceOptions,
            generated_memory_trace,
            read_memory_trace,
        )
        from memtrade_sim.memory_trace.sources import is_service

        if self.days is not None and not 0 < self.days < float("inf"):
            raise InvalidInput(f"--days cannot be {self.days:g}; give a number above 0")
        if self.machines is not None and self.machines < 1:
            raise InvalidInput(f"--machines cannot be {self.machines}; give 1 or more")
        capacity = self.capacity
        if not is_service(path or "") and (
            self.select or self.until or self.header or self.ca_file
        ):
            raise InvalidInput(
                "--select, --until, --header and --ca-file need a service; give its URL"
            )
        if path is None:
            if capacity or self.column or self.unit or self.dates or self.decimal or self.interval:
                raise InvalidInput("flags such as --capacity and --column need a trace; name one")
            return generated_memory_trace(self.machines or machines, self.days or days, seed)
        size_bytes = None if capacity is None else parse_size(capacity)
        if size_bytes is not None and size_bytes < MIB:
            raise InvalidInput(f"--capacity {capacity} is under 1 MiB; give it a unit, as in 64GiB")
        pairs = (each.partition("=") for each in self.column or [])
        columns = {role.strip().lower(): name.strip() for role, _, name in pairs}
        interval_seconds = None if self.interval is None else parse_duration(self.interval)
        if interval_seconds is not None and interval_seconds <= 0:
            raise InvalidInput(f"--interval cannot be {self.interval}; give a duration such as 1m")
        options = TraceOptions(
            self.days, self.machines, self.complete, size_bytes, columns, self.unit, self.day_first,
            {"point": ".", "comma": ","}.get(self.decimal or ""), interval_seconds,
        )  # fmt: skip
        with progress_bar("Reading the trace") as progress:
            trace = read_memory_trace(path, options, progress, self._query())
        if capacity and size_bytes and re.search(r"[kmgt]b\s*$", capacity, re.IGNORECASE):
            trace.notes.append(
                f"--capacity {capacity} is {format_size(size_bytes)}; "
                "memory is sold, and read from traces, in MiB and GiB"
            )
        return trace

    def _query(self) -> "Query":
        from memtrade_broker.files.cells import Calendar
        from memtrade_sim.memory_trace import Query

        until_seconds = None
        if self.until is not None:
            calendar = Calendar(self.day_first)
            until_seconds = float(calendar.seconds([self.until])[0])
            if not 1e9 < until_seconds < 1e10 or calendar.open_date:
                raise InvalidInput(f"--until cannot be {self.until}; write it as 2025-04-03T12:00Z")
        headers = [it.partition(":") for it in self.header or []]
        if not all(name and colon for name, colon, _ in headers):
            raise InvalidInput("write --header as 'NAME: VALUE'")
        return Query(
            until_seconds,
            self.select or "",
            os.environ.get("MEMTRADE_PROMETHEUS_TOKEN", "").strip(),
            os.environ.get("MEMTRADE_PROMETHEUS_PASSWORD"),
            {name.strip(): value.strip() for name, _, value in headers},
            self.ca_file,
            bool(self.allow_http),
        )
