"""What a header or a metric's name says that it measures. Every word in it must be known."""

import re
from typing import Literal, NamedTuple

from memtrade_protocol.errors import InvalidInput

# "plain" is memory with no word on which. A "scale" fixes the shares, but is not a true size.
Role = Literal["available", "used", "free", "plain", "capacity", "scale"]

# Tools that report memory mean 1024 by K, however they spell it.
BYTES_BY_UNIT = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
WHOLE_BY_UNIT = {"percent": 100, "fraction": 1}

_UNITS = {
    "percent": "%|percentage|percent|perc|pct",
    "fraction": "fraction|frac|ratio|share",
    "KiB": r"kbytes|kilobytes|kibibytes|ki?b|\bki?\b",
    "MiB": r"mbytes|megabytes|mebibytes|mi?b|\bmi?\b",
    "GiB": r"gbytes|gigabytes|gibibytes|gi?b|\bgi?\b",
    "TiB": r"ti?b|\bti?\b",
    "bytes": r"bytes?|\bb\b",
}
# In order of preference. Available memory counts the page cache that can be dropped.
_ROLES: dict[Role, str] = {
    "available": "available|avail|usable|freeable",
    "used": "working|used|usage|use|utili[sz]ation|utili[sz]ed|util|consumed|rss|resident|active",
    "free": "free|unused",
    "capacity": "capacity|total|provisioned|installed|limit|allocatable",
}
_MEMORY = "memory|mem|ram"
_WORD = re.compile(
    "|".join([_MEMORY, *_ROLES.values(), *_UNITS.values()])
    + "|maximum|max|peak|minimum|min|average|avg|mean|last|of|in|set|size|actual|physical|visible"
    + "|node|host|system|machine|server|vm|guest|container|spec|windows|os|cs"
)
# Columns with such names are not machines.
_OTHER_THING = re.compile(
    r"v?cpu[a-z]*|(gpu|numa)\d*|disk[a-z]*|net(work[a-z]*)?|swap[a-z]*|cached?|buffers?|heap|jvm"
    r"|load|commit[a-z]*|shared|slab|request[a-z]*|process[a-z]*|temp[a-z]*|pages?|price|cost"
    r"|iops|latency"
)
OTHER_FILE = re.compile("(?i)swap|gpu|heap|cpu|disk|storage|volume|filesystem")
# Nor are the series that sum others up.
SUMMARY = re.compile(
    r"(?i)(\w+ )?(avg|average|mean|median|m(ax|in)(imum)?|totals?|sum|all|overall|limits?|requests?"
    r"|quota|threshold|count|std ?dev)([ (:].*|\.|_(of|all|usage|used|mem).*)?"
    r"|p(50|75|9\d)|\d+th .*|cluster|fleet"
)


class Measure(NamedTuple):
    label: str
    role: Role
    unit: str | None = None
    # Among the measures of one machine, the lowest rank is read. It opens with 1 for a label that
    # does not name memory.
    rank: tuple[int, ...] = (0,)


def parse_unit(text: str) -> str:
    for unit, words in _UNITS.items():
        if re.fullmatch(words, text.strip().lower()):
            return unit
    raise InvalidInput(f"{text!r} is not a unit; use bytes, KiB, MiB, GiB, percent or fraction")


def words_of(label: str) -> list[str]:
    """Names run together, as in MemAvailable and kbmemused. Zabbix's pused is a percentage."""
    parts = re.findall(r"[^\W_]+|[%/*]", re.sub(r"\bp(used|available)\b", r"\1 %", label.lower()))
    split = ((part, _WORD.findall(part)) for part in parts)
    return [word for part, words in split for word in (words if "".join(words) == part else [part])]


def is_about_memory(label: str) -> bool:
    return _has(_MEMORY, words_of(label))


def is_other_thing(name: str) -> bool:
    return any(map(_OTHER_THING.fullmatch, re.split(r"[\s_.()%\[\]/]+", name.lower())))


def unit_in(label: str) -> str | None:
    """A query, such as MemAvailable_bytes / MemTotal_bytes, is not in the unit of its terms."""
    words = [] if re.search("[/*]", label) else words_of(label)
    return next((unit for unit, names in _UNITS.items() if _has(names, words)), None)


def role_in(label: str) -> Role | None:
    return next((role for role, names in _ROLES.items() if _has(names, words_of(label))), None)


def measure_of(label: str) -> Measure | None:
    """None unless the label is about a machine's memory, and nothing else."""
    words, role, unit = words_of(label), role_in(label), unit_in(label)
    if not all(map(_WORD.fullmatch, words)) or not (role or is_about_memory(label)):
        return None
    if len(words[0]) == 1 and words[0] != "%":  # As in "b used": a machine, and no unit.
        return None
    if label == "machine_memory_bytes" or (role is None and _has("size|physical", words)):
        role = "capacity"
    is_kubectl = label.lower() == "memory(bytes)"
    if is_kubectl or (unit in WHOLE_BY_UNIT and role in (None, "capacity")):
        role = "used"
    peak = _has("max|maximum|peak", words) - _has("min|minimum", words)
    return Measure(label, role or "plain", unit, (
        not is_about_memory(label),
        [*_ROLES, None].index(role) + 3 * _has("active|limit|allocatable", words),
        _has("rss|resident", words) - _has("working|actual", words),
        -peak if role in ("used", None) else peak,
    ))  # fmt: skip


def _has(pattern: str, words: list[str]) -> bool:
    return any(re.fullmatch(pattern, word) for word in words)
