"""Finds the points of curves in the text of one file. None stands for an unreadable row."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd

from memtrade_broker.files.cells import Floats, quantities, split_quantity
from memtrade_broker.files.table import Table
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import MIB, parse_size

# More ratios above 1 than this are no slips; at half, the column is in percent.
MAX_STRAY_SHARE = 0.1
# Runs of one simulation can differ by this much.
NOISE_RATIO = 0.01
# With this, and a pattern that tries each word and gap once, no line takes long to refuse.
MAX_RESULT_CHARACTERS = 4096

_GAP = r'[\s,;"]++'
_RATIO = r"(\d+(?:[.,]\d+)?(?:e-?\d+)?)"
_RESULT_LINE = re.compile(
    rf'(?<![^\s,;"])([^\s,;"]+){_GAP}([^\s"]+?){_GAP}'
    rf"cache{_GAP}size{_GAP}(\d+(?:\.\d+)?) *([kmgt]i?b|b)?"
    rf"{_GAP}\d+{_GAP}req{_GAP}miss{_GAP}ratio{_GAP}{_RATIO}"
    rf"(?:{_GAP}byte{_GAP}miss{_GAP}ratio{_GAP}{_RATIO})?",
    re.IGNORECASE,
)
_RESULT_WORDS = re.compile(rf"cache{_GAP}size{_GAP}\d", re.IGNORECASE)
_SAMPLED = re.compile(r"\.sample([1-9]\d{0,5})\b", re.IGNORECASE)
_ENDINGS = re.compile(
    r"(\.(oraclegeneral|sample\d+|sort|bin|lcs|vscsi|csv|tsv|txt|dat|zst|gz|xz|bz2))+$",
    re.IGNORECASE,
)
_SUMMARY = r"(?i)((grand )?totals?:?|sum)?"
_UNIT = r"[kmgt]i?b|bytes|b"
_COUNT = r"objects|items|keys|entries"
_SHARE = r"( ?(ratio|rate|pct|percent|percentage|%))"
# Matched against a header's words; an earlier pattern is preferred.
_HEADERS = {
    "ratio": [rf"(object |request )?miss{_SHARE}*", rf"(object |request )?hit{_SHARE}*",
              rf"(?!byte).*miss{_SHARE}.*", rf".*(miss|hit){_SHARE}.*"],
    "size": [rf"(cache ?)?(size|capacity|memory)( ?(in )?({_UNIT}|{_COUNT}))?",
             rf"(cache )?({_UNIT}|{_COUNT})", r"(?!.*(key|value|obj|item)\w* size).*size.*"],
    "name": ["name", "(curve|trace|workload|cluster|app|application|service|consumer)( ?name)?",
             "cache( ?name)?|id"],
    "policy": ["(eviction )?(policy|algorithm|algo)"],
    "rate": ["(requests?|req) ?(per )?(second|sec|s)|k?qps|rps|request rate( k?qps)?"],
}  # fmt: skip


class Point(NamedTuple):
    name: str
    policy: str
    size: float
    counts_objects: bool
    miss_ratio: float
    # A trace that keeps one key in ten needs a cache a tenth of the size.
    sampling: int = 1
    requests_per_second: float | None = None


def points_from_text(text: str, name: str) -> list[Point | None]:
    text = unicodedata.normalize("NFKC", text)
    lines = [line for line in text.splitlines() if _RESULT_WORDS.search(line)]
    results = [
        _RESULT_LINE.search(line) if len(line) <= MAX_RESULT_CHARACTERS else None for line in lines
    ]
    if any(results):
        unreadable: list[Point | None] = [None] * results.count(None)
        return unreadable + _from_results([it for it in results if it])
    return _from_table(Table(name, [text])) if text.strip() else []


def _stem(path: str) -> str:
    return _ENDINGS.sub("", PurePosixPath(path.replace("\\", "/")).name)


def _from_results(results: Sequence[re.Match[str]]) -> list[Point | None]:
    """libCacheSim's lines. The two ratios differ only when objects have sizes."""
    sized = {it[1] for it in results if it[6] and it[6] != it[5]}
    points: list[Point | None] = []
    for result in results:
        trace, policy, number, unit, ratio_text, _ = result.groups()
        size = float(number) * _unit_bytes(unit or "b")
        ratio = float(ratio_text.replace(",", "."))
        sampling = int(sampled[1]) if (sampled := _SAMPLED.search(trace)) else 1
        counts_objects = not unit and trace not in sized
        point = Point(_stem(trace), policy, size, counts_objects, ratio, sampling)
        points.append(point if ratio <= 1 else None)
    return points


def _unit_bytes(unit: str) -> int:
    return parse_size(f"1{unit}")


def _from_table(table: Table) -> list[Point | None]:
    columns = _columns(table)
    labels = {role: table.header[at].lower() for role, at in columns.items()}
    points: list[Point | None] = []
    for part in table.parts([columns.get("name"), columns.get("policy")]):
        rows = pd.DataFrame({"name": _stem(table.name), "policy": "", "rate": np.nan}, part.index)
        for role in columns.keys() & {"name", "policy"}:
            rows[role] = part[columns[role]].fillna("").str.strip()
        if "rate" in columns:
            rate_unit = 1000 if "kqps" in labels["rate"] else 1
            rows["rate"] = table.numbers(part[columns["rate"]]) * rate_unit
        rows["size"], counts_objects = _sizes(table, part[columns["size"]], labels["size"])
        rows = rows[(rows["size"] >= 0) & ~rows["name"].str.fullmatch(_SUMMARY)]
        ratios = part[columns["ratio"]][rows.index]
        rows["ratio"] = _miss_ratios(table, ratios, labels["ratio"], rows)
        rows = rows[rows["ratio"].between(0, 1)]
        points += [None] * (len(part) - len(rows))
        points += [
            Point(name, policy, size, counts_objects, ratio, 1, rate if rate > 0 else None)
            for name, policy, rate, size, ratio in rows.itertuples(index=False)
        ]
    return points + [None] * table.overlong_rows


def _columns(table: Table) -> dict[str, int]:
    if not any(table.header) and table.sample:  # A size and then a ratio, with or without a name.
        filled = {at: bool(split_quantity(it)[0]) for at, it in enumerate(table.sample[0]) if it}
        if sum(filled.values()) == 2 and len(filled) <= 3:
            in_order = sorted(filled, key=lambda at: -filled[at])
            return dict(zip(("size", "ratio", "name"), in_order, strict=False))
    return table.find(_HEADERS, {"ratio": "miss_ratio or hit_ratio", "size": "size_mib"})


def _sizes(table: Table, cells: pd.Series, label: str) -> tuple[Floats, bool]:
    """Sizes in bytes, or else in objects, which the second value tells."""
    numbers, units = table.quantities(cells)
    if units is None and re.search(_COUNT, label):
        return numbers, True
    stated = re.search(rf"(?:\b|_|size)({_UNIT})\W*$", label)
    is_unclear = "%" in units if units is not None else not (stated or (numbers >= MIB).any())
    if is_unclear or "%" in label:
        raise InvalidInput(
            f"{table.name}: the unit of the sizes is not clear; name the column size_bytes, "
            "size_mib, size_gib or objects"
        )
    units = [""] * len(numbers) if units is None else units
    with np.errstate(over="ignore"):
        return numbers * [_unit_bytes(it or (stated[1] if stated else "b")) for it in units], False


def _miss_ratios(table: Table, cells: pd.Series, label: str, rows: pd.DataFrame) -> Floats:
    # No ratio reaches a thousand, so a comma in one marks decimals.
    numbers, units = quantities(cells.astype(str).str.replace(",", "."), table.name, ".")
    plain = numbers[(units != "%") & (numbers > 0)]
    above_one = np.count_nonzero(plain > 1) / max(len(plain), 1)
    in_percent = bool(re.search("%|pct|percent", label)) or above_one >= 0.5
    if not in_percent and above_one > MAX_STRAY_SHARE:
        raise InvalidInput(
            f"{table.name}: the ratio {max(plain):g} is above 1, but most are not; correct it, "
            "or put % in the header if they are percentages"
        )
    ratios = numbers / np.where(in_percent | (units == "%"), 100, 1)
    best = rows.assign(ratio=ratios)[ratios <= 1].groupby(["name", "size"])["ratio"].min()
    curves = best.groupby("name")
    changes = curves.last() - curves.first()
    rising = (changes > NOISE_RATIO).sum() - (changes < -NOISE_RATIO).sum()
    hits = "hit" in label and "miss" not in label if label else rising > 0
    if label and rising * (-1 if hits else 1) > 0:
        raise InvalidInput(
            f"{table.name}: by the column {label!r}, larger caches miss more; "
            f"if it holds {'miss' if hits else 'hit'} ratios, name it so"
        )
    return np.round(1 - ratios, 12) if hits else ratios
