"""Finds spot prices in the text of one file. None stands for a row that cannot be read."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from memtrade_broker.files.cells import Calendar, distinct
from memtrade_broker.files.sources import is_json, json_documents
from memtrade_broker.files.table import Table
from memtrade_broker.pricing.spot.history import PER_GIB, SpotRecord
from memtrade_broker.pricing.spot.instances import INSTANCE_TYPE, is_zone_id, region_of
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import NANOUSD_PER_USD

MAX_USD_PER_HOUR = 1e6

# For each field: what its cells look like, and then its headers in order of preference.
_FIELDS: dict[str, tuple[Callable[[str], object], list[str]]] = {
    "zone_id": (is_zone_id, ["(availability)? ?zone ?id|az ?id"]),
    "zone": (region_of, ["(availability)? ?zone ?(name)?|az", "region ?(name)?"]),
    "type": (INSTANCE_TYPE.fullmatch, ["instance ?type", "instance ?(name)?|type"]),
    "product": (re.compile("linux|windows|red hat|rhel|suse|ubuntu").match,
                ["product ?(description)?|os|operating ?system|platform"]),
    "time": (re.compile(r"\d+([-/.])\w+\1\d|\d:\d\d|^1\d{9}").search,
             ["time ?stamp ?(utc|s|ms)?", "(date ?)?time ?(utc)?", ".*(date|time).*"]),
    "price": (re.compile(r"\$?\d*[.,]\d+").fullmatch,
              ["spot ?(price)?", ".*spot.*(price|gib).*", "(?!.*demand).*(price|usd|cost).*"]),
}  # fmt: skip
# The CLI's text has tabs, which become spaces when copied from a terminal. Products have spaces.
_CLI_TEXT = re.compile(
    r"(?im)^\s*SPOTPRICEHISTORY\s+(\S+)\s+(?:(\S+)\s+)?(\w\S*\.\S+)\s+(\S.*?)\s+([\d.,]+)\s+(\S.*)$"
)


def records_from_text(text: str, name: str, day_first: bool | None) -> list[SpotRecord | None]:
    if is_json(text):
        rows = [row for document in json_documents(text, name) for row in _rows_in(document)]
        table = Table.of_records(name, [it for it in rows if len(it) > 1])
    else:
        table = Table(name, ["\n".join(map("\t".join, _CLI_TEXT.findall(text))) or text])
    if not table.sample and not any(table.header):
        return []
    columns, calendar = _find_columns(table), Calendar(day_first)
    if not (parts := list(table.parts(set(range(len(table.header))) - {columns["price"]}))):
        return [None] * table.overlong_rows
    rows = pd.concat(parts)
    cells = {it: _texts(rows.get(columns.get(it), [""] * len(rows))) for it in [*_FIELDS, "date"]}
    if columns["price"] in table.matching(".*(gib|per ?gb).*"):
        cells["type"][:] = PER_GIB
    moments = [it.strip().upper() for it in cells.pop("date") + " " + cells["time"]]
    cells["time"] = calendar.seconds(moments, is_date=True)
    if calendar.open_date:
        doubt = f"{calendar.open_date} may have the day or the month first"
        raise InvalidInput(f"{name}: {doubt}; write dates as 2025-04-03")
    cells["price"] = usd = table.numbers(rows[columns["price"]])
    usable = np.isfinite(cells["time"]) & (usd > 0) & (usd < MAX_USD_PER_HOUR)
    # Among rows that say what they price, one that does not could be for anything.
    for is_named in (cells["type"] != "", cells["product"] != ""):
        usable &= is_named == is_named.any()
    kept = zip(*(it[usable].tolist() for it in cells.values()), strict=True)
    return [
        SpotRecord(seconds, zone or zone_id, zone_id, kind, product, round(usd * NANOUSD_PER_USD))
        for zone_id, zone, kind, product, seconds, usd in kept
    ] + [None] * (np.count_nonzero(~usable) + table.overlong_rows)


def _texts(cells: Any) -> Any:
    codes, texts = distinct(cells)
    return np.array([it.lower() for it in texts], object)[codes]


def _rows_in(node: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict | list) and depth < 5:
        # --query 'SpotPriceHistory[].[Timestamp,SpotPrice]' gives lists in place of objects.
        items = node.items() if isinstance(node, dict) else enumerate(node)
        row = {f"column{key}" if isinstance(key, int) else key.lower(): it for key, it in items}
        nested = [it for it in row.values() if isinstance(it, dict | list)]
        if "spotprice" in row or not nested:
            yield row
        else:
            for value in nested:
                yield from _rows_in(value, depth + 1)


def _find_columns(table: Table) -> dict[str, int]:
    """By the header where it tells, and otherwise by the shapes of AWS's values."""
    headers = {field: patterns for field, (_, patterns) in _FIELDS.items()} | {"date": ["date"]}
    named, width = table.find(headers), len(table.header)
    # Any number looks like a price, so under a header only its name can make it one.
    has_header = len(table.matching(r"(column\d+)?")) < width
    for at in sorted(set(range(width)) - set(named.values())):
        for field, (looks_right, _) in _FIELDS.items():
            is_open = field not in named and not (field == "price" and has_header)
            if is_open and table.mostly(at, looks_right):
                table.header[at] = field
                break
    return table.find(headers, {"time": "Timestamp", "price": "SpotPrice"})
