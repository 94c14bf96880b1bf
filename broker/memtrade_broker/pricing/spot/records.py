"""Finds spot prices in the text of one file. None stands for a row that cannot be read."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from memtrade_broker.pricing.spot.history import PER_GIB, SpotRecord
from memtrade_broker.pricing.spot.instances import INSTANCE_TYPE, is_zone_id, region_of
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.files import Table, read_table
from memtrade_protocol.files.numbers import split_quantity
from memtrade_protocol.files.times import looks_like_date
from memtrade_protocol.units import NANOUSD_PER_USD

SAMPLE_ROWS = 200
MAX_USD_PER_HOUR = 1e6

# Matched against a header with all but its letters removed; an earlier pattern is preferred.
_HEADERS = {
    "time": ["timestamp(utc|s|ms)?", "(date|time|datetime)(utc)?", ".*(timestamp|date|time).*"],
    "price": ["spot(price)?(usd)?(per)?(h|hr|hour)?", "spot.*gib.*", ".*spot.*price.*",
              "(?!.*demand).*(price|usd|cost).*"],
    "zone_id": ["(availability)?zoneid|azid"],
    "zone": ["(availability)?zone(name)?|az", "region(name)?"],
    "type": ["instancetype", "instance(name)?|type"],
    "product": ["product(description)?|os|operatingsystem|platform"],
}  # fmt: skip
_LOOKS: dict[str, Callable[[str], object]] = {
    "zone_id": is_zone_id,
    "zone": region_of,
    "type": INSTANCE_TYPE.fullmatch,
    "product": re.compile(r"linux|windows|red hat|rhel|suse|ubuntu").match,
    "time": lambda cell: looks_like_date(cell) or re.fullmatch(r"1\d{9,18}(\.\d+)?", cell),
    "price": lambda cell: re.search("[.,]", split_quantity(cell)[0]),
}
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[\]{])')
_BETWEEN_DOCUMENTS = re.compile(r"[\s,]*")
_NOT_DATA_LINE = re.compile(r"^(NEXTTOKEN\b.*|None|```.*|//.*)$", re.MULTILINE | re.IGNORECASE)
# The CLI's text has tabs, which become spaces when copied from a terminal. Products have spaces.
_SPACED_LINE = re.compile(
    r"^ *SPOTPRICEHISTORY +(\S+) +(?:(\S+) +)?(\w\S*\.\S+) +(\S.*?) +([\d.,]+) +(\S.*)$",
    re.MULTILINE | re.IGNORECASE,
)


class NoSpotPrices(InvalidInput):
    """The file holds something else."""


def records_from_text(text: str, name: str, day_first: bool | None) -> list[SpotRecord | None]:
    text = _NOT_DATA_LINE.sub("", unicodedata.normalize("NFKC", text))
    if not _JSON_START.match(text):
        text = _SPACED_LINE.sub(r"\1\t\2\t\3\t\4\t\5\t\6", text)
        return _from_table(read_table(text, name), day_first) if text.strip() else []
    rows = [row for document in json_documents(text, name) for row in _rows_in(document)]
    objects = [row for row in rows if isinstance(row, dict)]
    # --query 'SpotPriceHistory[].[Timestamp,SpotPrice]' gives lists in place of objects.
    lists = [dict(enumerate(row)) for row in rows if isinstance(row, list)]
    return records_from_objects(objects or lists, name, day_first)


def json_documents(text: str, name: str) -> Iterator[Any]:
    """One document, one on each line, or several joined."""
    decoder = json.JSONDecoder()
    at = 0
    while (gap := _BETWEEN_DOCUMENTS.match(text, at)) and gap.end() < len(text):
        try:
            document, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            raise InvalidInput(
                f"{name} is not whole JSON ({error}); fetch it again or correct it"
            ) from error
        yield document


def _rows_in(node: Any, depth: int = 0) -> Iterator[Any]:
    if not isinstance(node, dict | list) or depth > 4:
        return
    values = list(node.values()) if isinstance(node, dict) else node
    nested = [value for value in values if isinstance(value, dict | list)]
    priced = nested and isinstance(node, dict) and "spotprice" in map(_letters, node)
    if priced or (values and not nested):
        yield node
    else:
        for value in nested:
            yield from _rows_in(value, depth + 1)


def records_from_objects(
    objects: Sequence[Mapping[Any, object]], name: str, day_first: bool | None = None
) -> list[SpotRecord | None]:
    if not objects:
        return []
    spellings = dict.fromkeys(key for row in objects for key in row)
    names = {key: _letters(key) or str(key) for key in spellings}
    header = list(dict.fromkeys(names.values()))
    cells = (
        {names[key]: str(value).strip() for key, value in row.items() if value is not None}
        for row in objects
    )
    rows = [[row.get(column, "") for column in header] for row in cells]
    return _from_table(Table(name, header, rows, ","), day_first)


def _letters(name: object) -> str:
    return re.sub("[^a-z]", "", str(name).lower())


def _from_table(table: Table, day_first: bool | None) -> list[SpotRecord | None]:
    table = _with_date_and_time_joined(table)
    columns = _find_columns(table)
    if missing := [role for role in ("time", "price") if role not in columns]:
        raise NoSpotPrices(
            f"{table.name} has no {' or '.join(missing)} column; give spot history as AWS "
            "writes it, or name the columns Timestamp and SpotPrice"
        )
    zones, zone_ids, types, products = (
        [cell.lower() for cell in table.cells(columns[role])]
        if role in columns
        else [""] * len(table.rows)
        for role in ("zone", "zone_id", "type", "product")
    )
    if table.header and re.search("gib|pergb", _letters(table.header[columns["price"]])):
        types = [PER_GIB] * len(types)
    # Among rows that say what they price, one that does not could be for anything.
    needs_type, needs_product = any(types), any(products)
    times, prices = table.times(columns["time"], day_first), table.numbers(columns["price"])
    records: list[SpotRecord | None] = [None] * table.overlong_rows
    for seconds, zone, zone_id, kind, product, usd in zip(
        times, zones, zone_ids, types, products, prices, strict=True
    ):
        unnamed = (needs_type and not kind) or (needs_product and not product)
        if unnamed or seconds is None or usd is None or not 0 < usd < MAX_USD_PER_HOUR:
            records.append(None)
        else:
            price = round(usd * NANOUSD_PER_USD)
            records.append(SpotRecord(seconds, zone or zone_id, zone_id, kind, product, price))
    return records


def _with_date_and_time_joined(table: Table) -> Table:
    if not table.header or not {"date", "time"} <= set(table.header):
        return table
    moments = map(" ".join, zip(table.cells("date"), table.cells("time"), strict=True))
    rows = [[moment.strip(), *row] for moment, row in zip(moments, table.rows, strict=True)]
    return replace(table, header=["timestamp", *table.header], rows=rows)


def _find_columns(table: Table) -> dict[str, int]:
    """By the header where it tells, and otherwise by what the cells look like."""
    columns: dict[str, int] = {}
    header = [_letters(name) for name in table.header or []]

    def claim(role: str, candidates: list[int]) -> None:
        free = [at for at in candidates if at not in columns.values()]
        if role in columns or not free:
            return
        if len(free) > 1 and role in ("time", "price"):
            raise InvalidInput(
                f"{table.name}: columns {free[0] + 1} and {free[1] + 1} may both be the {role}; "
                f"keep one, or name it {'Timestamp' if role == 'time' else 'SpotPrice'}"
            )
        columns[role] = free[0]

    for role, patterns in _HEADERS.items():
        for pattern in patterns:
            claim(role, [at for at, name in enumerate(header) if re.fullmatch(pattern, name)])
    sample = table.rows[:: max(1, len(table.rows) // SAMPLE_ROWS)]
    for role, looks_right in _LOOKS.items():
        # Any number looks like a price, so under a header only its name can make it one.
        if role in columns or (role == "price" and any(header)):
            continue
        filled = ([row[at].lower() for row in sample if row[at]] for at in range(table.width))
        votes = [(sum(bool(looks_right(cell)) for cell in cells), len(cells)) for cells in filled]
        claim(role, [at for at, (right, total) in enumerate(votes) if 2 * right > total])
    return columns
