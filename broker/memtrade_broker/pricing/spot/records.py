"""Finds spot prices in the text of one file. None stands for a row that cannot be read."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from memtrade_broker.files.cells import Calendar, distinct
from memtrade_broker.files.sources import WrongKind, is_json, json_documents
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
    records: list[SpotRecord | None] = []
    for part in table.parts(set(range(len(table.header))) - {columns["price"]}):
        cells = {
            it: _texts(part[columns[it]]) if it in columns else [""] * len(part) for it in _FIELDS
        }
        if dates := [at for at in table.matching("date") if at != columns["time"]]:
            cells["time"] = list(
                map(" ".join, zip(_texts(part[dates[0]]), cells["time"], strict=True))
            )
        if columns["price"] in table.matching(".*(gib|per ?gb).*"):
            cells["type"] = [PER_GIB] * len(part)
        # Among rows that say what they price, one that does not could be for anything.
        needs_type, needs_product = any(cells["type"]), any(cells["product"])
        times = calendar.seconds([it.upper() for it in cells.pop("time")], is_date=True).tolist()
        cells["price"] = table.numbers(part[columns["price"]]).tolist()
        for seconds, zone_id, zone, kind, product, usd in zip(times, *cells.values(), strict=True):
            unnamed = (needs_type and not kind) or (needs_product and not product)
            if unnamed or not math.isfinite(seconds) or not 0 < usd < MAX_USD_PER_HOUR:
                records.append(None)
            else:
                price = round(usd * NANOUSD_PER_USD)
                records.append(SpotRecord(seconds, zone or zone_id, zone_id, kind, product, price))
    for day_is_first, date in calendar.orders_used.items():
        if day_is_first != calendar.order():
            raise InvalidInput(
                f"{name}: {date} may have the day or the month first; write dates as 2025-04-03"
            )
    return records + [None] * table.overlong_rows


def _texts(cells: Any) -> list[Any]:
    codes, texts = distinct(cells)
    return list(np.array([it.lower() for it in texts], object)[codes])


def _rows_in(node: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict | list) and depth < 5:
        # --query 'SpotPriceHistory[].[Timestamp,SpotPrice]' gives lists in place of objects.
        items = node.items() if isinstance(node, dict) else enumerate(node)
        row = {
            str(key).lower() if isinstance(key, str) else f"column{key}": it for key, it in items
        }
        nested = [it for it in row.values() if isinstance(it, dict | list)]
        if "spotprice" in row or not nested:
            yield row
        else:
            for value in nested:
                yield from _rows_in(value, depth + 1)


def _find_columns(table: Table) -> dict[str, int]:
    """By the header where it tells, and otherwise by the shapes of AWS's values."""
    columns: dict[str, int] = {}
    unnamed = table.matching(r"(column\d+)?")
    samples = [[it.lower() for it in table.cells(at)] for at in range(len(table.header))]
    for field, (looks_right, patterns) in _FIELDS.items():
        alike = [
            at
            for at, it in enumerate(samples)
            if 2 * sum(map(bool, map(looks_right, it))) > len(it)
        ]
        # Any number looks like a price, so under a header only its name can make it one.
        alike = [at for at in alike if field != "price" or len(unnamed) == len(samples)]
        choices = (
            [at for at in it if at not in columns.values()]
            for it in [*map(table.matching, patterns), alike]
        )
        found = next(filter(None, choices), [])
        if field in ("time", "price") and len(found) != 1:
            remedy = (
                "name the columns Timestamp and SpotPrice, or give the history as AWS writes it"
            )
            if not found:
                raise WrongKind(f"{table.name} has no {field} column; {remedy}")
            both = f"columns {found[0] + 1} and {found[1] + 1} may both be the {field}"
            raise InvalidInput(f"{table.name}: {both}; {remedy}")
        if found:
            columns[field] = found[0]
    return columns
