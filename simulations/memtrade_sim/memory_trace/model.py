"""What every trace becomes: each machine's free share of memory on a 5-minute grid."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import GIB, counted, format_duration, format_size

STEP_SECONDS = 300
DAY_SECONDS = 86_400
STEPS_PER_DAY = DAY_SECONDS // STEP_SECONDS
# Stands in where a trace gives only shares. It changes no share, and no money rests on it.
NOMINAL_CAPACITY_BYTES = 64 * GIB
# 4 GB of samples.
MAX_STEPS_IN_ALL = 500_000_000
GENERATED = "generated"

Floats = NDArray[np.float64]


class Samples(NamedTuple):
    """A machine before it is on the grid."""

    name: str
    capacity_bytes: int
    is_sized: bool
    seconds: Floats
    free_share: Floats


@dataclass(frozen=True, eq=False)
class Machine:
    name: str
    capacity_bytes: int
    # A multiple of STEP_SECONDS: Unix time, or time from the start of a trace that has no dates.
    start_seconds: float
    # The lowest sample of each step, and NaN in a gap. The first and last steps are never gaps.
    free_share: Floats
    # False if neither the trace nor the user gave the capacity.
    is_sized: bool = True

    @property
    def end_seconds(self) -> float:
        return self.start_seconds + len(self.free_share) * STEP_SECONDS


@dataclass(frozen=True)
class MemoryTrace:
    format: str
    machines: list[Machine]
    # Rows left out, by reason.
    dropped: dict[str, int] = field(default_factory=dict)
    # What was assumed, corrected or skipped.
    notes: list[str] = field(default_factory=list)
    # What each column or metric that was used stands for.
    columns: list[str] = field(default_factory=list)

    @property
    def start_seconds(self) -> float:
        return min(it.start_seconds for it in self.machines)

    @property
    def days(self) -> float:
        return (max(it.end_seconds for it in self.machines) - self.start_seconds) / DAY_SECONDS

    def describe(self) -> list[str]:
        sized = [it.capacity_bytes for it in self.machines if it.is_sized]
        sizes = f"with {format_size(sum(sized))}" if sized else "of unknown size"
        if 0 < len(sized) < len(self.machines):
            sizes += f", and {len(self.machines) - len(sized):,} of them of unknown size,"
        span = (
            f"{self.days:.3g} days" if self.days > 2 else format_duration(self.days * DAY_SECONDS)
        )
        size = f"{counted(len(self.machines), 'machine')} {sizes} over {span}"
        if self.format == GENERATED:
            return [f"No trace given, so this is a generated one: {size}"]
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())
        dropped = [f"Dropped {counted(sum(self.dropped.values()), 'row')}: {reasons}"]
        columns = f"Columns: {'; '.join(self.columns)}"
        return [f"{self.format}: {size}", columns, *dropped[: bool(reasons)], *self.notes]

    def require_sizes(self) -> None:
        """Call it before reporting money."""
        if unsized := [it.name for it in self.machines if not it.is_sized]:
            raise InvalidInput(
                f"the trace does not say how much memory {unsized[0]} has, and money depends on "
                "it; pass --capacity SIZE, or put a table of host,total_gb in the trace's folder"
            )


@dataclass(frozen=True)
class TraceOptions:
    """Each field is the flag of the same name; docs/traces.md explains them."""

    days: float | None = None
    machines: int | None = None
    complete: bool = False
    capacity_bytes: int | None = None
    # From a role (time, machine, used, free or capacity) to a header or a position from 1.
    columns: Mapping[str, str] = field(default_factory=dict)
    unit: str | None = None
    day_first: bool | None = None
    decimal: str | None = None
    interval_seconds: float | None = None
