"""The machines that were read, for a user to check against what they know."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from memtrade_protocol.units import format_duration, format_size
from memtrade_sim.memory_trace import Machine, MemoryTrace
from memtrade_sim.report import Report, Table

SHOWN_MACHINES = 10
# Unix seconds have been above this since 2001, and few traces count as far from their start.
MIN_UNIX_SECONDS = 1e9


def machine_table(trace: MemoryTrace) -> Table:
    more = len(trace.machines) - SHOWN_MACHINES
    return Table(
        "What was read",
        ["Machine", "Memory", "From (UTC)", "For", "Mean free", "Least free"],
        [_row(it) for it in trace.machines[:SHOWN_MACHINES]],
        f"And {more:,} more; --json lists all." if more > 0 else "",
    )


def with_trace(report: Report, trace: MemoryTrace) -> Report:
    assert isinstance(report.figures, dict)
    machines = [
        {
            "name": it.name,
            "capacity_bytes": it.capacity_bytes if it.is_sized else None,
            "start_seconds": it.start_seconds,
            "end_seconds": it.end_seconds,
        }
        for it in trace.machines
    ]
    read = {"format": trace.format, "columns": trace.columns, "machines": machines}
    details = [*report.details, machine_table(trace)]
    return replace(report, figures=report.figures | {"read": read}, details=details)


def _row(machine: Machine) -> list[str | None]:
    is_dated = machine.start_seconds >= MIN_UNIX_SECONDS
    return [
        machine.name,
        format_size(machine.capacity_bytes) if machine.is_sized else "unknown",
        f"{datetime.fromtimestamp(machine.start_seconds, UTC):%Y-%m-%d %H:%M}"
        if is_dated
        else None,
        format_duration(machine.end_seconds - machine.start_seconds),
        f"{np.nanmean(machine.free_share):.1%}",
        f"{np.nanmin(machine.free_share):.1%}",
    ]
