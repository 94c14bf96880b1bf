"""Series that are known by a name and labels, as in Prometheus, Grafana and CloudWatch."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import TypeVar

from memtrade_broker.files.sources import WrongKind
from memtrade_sim.memory_trace.measures import (
    OTHER_FILE,
    SUMMARY,
    Measure,
    is_about_memory,
    is_other_thing,
    measure_of,
    role_in,
    unit_in,
)
from memtrade_sim.memory_trace.readings import FLAG_ROLES, FLAGGED, Readings

NAME = "__name__"
MACHINE_LABELS = ("instance", "node", "nodename", "host", "hostname", "host_name", "machine")

Key = TypeVar("Key")
Labels = Mapping[str, str]


def labels_of(text: str) -> Labels:
    """Of `metric{label="value"}`, or of a bare name."""
    labels = re.findall(r'(\w+)\s*=\s*"?([^",}]*)', text) if "{" in text else []
    return {NAME: re.sub(r"\{.*\}", "", text).strip()} | dict(labels)


def identify(
    series: Mapping[Key, Labels], file: str, into: Readings, *, may_be_machines: bool = True
) -> dict[Key, tuple[str, Measure]]:
    """The machine, if the series tells it, and the measure of each series of memory."""
    names = {key: labels.get(NAME, "") for key, labels in series.items()}
    found = {
        key: (machine_of(series[key], into), measure)
        for key in _widest_cgroups(series)
        if (measure := into.measure(names[key], str(key)))
    }
    bare = (key for key in names if may_be_machines and names[key] and len(series[key]) == 1)
    legends = {key: names[key] for key in bare}
    uses = [measure for _, measure in found.values() if measure.role != "capacity"]
    # Beside a column for each machine, "avg usage" sums them up.
    is_summary = all(it.rank[0] == 1 and SUMMARY.fullmatch(it.label) for it in uses)
    if uses and not (is_summary and len(legends) > len(found) + 1):
        return found
    if named := _split_legends(legends, is_about_memory(PurePosixPath(file).name)):
        return named
    if not (measure := _unnamed_measure(file, into)):
        return found
    # "web free" and "CPU" are no machines, whatever the file's name says.
    others = (it for key, it in legends.items() if key not in found and not SUMMARY.fullmatch(it))
    if measure.rank != FLAGGED and any(
        is_other_thing(it) or (" " in it and role_in(it) not in (None, measure.role))
        for it in others
    ):
        return {}
    for key, name in names.items():
        # A column without a header could be anything, unless it is the only one.
        is_unnamed = not name and (series[key].keys() != {NAME} or len(series) == 1)
        if is_unnamed or name.lower() == "value":
            found[key] = machine_of(series[key], into), measure
        elif key in legends and SUMMARY.fullmatch(name):
            found[key] = name, measure  # Left out when it is added, with a note.
        elif key in legends and key not in found:
            machine, unit = re.split(r"$| ?[(\[](?=(?:%|[KMGT]i?B|bytes)[)\]]$)", name, maxsplit=1)
            found[key] = machine, measure._replace(unit=unit_in(unit) or measure.unit)
    return found


def _split_legends(legends: Mapping[Key, str], is_memory: bool) -> dict[Key, tuple[str, Measure]]:
    """Names such as 'web-1 memory used'. 'heap memory used' names no machine."""
    found = {}
    for key, legend in legends.items():
        words = [it for it in re.split(r":?\s+", legend) if it != "-"]
        halves = [(words[:at], words[at:]) for at in range(1, len(words))]
        halves += [it[::-1] for it in reversed(halves)]
        for machine, label in (map(" ".join, it) for it in halves):
            if (is_memory or is_about_memory(label)) and (measure := measure_of(label)):
                if "_" in label or not is_other_thing(machine):
                    found[key] = machine, measure
                break
    machines = {machine for machine, measure in found.values() if measure.role != "capacity"}
    is_metric = any("_" in measure.label for _, measure in found.values())
    are_machines = is_metric or len(machines) > 1 or re.search(r"\d", "".join(machines))
    return found if machines and are_machines else {}


def _unnamed_measure(file: str, into: Readings) -> Measure | None:
    """A computed series has no metric name, so only a flag or the file's name says what it is."""
    for flag, role in FLAG_ROLES.items():
        if into.is_flagged(flag, "*"):
            return Measure("each series", role, None, FLAGGED)
    name = PurePosixPath(file).name
    is_ours = is_about_memory(name) and not OTHER_FILE.search(name)
    return Measure(name, said, unit_in(name)) if is_ours and (said := role_in(name)) else None


def _widest_cgroups(series: Mapping[Key, Labels]) -> list[Key]:
    """cAdvisor's cgroups nest. Machines count if it has them, or else pods, or else containers."""
    depths = {
        key: (it.get("id") != "/", not (it.get("pod") or it.get("name")), bool(it.get("container")))
        for key, it in series.items()
        if it.get(NAME, "").startswith("container_")
    }
    widest = min(depths.values(), default=None)
    return [key for key in series if depths.get(key, widest) == widest]


def machine_of(labels: Labels, into: Readings) -> str:
    keys = into.options.columns.get("machine", "").split(",")
    is_cgroup = labels.get(NAME, "").startswith("container_") or "id" in labels
    if all(map(labels.get, keys)):
        into.unmatched.discard("machine")
    elif is_cgroup and (labels.get("pod") or labels.get("name")):
        keys = ["namespace", "pod", "container"] if labels.get("pod") else ["name"]
    else:
        keys = [it for it in MACHINE_LABELS if labels.get(it)][:1] or sorted(labels.keys() - {NAME})
    return "/".join(filter(None, map(labels.get, keys)))


def no_memory(file: str, names: Iterable[str]) -> WrongKind:
    listed = ", ".join(dict.fromkeys(names))[:400].replace("\n", " ")
    return WrongKind(
        f"{file} does not say which of {listed} is used or free memory; name it with --column "
        "used=NAME or --column free=NAME, or, if each series is one machine's memory, pass "
        "--column 'used=*' or --column 'free=*'"
    )
