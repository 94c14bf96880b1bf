"""Chooses each machine's measures, and turns them into its free share of memory."""

import re
from collections import defaultdict
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pandas as pd

from memtrade_broker.files.cells import Floats
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import GIB, MIB, counted
from memtrade_sim.memory_trace.measures import BYTES_BY_UNIT, WHOLE_BY_UNIT, Measure, parse_unit
from memtrade_sim.memory_trace.model import NOMINAL_CAPACITY_BYTES, Samples
from memtrade_sim.memory_trace.readings import FILE, FLAGGED, Readings

# Meters overshoot a little; beyond this, the unit is wrong.
OVERSHOOT = 1.05
# A capacity without a unit is read only if just one unit puts it within these.
USUAL_BYTES = 256 * MIB, 1536 * GIB
# The measure of a task, as opposed to a machine. Those of one moment are added up.
TASKS = Measure("the sum of the tasks' memory", "used", "bytes")


class Series(NamedTuple):
    measure: Measure
    seconds: Floats
    values: Floats


# Machines with the same measures: the name, the use and the size of each.
Group = list[tuple[str, Series, Series | None]]


def free_shares(readings: Readings) -> list[Samples]:
    """Takes the series out of `readings`, so that a large trace is not held twice."""
    alike: dict[object, Group] = defaultdict(list)
    unmeasured = []
    machines = {name: _joined(readings.series.pop(name)) for name in list(readings.series)}
    # A plain "memory" can be the size only if it is steady on every machine.
    plain = (it for each in machines.values() for it in each if it.measure.role == "plain")
    varying = {it.measure for it in plain if len(np.unique(it.values)) > 1 + len(it.values) // 100}
    for name, series in machines.items():
        memories, size = _choose(series, varying, readings)
        if not memories:
            unmeasured.append(name.lstrip(FILE))
        for it in memories:
            alike[it.measure, size and size.measure].append((name, it, size))
    if unmeasured:
        count = counted(len(unmeasured), "machine")
        readings.note(f"Left out {count} with no sample of memory use, such as {unmeasured[0]}")
    return [it for group in alike.values() for it in _convert(group, readings)]


def capacity_unit(label: str, values: Floats, given: str | None) -> str:
    if given and parse_unit(given) in BYTES_BY_UNIT:
        return parse_unit(given)
    typical, (least, most) = _quantile([values[values > 0]], 0.5), USUAL_BYTES
    units = [
        unit
        for unit, scale in BYTES_BY_UNIT.items()
        if least <= typical * scale <= most and unit != "TiB"
    ]
    if len(units) != 1:
        doubt = f"may be in {' or '.join(units)}" if units else "is no machine's size"
        raise InvalidInput(f"{label} has no unit, and {typical:g} {doubt}; say which with --unit")
    return units[0]


def memory_unit(label: str, peak: float, capacity_bytes: float, may_be_share: bool = True) -> str:
    """The one unit in which values without any fit the machine, whose capacity may be 0."""
    fitting = [
        it for it, scale in BYTES_BY_UNIT.items() if 0 < peak * scale <= OVERSHOOT * capacity_bytes
    ]
    if may_be_share and peak <= 100 * OVERSHOOT:
        share = "fraction" if peak <= OVERSHOOT else "percent"
        if "GiB" in fitting and (share == "percent" or capacity_bytes < 8 * GIB):
            raise InvalidInput(f"{label} may be in {share} or GiB; say which with --unit")
        return share
    if not fitting:
        known = "is above the capacity in any" if capacity_bytes else "the trace has no capacity"
        raise InvalidInput(f"{label} has no unit, and {known}; pass --capacity SIZE, such as 64GiB")
    if 100 * peak * BYTES_BY_UNIT[fitting[-1]] < capacity_bytes:
        raise InvalidInput(
            f"{label} has no unit: as {fitting[-1]} it is under 1% of the capacity, and as any "
            "larger one above it; check --capacity, or pass --unit"
        )
    return fitting[-1]


def _joined(pieces: dict[Measure, list[tuple[Floats, Floats]]]) -> list[Series]:
    return [Series(it, *map(np.concatenate, zip(*pieces[it], strict=True))) for it in pieces]


def _choose(
    series: list[Series], varying: set[Measure], readings: Readings
) -> tuple[list[Series], Series | None]:
    """A machine's best measure of use, or several if they cover different times; and its size."""
    roles = ["capacity"] if readings.options.capacity_bytes else ["capacity", "scale"]
    sizes = [it for it in series if it.measure.role in roles and _is_filled(it.values)]
    uses = [it for it in series if it.measure.role not in ("capacity", "scale")]
    for it in [] if sizes or len(uses) < 2 else list(uses):
        if it.measure.role == "plain" and it.measure not in varying and _is_filled(it.values):
            sizes.append(it._replace(measure=it.measure._replace(role="capacity")))
            uses = [other for other in uses if other is not it] or [it]
    has_cache = any(re.search("(?i)cache|buff", it) for it in readings.labels)
    if readings.options.capacity_bytes is None and not sizes and not has_cache:
        sizes = _used_plus_free([it for it in uses if it.measure.unit not in WHOLE_BY_UNIT])
    # Beside a percentage, a column that says only "total" could count anything.
    if all(it.measure.unit in WHOLE_BY_UNIT for it in uses):
        sizes = [it for it in sizes if it.measure.unit or it.measure.rank[0] != 1]
    is_sized = bool(sizes or readings.options.capacity_bytes)

    def order(it: Series) -> tuple[object, ...]:
        is_share, sparse = it.measure.unit in WHOLE_BY_UNIT, np.isfinite(it.values).mean() <= 0.5
        rank, is_unusable = it.measure.rank, not (is_sized or is_share)
        return rank != FLAGGED, sparse, is_unusable, rank, is_share, it.measure.unit or "~"

    chosen: list[Series] = []
    for it in sorted(uses, key=order):
        rival = next((other for other in chosen if _overlap(it, other)), None)
        if rival is None:
            chosen.append(it)
        elif order(rival) == order(it):
            raise InvalidInput(
                f"both {rival.measure.label!r} and {it.measure.label!r} could be the memory to "
                "read; choose with --column used=NAME or --column free=NAME"
            )
    return chosen, min(sizes, key=lambda it: (it.measure.role, it.measure.rank), default=None)


def _used_plus_free(series: list[Series]) -> list[Series]:
    """It may miss the page cache, so it is no true size."""
    for used, free in permutations(sorted(series, key=lambda it: it.measure.rank), 2):
        is_pair = used.measure.role == "used" and free.measure.role in ("available", "free")
        if is_pair and used.measure.unit == free.measure.unit and _same(used, free):
            total = Measure("used plus free, for want of --capacity", "scale", used.measure.unit)
            values = used.values + free.values
            return [Series(total, used.seconds, values)] if _is_filled(values) else []
    return []


def _is_filled(values: Floats) -> bool:
    return bool((np.isfinite(values) & (values > 0)).any())


def _same(one: Series, other: Series) -> bool:
    return np.array_equal(one.seconds, other.seconds, equal_nan=True)


def _overlap(one: Series, other: Series) -> bool:
    starts, ends = ([fold.reduce(it.seconds) for it in (one, other)] for fold in (np.fmin, np.fmax))
    return not (ends[0] < starts[1] or ends[1] < starts[0])


def _quantile(arrays: list[Floats], share: float) -> float:
    values = pd.Series(np.concatenate(arrays)).dropna()
    return float(values.quantile(share, "higher")) if len(values) else 0.0


def _capacity_at(name: str, size: Series, memory: Series) -> Floats:
    """The capacity in the same row, or else the latest one given before it."""
    known = np.flatnonzero(np.isfinite(size.values))
    known = known[np.argsort(size.seconds[known], kind="stable")]
    seconds, values = size.seconds[known], size.values[known]
    clashes = (np.diff(seconds) == 0) & (np.abs(np.diff(values)) > values[1:] / 10)
    if 3 * clashes.sum() > len(values):
        raise InvalidInput(
            f"{name.lstrip(FILE)!r} has two sizes at one time, as if it were several machines; "
            "name what tells them apart with --column machine=NAME"
        )
    latest = values[np.maximum(np.searchsorted(seconds, memory.seconds, "right") - 1, 0)]
    in_row = size.values if _same(size, memory) else latest
    return np.where(np.isfinite(in_row), in_row, latest)


def _units(group: Group, readings: Readings) -> tuple[str, str]:
    """Of the memory and of the capacity, settled once for all machines with the same measures."""
    options, (_, (measure, _, _), size) = readings.options, group[0]
    label = repr(measure.label)
    peak = _quantile([it.values[np.isfinite(it.seconds)] for _, it, _ in group], 0.99)
    unit = parse_unit(options.unit) if options.unit else measure.unit
    size_unit, capacity = "bytes", float(options.capacity_bytes or 0)
    if size:
        values = np.concatenate([it.values for _, _, it in group if it])
        size_unit = size.measure.unit or capacity_unit(repr(size.measure.label), values, unit)
        size_unit = size_unit if size_unit in BYTES_BY_UNIT else "bytes"  # Refused below.
        capacity = _quantile([values[values > 0]], 0.99) * BYTES_BY_UNIT[size_unit]
        # Two columns without a unit share one, unless that leaves the machine next to empty.
        fits = 0.01 * capacity < peak * BYTES_BY_UNIT[size_unit] <= OVERSHOOT * capacity
        if fits and not unit and not size.measure.unit:
            unit = size_unit
    if not options.unit and unit == "percent" and 0 < peak < 1:
        # Elastic and Datadog call a fraction pct, and a spreadsheet may save 25% as 0.25.
        raise InvalidInput(f"{label} stays under 1; pass --unit fraction or --unit percent")
    unit = unit or memory_unit(label, peak, capacity)
    if unit in BYTES_BY_UNIT and peak and not capacity:
        raise InvalidInput(
            f"the trace has {label} but not how much memory {group[0][0].lstrip(FILE)!r} has; "
            "pass --capacity SIZE, or --column capacity=NAME"
        )
    if 0 < peak * BYTES_BY_UNIT.get(unit, 0) < MIB or 0 < capacity < MIB:
        raise InvalidInput(f"in {unit}, {label} or the capacity stays under 1 MiB; check --unit")
    return unit, size_unit


def _convert(group: Group, readings: Readings) -> list[Samples]:
    (unit, size_unit), given = _units(group, readings), readings.options.capacity_bytes
    samples, above = [], 0
    for name, memory, size in group:
        if memory.measure == TASKS:
            seconds, at = np.unique(memory.seconds, return_inverse=True)
            memory = Series(TASKS, seconds, np.bincount(at, memory.values).astype(float))
        capacity = np.full(len(memory.values), float(given or NOMINAL_CAPACITY_BYTES))
        if size:
            capacity = _capacity_at(name, size, memory) * BYTES_BY_UNIT[size_unit]
        kept = np.ones(len(capacity), bool)
        for reason, passes in {
            "without a time": np.isfinite(memory.seconds),
            "without a memory value": np.isfinite(memory.values),
            "with negative memory": memory.values >= 0,
            "without a capacity": (capacity >= 1) & (capacity < 2.0**60),
        }.items():
            readings.drop(reason, np.count_nonzero(kept & ~passes))
            kept &= passes
        if kept.any():
            whole = WHOLE_BY_UNIT.get(unit, capacity[kept] / BYTES_BY_UNIT.get(unit, 1))
            share = memory.values[kept] / whole
            above += int(np.count_nonzero(share > 1))
            free = (share if memory.measure.role in ("available", "free") else 1 - share).clip(0, 1)
            is_sized = size.measure.role == "capacity" if size else given is not None
            size_bytes = round(np.median(capacity[kept]))
            samples.append(Samples(name, size_bytes, is_sized, memory.seconds[kept], free))
    measure = memory.measure
    if 2 * above > sum(len(it.seconds) for it in samples):
        raise InvalidInput(
            f"read as {unit}, {measure.label!r} is mostly above the machine's capacity; "
            "check --unit and --capacity"
        )
    if above:
        readings.note(f"{counted(above, 'value')} above the capacity, taken as equal to it")
    if size and given and "--capacity" not in size.measure.label:
        readings.note("--capacity is not used for machines whose size is in the trace")
    what = {"plain": "used memory", "free": "free memory, without the page cache"}
    role = what.get(measure.role, f"{measure.role} memory")
    readings.columns[f"{measure.label!r} is {role} ({unit})"] = None
    if size:
        readings.columns[f"{size.measure.label!r} is the size ({size_unit})"] = None
    elif given:
        readings.columns["--capacity is the size"] = None
    return samples
