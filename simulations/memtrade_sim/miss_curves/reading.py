"""Reads miss-ratio curves from a file, a folder or an archive."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from memtrade_broker.files.sources import Source, natural_order, read_each
from memtrade_protocol.errors import InvalidInput
from memtrade_sim.miss_curves.curves import (
    DEFAULT_OBJECT_BYTES,
    DEFAULT_REQUESTS_PER_SECOND,
    MissCurve,
    MissCurves,
)
from memtrade_sim.miss_curves.points import NOISE_RATIO, Point, points_from_text
from memtrade_sim.miss_curves.statistics import (
    Cluster,
    clusters_from_text,
    is_statistics,
    read_statistics,
    statistics_beside,
)

MAX_SIZE_BYTES = 2**64


@dataclass
class _Reading:
    points: list[Point] = field(default_factory=list)
    clusters: dict[str, Cluster] = field(default_factory=dict)
    statistics_name: str = ""
    dropped: Counter[str] = field(default_factory=Counter)
    # How many curves each remark is true of.
    remarks: Counter[str] = field(default_factory=Counter)


def read_miss_curves(
    path: Path | str, stats: Path | str | None = None, policy: str | None = None
) -> MissCurves:
    """`stats` is Twitter's table, if it is not beside the curves. `policy` is LRU unless the
    files have only one other."""
    reading = _read_files(path)
    counts_objects = any(point.counts_objects for point in reading.points)
    if stats is None and counts_objects and not reading.clusters:
        stats = statistics_beside(Path(path))
    if stats is not None:
        reading.clusters, reading.statistics_name = read_statistics(stats), Path(stats).name
    by_name: dict[str, list[Point]] = {}
    for point in _of_policy(reading, policy, path):
        by_name.setdefault(point.name.casefold(), []).append(point)
    built = (_build(by_name[name], reading) for name in sorted(by_name, key=natural_order))
    curves = [curve for curve in built if curve]
    if not curves:
        raise InvalidInput(f"no curve in {path} has two sizes; give each at least two")
    notes = [f"{count:,} {remark}" for remark, count in sorted((+reading.remarks).items())]
    return MissCurves(curves, dict(+reading.dropped), notes)


def _read_files(path: Path | str) -> _Reading:
    reading = _Reading()

    def read(source: Source) -> list[Point | None]:
        if not is_statistics(text := "".join(source.blocks())):
            return points_from_text(text, source.name)
        reading.clusters |= clusters_from_text(text, source.name)
        reading.statistics_name = Path(source.name).name
        return []

    found, skipped = read_each(path, read)
    reading.points = [point for file in found for point in file if point]
    reading.dropped["unreadable"] += sum(map(len, found)) - len(reading.points)
    reading.dropped["file(s) without curves"] += len(skipped)
    if not reading.points:
        fault = f"{path} has no row with a size and a ratio from 0 to 1; name a file of curves"
        raise skipped[0] if skipped else InvalidInput(fault)
    return reading


def _of_policy(reading: _Reading, policy: str | None, path: Path | str) -> list[Point]:
    present = {point.policy.lower(): point.policy for point in reading.points if point.policy}
    wanted = policy or (next(iter(present)) if len(present) == 1 else "LRU")
    if present and wanted.lower() not in present:
        names = ", ".join(sorted(present.values())[:8])
        raise InvalidInput(f"{path} has no curve for {wanted}; choose a policy such as {names}")
    kept = [point for point in reading.points if point.policy.lower() in (wanted.lower(), "")]
    reading.dropped["of another eviction policy"] += len(reading.points) - len(kept)
    return kept


def _build(points: Sequence[Point], reading: _Reading) -> MissCurve | None:
    name = points[0].name
    cluster = reading.clusters.get(name.lower(), Cluster(None, None))
    object_bytes = cluster.object_bytes or DEFAULT_OBJECT_BYTES
    ratios: dict[float, float] = {}
    for point in points:
        size_bytes = point.size * point.sampling * (object_bytes if point.counts_objects else 1)
        if not size_bytes < MAX_SIZE_BYTES:
            raise InvalidInput(
                f"the curve {name} has the size {point.size:g}, which no cache has; check its unit"
            )
        earlier = ratios.get(size_bytes, point.miss_ratio)
        if abs(earlier - point.miss_ratio) > NOISE_RATIO:
            raise InvalidInput(
                f"the curve {name} has the miss ratios {earlier:g} and {point.miss_ratio:g} at "
                f"size {point.size:.0f}; give each curve a name of its own in a name column"
            )
        ratios[size_bytes] = min(earlier, point.miss_ratio)
    if len(ratios) < 2:
        reading.dropped["of a curve with one size"] += len(points)
        return None
    reading.dropped["duplicate"] += len(points) - len(ratios)
    sizes_bytes, measured = np.array(sorted(ratios.items()), dtype=np.float64).T
    # A cache can always leave memory unused, so more of it never costs hits.
    miss_ratios = np.minimum.accumulate(measured)
    rate = max(it.requests_per_second or 0 for it in points) or cluster.requests_per_second
    remarks = {
        f"scaled by {reading.statistics_name}": cluster != (None, None),
        f"assumed to hold objects of {DEFAULT_OBJECT_BYTES} bytes": not cluster.object_bytes
        and points[0].counts_objects,
        f"assumed to serve {DEFAULT_REQUESTS_PER_SECOND:,.0f} requests a second": not rate,
        f"enlarged for 1-in-{points[0].sampling} sampling": points[0].sampling > 1,
        "levelled where misses rose with size": bool((miss_ratios < measured).any()),
    }
    reading.remarks.update(remark for remark, holds in remarks.items() if holds)
    return MissCurve(name, sizes_bytes, miss_ratios, rate or DEFAULT_REQUESTS_PER_SECOND)
