"""The flags that every simulation on a memory trace takes."""

import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from memtrade_cli.progress import progress_bar
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import MIB, format_size, parse_size

if TYPE_CHECKING:
    from memtrade_sim.memory_trace import MemoryTrace

PANEL = "Memory trace"


class DateOrder(StrEnum):
    day_first = "day-first"
    month_first = "month-first"


TraceArgument = Annotated[
    Path | None,
    typer.Argument(help="A file, folder or archive of memory use. Default: a generated fleet."),
]
DaysOption = Annotated[
    float | None, typer.Option("--days", help="Use only the first days.", rich_help_panel=PANEL)
]
MachinesOption = Annotated[
    int | None,
    typer.Option("--machines", help="Use only the first machines, by name.", rich_help_panel=PANEL),
]
CompleteOption = Annotated[
    bool,
    typer.Option(
        "--complete", help="Use only machines with samples on every day.", rich_help_panel=PANEL
    ),
]
CapacityOption = Annotated[
    str | None,
    typer.Option(
        "--capacity",
        metavar="SIZE",
        help="A machine's memory, where the trace does not say.",
        rich_help_panel=PANEL,
    ),
]
ColumnOption = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="ROLE=NAME",
        help="Name the time, machine, used, free or capacity column. May be repeated.",
        rich_help_panel=PANEL,
    ),
]
UnitOption = Annotated[
    str | None,
    typer.Option(
        "--unit",
        metavar="UNIT",
        help="Of the memory column: bytes, KiB, MiB, GiB..., percent or fraction.",
        rich_help_panel=PANEL,
    ),
]
DatesOption = Annotated[
    DateOrder | None,
    typer.Option("--dates", help="How to read 03/04/2025.", rich_help_panel=PANEL),
]


def load_trace(
    path: Path | None,
    *,
    days: float | None = None,
    machines: int | None = None,
    complete: bool = False,
    capacity: str | None = None,
    column: list[str] | None = None,
    unit: str | None = None,
    dates: DateOrder | None = None,
    seed: int = 0,
    default_machines: int = 20,
    default_days: float = 7,
) -> "MemoryTrace":
    """The defaults size the fleet that is generated when there is no path."""
    from memtrade_sim.memory_trace import TraceOptions, generated_memory_trace, read_memory_trace

    if days is not None and not 0 < days < float("inf"):
        raise InvalidInput(f"--days cannot be {days:g}; give a number above 0")
    if machines is not None and machines < 1:
        raise InvalidInput(f"--machines cannot be {machines}; give 1 or more")
    if path is None:
        if capacity or column or unit or dates:
            raise InvalidInput(
                "--capacity, --column, --unit and --dates describe a trace; name one"
            )
        return generated_memory_trace(machines or default_machines, days or default_days, seed)
    capacity_bytes = None if capacity is None else parse_size(capacity)
    if capacity_bytes is not None and capacity_bytes < MIB:
        raise InvalidInput(f"--capacity {capacity} is under 1 MiB; give it a unit, as in 64GiB")
    pairs = (each.partition("=") for each in column or [])
    options = TraceOptions(
        days=days,
        machines=machines,
        complete=complete,
        capacity_bytes=capacity_bytes,
        columns={role.strip().lower(): name.strip() for role, _, name in pairs},
        unit=unit,
        day_first=None if dates is None else dates is DateOrder.day_first,
    )
    with progress_bar("Reading the trace") as progress:
        trace = read_memory_trace(path, options, progress)
    if capacity and capacity_bytes and re.search(r"[kmgt]b\s*$", capacity, re.IGNORECASE):
        trace.notes.append(
            f"--capacity {capacity} is {format_size(capacity_bytes)}; "
            "memory is sold, and read from traces, in MiB and GiB"
        )
    return trace
