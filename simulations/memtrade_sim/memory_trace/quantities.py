"""Tells from a header or a metric's name what it measures, and in which unit."""

import re
from dataclasses import dataclass
from typing import Literal

from memtrade_protocol.errors import InvalidInput

Role = Literal["used", "free", "capacity"]

# Tools that report memory mean 1024 by K, however they spell it.
BYTES_BY_UNIT = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
WHOLE_BY_UNIT = {"percent": 100, "fraction": 1}

_UNITS = {
    word: unit
    for unit, words in {
        "bytes": "b byte bytes",
        "KiB": "k ki kb kib kbytes kilobytes kibibytes",
        "MiB": "m mi mb mib mbytes megabytes mebibytes",
        "GiB": "g gi gb gib gbytes gigabytes gibibytes",
        "TiB": "t ti tb tib",
        "percent": "% pct perc percent percentage",
        "fraction": "frac fraction ratio share",
    }.items()
    for word in words.split()
}
_ROLES: dict[Role, str] = {
    "free": "available|avail|free|unused|usable",
    "used": "used|usage|use|utili[sz]ation|utili[sz]ed|util|consumed|rss|resident|working|active",
    "capacity": "capacity|total|provisioned|installed|size|limit|allocatable|physical|cap",
}
_MEMORY = "memory|mem|ram"
_OTHER_THINGS = re.compile(
    r"\b(v?cpus?|cores?|disks?|storage|fs|filesystem|net|network|io|swap|gpu|cached?|buffers?"
    r"|shared|assigned|requests?|requested|gps|bandwidth|huge\w*|vmalloc|cma|inactive|anon|file"
    r"|pages?|faults?|commit\w*|slab|pressure|load|mhz)\b"
)
_STATISTICS = {"max": 0, "maximum": 0, "peak": 0, "min": 2, "minimum": 2}
_FILLER = {"avg", "average", "mean", "of", "in", "set", *_STATISTICS}
# Names run together, as in MemAvailable, kbmemused and TotalMemoryMB.
_PIECE = "|".join([_MEMORY, *_ROLES.values(), "swap|cpu|disk|percent|pct|bytes|[kmg]i?b|max|avg"])


@dataclass(frozen=True)
class Quantity:
    label: str
    # None for a bare value, which may be used or free memory.
    role: Role | None
    unit: str | None = None
    # Among the quantities of one machine, the lowest rank is read.
    rank: tuple[int, ...] = ()


def words_of(label: str) -> list[str]:
    words: list[str] = []
    # Zabbix writes pused for the percentage used.
    label = re.sub(r"\bp(used|available|free)\b", r"\1 %", label.lower())
    for word in re.findall(r"[^\W\d_]+|\d+|%", label):
        words += re.findall(_PIECE, word) if re.fullmatch(f"({_PIECE})+", word) else [word]
    return words


def parse_unit(text: str) -> str:
    if unit := unit_named(text):
        return unit
    raise InvalidInput(f"{text!r} is not a unit; use bytes, KiB, MiB, GiB, percent or fraction")


def unit_named(word: str) -> str | None:
    return _UNITS.get(word.strip().lower())


def unit_in(label: str) -> str | None:
    units = [_UNITS[word] for word in words_of(label) if word in _UNITS and word not in "bkmgt"]
    units += filter(None, map(unit_named, re.findall(r"[(\[](\w)[)\]]", label)))
    return next((unit for unit in units if unit in WHOLE_BY_UNIT), units[-1] if units else None)


def role_in(label: str) -> Role | None:
    words = words_of(label)
    matches = (role for role, it in _ROLES.items() if any(re.fullmatch(it, word) for word in words))
    return next(matches, None)


def quantity_of(label: str) -> Quantity | None:
    """None if the label is not about a machine's memory."""
    words = words_of(label)
    role, unit = role_in(label), unit_in(label)
    names_memory = any(re.fullmatch(_MEMORY, word) for word in words)
    if _OTHER_THINGS.search(" ".join(words)) or not (names_memory or role):
        return None
    if not names_memory and other_words(label):
        return None
    if "/" in label and "total" in words and role != "capacity":
        return _expression(label, role)
    if role == "capacity" and unit in WHOLE_BY_UNIT:
        role = "used"
    # Available memory counts the page cache that can be dropped; free memory does not.
    kind = 0 if re.search("avail|usable", label.lower()) else 1 if role != "free" else 2
    if role is None or {"active", "physical", "limit", "allocatable"} & set(words):
        kind += 2
    statistic = next((_STATISTICS[word] for word in words if word in _STATISTICS), 1)
    rank = kind, -statistic if role == "free" else statistic, not names_memory
    return Quantity(label, role or "used", unit, rank)


def _expression(label: str, role: Role | None) -> Quantity:
    """A query as the name of its result, such as 100 * (1 - MemAvailable / MemTotal)."""
    if re.search(r"(\b1|\b100|total\w*)\s*-", label.lower()):
        role = "used" if role == "free" else "free"
    return Quantity(label, role, "percent" if "100" in label else "fraction", (0,))


def other_words(label: str) -> str:
    """What is left of 'web-1 memory used (GB)' without the words about memory: 'web-1'."""

    def is_known(word: str) -> bool:
        return word in _UNITS or word in _FILLER or bool(re.fullmatch(_PIECE, word))

    parts = re.split(r"[\s_()\[\]/,]+|[.:-](?=[a-z]{3,}\b)", label.lower())
    return " ".join(part for part in parts if not all(map(is_known, words_of(part))))
